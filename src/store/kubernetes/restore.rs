//! Putting back a Lease that was deleted with a claim in it, which dlock itself never does.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::format::{LeaseDraft, LeaseLocation, StoredLease};
use super::shared::Shared;
use super::watch::Watcher;
use crate::lock::{Error, Key, Result, Token, Version};
use crate::store::{Change, Value};

/// The time limit on putting a Lease back. Reads of its key may be held up for this long.
const LONGEST_TRY: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(200);

/// A deleted Lease that had a claim. The watcher keeps it in its cache until it is back, or cannot
/// be put back.
pub struct DeletedLease {
    key: Key,
    location: LeaseLocation,
    last: StoredLease,
    position: Token,
    value: Value,
}

impl DeletedLease {
    /// `None` unless the Lease had a readable claim. A damaged Lease is not put back, because
    /// deleting it is how an administrator repairs its key.
    pub fn new(location: &LeaseLocation, last: &StoredLease) -> Option<Self> {
        let (key, position, value) = (last.key.clone()?, last.position()?, last.value()?);
        Some(Self { key, location: location.clone(), last: last.clone(), position, value })
    }

    /// Puts the Lease back. This runs in a separate task from the watch, so that one tenant's
    /// deletions do not delay reports for the others. `next_report` gives the version at which the
    /// watch next sees a Lease of this name.
    pub async fn restore(
        self,
        shared: Arc<Shared>,
        watcher: Arc<Watcher>,
        next_report: oneshot::Receiver<Version>,
    ) {
        let (key, location, name) = (&self.key, &self.location, &self.last.name);
        let restore = async {
            if let Some(made) = self.create(&shared).await? {
                return Ok(Some(made));
            }
            // The Lease exists. Either another process put it back first, or it was never deleted
            // and only lost the label that the watch selects by.
            if let Some(found) =
                shared.requests.get(location, name).await?.filter(StoredLease::stops_its_key)
            {
                watcher.correct(&shared, key, location, &self.last, Some(found));
            }
            Ok(None)
        };
        let late = |_| Err(Error::Unreachable("the API server did not answer in time".into()));
        match timeout(LONGEST_TRY, restore).await.unwrap_or_else(late) {
            // The watch saw this name before our write. So another process had put the Lease back,
            // and it was deleted again, perhaps after a proper release. Our copy could revive a
            // claim that has ended, so it is emptied.
            Ok(Some(made)) if next_report.await.is_ok_and(|next| next < made) => {
                let _ = timeout(LONGEST_TRY, shared.empty((key, location), name, Some(made))).await;
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(%key, %error, "a Lease with a claim was deleted, and cannot be put back");
                watcher.correct(&shared, key, location, &self.last, None);
            }
        }
    }

    async fn create(&self, shared: &Shared) -> Result<Option<Version>> {
        let draft = LeaseDraft::At(&self.value, self.position);
        loop {
            match shared
                .requests
                .write((&self.key, &self.location), &self.last.name, None, &draft)
                .await
            {
                Err(Error::Unreachable(_)) => sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    }
}

impl Watcher {
    /// Replaces the cached copy `last` of a Lease that could not be put back with `found`, or
    /// removes it. Nothing changes if the watch has reported the Lease since.
    fn correct(
        &self,
        shared: &Shared,
        key: &Key,
        location: &LeaseLocation,
        last: &StoredLease,
        found: Option<StoredLease>,
    ) {
        let is_changed = self.state.send_if_modified(|state| {
            let kept = state.leases.get(location).and_then(|leases| leases.get(&last.name));
            let is_kept = kept.is_some_and(|kept| kept.version == last.version);
            if is_kept {
                state.set(location, &last.name, found);
            }
            is_kept
        });
        if is_changed {
            shared.report(Change::Touched(key.clone()));
        }
    }
}
