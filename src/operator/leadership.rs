//! Elects the one replica that reconciles, with a lock on the built-in backend.
//!
//! A reconciler that cannot use some backend sets its grant to not ready. Only then do the standby
//! replicas join the queue, each listing the backends that it cannot use. The reconciler gives way
//! only to a standby that can use more of them. So a backend that is down for every replica does
//! not move the work back and forth.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use itertools::Itertools;
use tokio::sync::watch;

use crate::catalog::{Catalog, CatalogSettings};
use crate::lock::{Claim, Error, Key, Record, Result};
use crate::store::{FollowHandle, Pace};
use crate::{Client, Guard};

/// A reconciler that is killed is replaced after this long. Renewing a lease of this length costs
/// 45 requests a minute.
const LEASE: Duration = Duration::from_secs(4);
/// The election's key has a tag, which `holder` and `podSelector` locks never have, so none of them
/// can take that key by mistake.
const TAG: &str = "election";
const RETRY: Duration = Duration::from_millis(250);
const FAILING_DETAIL: &str = "failingBackends";

/// The names of the `LockBackend`s that a replica cannot use.
pub type FailingBackends = BTreeSet<CompactString>;

/// What people call this replica.
pub fn replica_name(catalog: &Catalog) -> String {
    let process = || format!("{}-{}", crate::host::name(), std::process::id());
    catalog.settings().pod_name.clone().unwrap_or_else(process)
}

fn election_name(settings: &CatalogSettings) -> String {
    match &settings.watch_namespace {
        Some(served) => format!("dlock.dev/reconciler/{served}"),
        None => "dlock.dev/reconciler".to_owned(),
    }
}

/// The key on the built-in backend whose holder reconciles.
pub fn election_key(settings: &CatalogSettings) -> Result<Key> {
    Key::new(Some(&settings.namespace), &election_name(settings), Some(TAG))
}

pub struct Leadership {
    client: Client,
    name: String,
    replica: String,
    /// The election's record. It is `None` before the first read, and empty while reads fail.
    record: watch::Receiver<Option<Arc<Record>>>,
    failing: watch::Sender<FailingBackends>,
    _following: FollowHandle,
}

impl Leadership {
    pub fn follow(catalog: &Catalog) -> Result<Self> {
        let (backend, settings) = (catalog.built_in(), catalog.settings());
        let (name, key) = (election_name(settings), election_key(settings)?);
        let (publish, record) = watch::channel(None);
        let listener = Arc::new(move |_: &Key, record: Result<Arc<Record>>| {
            publish.send_replace(Some(record.unwrap_or_default()));
        });
        Ok(Self {
            client: Client::on_host(backend.clone(), catalog.host().clone())
                .in_namespace(&settings.namespace),
            name,
            replica: replica_name(catalog),
            record,
            failing: watch::Sender::default(),
            _following: backend.follow(&key, Pace::Relaxed, listener),
        })
    }

    /// Records which backends this replica cannot use. Returns true if it should give up `guard`,
    /// because the next standby can use more of them.
    pub fn report(&self, failing: FailingBackends, guard: Option<&Guard>) -> bool {
        guard.inspect(|guard| guard.set_ready(failing.is_empty()));
        let next = self.record.borrow().as_ref().and_then(|r| r.waiters().first().cloned());
        let gives_way = guard.is_some() && next.is_some_and(|next| does_better(&next, &failing));
        if *self.failing.borrow() != failing {
            self.failing.send_replace(failing);
        }
        gives_way
    }

    /// Returns once this replica has been elected as the reconciler.
    ///
    /// While the reconciler is ready, a standby only watches the lock, because a claim in the queue
    /// would need renewing.
    pub async fn win(&self) -> Result<Guard> {
        let lock = || {
            let lock = self.client.lock(&self.name).tag(TAG).lease(LEASE).holder(&self.replica);
            // The claim may win while this replica is cut off. The standbys must then join the
            // queue at once, and not take it for a ready reconciler.
            if self.failing.borrow().is_empty() { lock } else { lock.not_ready() }
        };
        let is_ready = |claim: &Claim| claim.holding.as_ref().is_some_and(|held| held.ready);
        loop {
            self.until(|holder| !holder.is_some_and(is_ready)).await;
            let is_free = self.record.borrow().iter().all(|record| record.holders().is_empty());
            let outcome = if is_free {
                lock().try_acquire().await
            } else {
                let mut changes = self.failing.subscribe();
                let failing = changes.borrow_and_update().clone();
                let offer = lock()
                    .detail(FAILING_DETAIL, &failing.iter().join(","))
                    .priority(-i32::try_from(failing.len()).unwrap_or(i32::MAX));
                let is_needless = |holder: Option<&Claim>| {
                    holder.is_some_and(|h| is_ready(h) && h.request.holder != self.replica)
                };
                tokio::select! {
                    biased;
                    outcome = offer.acquire() => outcome,
                    _ = changes.changed() => continue,
                    () = self.until(is_needless) => continue,
                }
            };
            match outcome {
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

    /// Waits until `check` accepts the election's holder, which is `None` if nobody holds the lock.
    async fn until(&self, check: impl Fn(Option<&Claim>) -> bool) {
        let mut records = self.record.clone();
        let _ = records.wait_for(|r| r.as_ref().is_some_and(|r| check(r.holders().first()))).await;
    }
}

/// Whether the standby can use every backend that this replica can, and one more.
fn does_better(standby: &Claim, failing: &FailingBackends) -> bool {
    standby.request.detail(FAILING_DETAIL).is_some_and(|names| {
        let theirs: FailingBackends = names.split_terminator(',').map(Into::into).collect();
        theirs.len() < failing.len() && theirs.is_subset(failing)
    })
}
