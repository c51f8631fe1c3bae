//! One watch on Leases, and the copy of them that it keeps in memory.
//!
//! kube's own watcher does not say which version it has reached, and the store needs that to know
//! whether the copy is recent enough.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::format::{LeaseLocation, StoredLease};
use super::index::{KeyLeases, LeaseIndex};
use crate::lock::{Error, Key, Result, Version};
use crate::store::EntryId;

/// Which of dlock's Leases to watch.
#[derive(Clone)]
pub enum Selection {
    /// Those of a namespace, or of all.
    All(Option<String>),
    /// Those of a key. A main Lease in format 1 is not among them.
    Key(Key, LeaseLocation),
    /// The one that has this entry.
    Entry(Key, LeaseLocation, EntryId),
}

pub struct Watcher {
    pub selection: Selection,
    pub(super) state: watch::Sender<WatchState>,
    /// The highest version that a watched Lease is known to have had. The watch is behind until it
    /// reports this version or a later one.
    pub(super) expected: AtomicU64,
    /// Signalled when a caller waits for the watch, to cut short its back-off after a failure.
    pub(super) needed: Notify,
    pub(super) stopped: CancellationToken,
}

#[derive(Default)]
pub(super) struct WatchState {
    /// Every change up to this version was reported. None before the first list.
    pub(super) seen_up_to: Option<Version>,
    pub(super) leases: LeaseIndex,
    pub(super) failure: Option<Error>,
}

impl WatchState {
    pub(super) fn set(&mut self, location: &LeaseLocation, name: &str, lease: Option<StoredLease>) {
        let leases = self.leases.entry(location.clone()).or_default();
        match lease {
            Some(lease) => leases.insert(lease),
            None => leases.remove(name),
        }
        if leases.is_empty() {
            self.leases.remove(location);
        }
    }
}

/// A watcher, which stops when this is dropped.
pub struct RunningWatcher {
    pub watcher: Arc<Watcher>,
    pub(super) _stop: DropGuard,
}

impl Watcher {
    /// Notes that one of the watched Leases has had this version.
    pub fn expect(&self, version: Version) {
        self.expected.fetch_max(version, Relaxed);
    }

    pub fn has_listed(&self) -> bool {
        self.state.borrow().seen_up_to.is_some()
    }

    pub fn look<T>(&self, location: &LeaseLocation, look: impl FnOnce(&KeyLeases) -> T) -> T {
        look(self.state.borrow().leases.get(location).unwrap_or(&KeyLeases::default()))
    }

    pub fn look_at_all<T>(&self, look: impl FnOnce(&LeaseIndex) -> T) -> T {
        look(&self.state.borrow().leases)
    }

    /// Waits until the watch has reported every version that is expected at the time of the call.
    /// Returns false if the watch has stopped.
    pub async fn catch_up(&self) -> Result<bool> {
        let expected = self.expected.load(Relaxed);
        self.until(|state| state.seen_up_to >= Some(expected.min(self.expected.load(Relaxed))))
            .await
    }

    /// For an entry that was missing from a list at version `listed`, waits until the watch shows
    /// what became of it. Returns true if the entry is still there, because its Lease was deleted
    /// by hand and put back.
    pub async fn outlives(
        &self,
        location: &LeaseLocation,
        id: &EntryId,
        listed: Version,
    ) -> Result<bool> {
        let find = |state: &WatchState| {
            let lease = state.leases.get(location)?.get(&id.handle)?;
            (lease.position() == Some(id.position)).then_some(lease.version)
        };
        let is_reported = |state: &WatchState| {
            let is_reported = find(state).is_none_or(|version| version > listed);
            if !is_reported {
                self.expect(state.seen_up_to.unwrap_or_default() + 1);
            }
            is_reported
        };
        Ok(self.until(is_reported).await? && find(&self.state.borrow()).is_some())
    }

    async fn until(&self, reached: impl Fn(&WatchState) -> bool) -> Result<bool> {
        let mut states = self.state.subscribe();
        if reached(&states.borrow_and_update()) {
            return Ok(!self.stopped.is_cancelled());
        }
        self.needed.notify_waiters();
        while self.stopped.run_until_cancelled(states.changed()).await.is_some() {
            let state = states.borrow_and_update();
            if reached(&state) {
                break;
            }
            state.failure.clone().map_or(Ok(()), Err)?;
        }
        Ok(!self.stopped.is_cancelled())
    }
}
