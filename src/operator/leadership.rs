//! Electing the one replica that reconciles, with a lock on the built-in backend.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::lock::{Error, Key, Record, Result};
use crate::store::Pace;
use crate::{Client, Guard};

/// A killed reconciler is replaced after this long. Its renewals cost 45 requests a minute.
const LEASE: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(250);

/// What people call this replica.
pub fn replica_name(catalog: &Catalog) -> String {
    let host = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let process = || format!("{}-{}", host(), std::process::id());
    catalog.settings().pod_name.clone().unwrap_or_else(process)
}

/// Returns when this replica is the reconciler.
///
/// A standby only watches the lock until it is free: a place in its queue would need renewing.
pub async fn win(catalog: Arc<Catalog>) -> Result<Guard> {
    let (backend, settings) = (catalog.built_in(), catalog.settings());
    let name = match &settings.watch_namespace {
        Some(served) => format!("dlock.dev/reconciler/{served}"),
        None => "dlock.dev/reconciler".to_owned(),
    };
    let (publish, mut is_free) = watch::channel(false);
    let listener = Arc::new(move |_: &Key, record: Result<Arc<Record>>| {
        publish.send_replace(!record.is_ok_and(|record| !record.holders().is_empty()));
    });
    let key = Key::new(Some(&settings.namespace), &name, None)?;
    let _following = backend.follow(&key, Pace::Relaxed, listener);
    let client = Client::new(backend.clone()).in_namespace(&settings.namespace);
    let lock = || client.lock(&name).lease(LEASE).holder(&replica_name(&catalog));
    loop {
        let _ = is_free.wait_for(|is_free| *is_free).await;
        match lock().try_acquire().await {
            Ok(guard) => return Ok(guard),
            Err(Error::NotAcquired(_)) => {}
            Err(error @ Error::Invalid(_)) => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "cannot elect a reconciler; will try again");
                tokio::time::sleep(RETRY * 3).await;
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}
