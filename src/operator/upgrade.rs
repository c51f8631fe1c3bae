//! Waits for the replicas of release 0.1 to stop, before the stored format is upgraded.
//!
//! Upgrading it while they run would make them refuse their clients, and report `holder` locks as
//! lost. Mutual exclusion does not depend on this wait.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

use super::leadership;
use crate::catalog::CatalogSettings;
use crate::lock::{Key, Result, with_causes};

/// The label on the Leases of release 0.1, which keep their keys in `KEY_ANNOTATION`.
const FORMAT_1: &str = "dlock.dev/format=1";
const KEY_ANNOTATION: &str = "dlock.dev/key";

const POLL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
const TIME_OUT: Duration = Duration::from_secs(5);
/// If the reconciler resigned, any standby would take over well within this time. So an election
/// that stays vacant this long has no replica left.
const VACANT_FOR: Duration = Duration::from_secs(1);
/// The same limit for a reconciler that was killed, whose lease of 4 s must run out first.
const UNRENEWED_FOR: Duration = Duration::from_secs(6);

/// The election of the reconciler, as release 0.1 stores it. While it is held, a replica of that
/// release runs.
pub struct EarlierElection {
    leases: Api<Lease>,
    name: String,
}

impl EarlierElection {
    /// Returns `None` if there is no such election, which is always so except during that upgrade.
    pub async fn find(client: Client, settings: &CatalogSettings) -> Result<Option<Self>> {
        let key = leadership::election_key(settings)?;
        let leases = Api::namespaced(client, &settings.namespace);
        let found = loop {
            match list(&leases, &ListParams::default().labels(FORMAT_1)).await {
                Some(listed) => break listed.into_iter().find(|lease| keeps(lease, &key)),
                None => sleep(RETRY).await,
            }
        };
        Ok(found.map(|lease| Self { leases, name: lease.name_any() }))
    }

    /// Returns once no replica of release 0.1 takes part in the election any more.
    pub async fn ended(self) {
        let name = format!("metadata.name={}", self.name);
        let only = ListParams::default().labels(FORMAT_1).fields(&name);
        let mut unchanged: Option<(Option<String>, Instant)> = None;
        loop {
            let asked = Instant::now();
            let Some(mut listed) = list(&self.leases, &only).await else {
                // Start counting again. While we could not read the Lease, the earlier replicas may
                // have been unable to renew it.
                unchanged = None;
                sleep(RETRY).await;
                continue;
            };
            let held = listed.pop().filter(has_holder);
            let version = held.and_then(|lease| lease.metadata.resource_version);
            let limit = if version.is_some() { UNRENEWED_FOR } else { VACANT_FOR };
            unchanged.take_if(|(seen, _)| *seen != version);
            let (_, since) = unchanged.get_or_insert((version, Instant::now()));
            if asked >= *since + limit {
                return;
            }
            sleep(POLL).await;
        }
    }
}

async fn list(leases: &Api<Lease>, params: &ListParams) -> Option<Vec<Lease>> {
    let error = match timeout(TIME_OUT, leases.list(params)).await {
        Ok(Ok(listed)) => return Some(listed.items),
        Ok(Err(error)) => with_causes(&error),
        Err(error) => error.to_string(),
    };
    tracing::warn!(error, "cannot list the operator's Leases; will try again");
    None
}

fn keeps(lease: &Lease, key: &Key) -> bool {
    lease.annotations().get(KEY_ANNOTATION).is_some_and(|stored| stored == key.as_stored())
}

fn has_holder(lease: &Lease) -> bool {
    lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.is_some())
}
