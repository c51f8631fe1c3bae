//! Deleting the histories of keys that no lock has had for a long time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, ResourceExt};

use crate::catalog::Catalog;
use crate::history::lease;
use crate::lock::WallTime;

/// How long after its last change the history of a deleted lock is kept.
const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
const PAGE: u32 = 100;
const SPACING: Duration = Duration::from_millis(100);

/// Makes one pass. Whatever it misses is left for the next.
pub async fn delete_abandoned(catalog: Arc<Catalog>) {
    if let Err(error) = pass(&catalog).await {
        tracing::debug!(%error, "could not delete the histories of deleted locks");
    }
}

async fn pass(catalog: &Catalog) -> kube::Result<()> {
    let oldest = WallTime(catalog.host().wall().0.saturating_sub(KEPT_FOR.as_secs() * 1000));
    let mut params = ListParams::default().labels(&lease::selector_before(oldest)).limit(PAGE);
    let mut in_use = HashMap::new();
    loop {
        let page = catalog.served::<Lease>().list(&params).await?;
        for history in &page.items {
            let (namespace, name) = (history.namespace().unwrap_or_default(), history.name_any());
            let names = in_use.entry(namespace.clone());
            if names.or_insert_with(|| names_in_use(catalog, &namespace)).contains(&name) {
                continue;
            }
            let unchanged =
                Preconditions { resource_version: history.resource_version(), uid: None };
            let unchanged = DeleteParams::default().preconditions(unchanged);
            let leases = Api::<Lease>::namespaced(catalog.client(), &namespace);
            match leases.delete(&name, &unchanged).await {
                // Another replica has deleted the history, or has written to it.
                Ok(_) | Err(kube::Error::Api(_)) => tokio::time::sleep(SPACING).await,
                Err(error) => return Err(error),
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(()),
        }
    }
}

/// The names that the histories of a namespace's locks may have. A lock's backend may be unusable,
/// so its key is taken both with and without the namespace in front.
fn names_in_use(catalog: &Catalog, namespace: &str) -> HashSet<String> {
    let mut names = HashSet::new();
    for lock in catalog.locks_in(namespace) {
        let key = lock.spec.as_ref().ok().and_then(|spec| spec.key.as_deref());
        let key = key.unwrap_or(&lock.name.name);
        let keys =
            [key, &format!("{namespace}/{key}")].map(|key| lease::name(lock.backend_name(), key));
        names.extend(keys);
    }
    names
}
