//! The state that the store's tasks share.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::format::{LeaseDraft, LeaseLocation};
use super::janitor::{self, Janitor};
use super::offsets::Offsets;
use super::requests::Requests;
use super::watch::{RunningWatcher, Watcher};
use crate::lock::{Key, Result, Version};
use crate::store::{Change, ChangeSink, Entry, Interest};

/// Where a store keeps and watches its Leases.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The namespace of keys that do not start with one.
    pub default_namespace: String,
    /// What to keep in memory.
    pub watch: Watch,
    /// See [`Config::upgrades`].
    pub upgrades: bool,
}

/// Which Leases a store keeps in memory. It watches others as it needs them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Watch {
    /// Those of every namespace.
    Cluster,
    /// Those of one namespace.
    Namespace(String),
    /// No Leases, except while they are in use.
    AsUsed,
}

pub(super) type Listed = (Key, Result<Vec<Entry>>);

/// What the store's tasks share.
pub(super) struct Shared {
    pub(super) requests: Requests,
    pub(super) scope: Scope,
    pub(super) sink: OnceLock<ChangeSink>,
    pub(super) watchers: Watchers,
    pub(super) janitor: Janitor,
    pub(super) offsets: Offsets,
    pub(super) stopped: CancellationToken,
}

impl Shared {
    pub(super) fn location(&self, key: &Key) -> LeaseLocation {
        LeaseLocation::of(key, &self.scope.default_namespace)
    }

    pub(super) fn report(&self, change: Change) {
        if let Some(sink) = self.sink.get() {
            sink(change);
        }
    }

    /// Ensures that later reads of the key from a watcher's cache are no older than this version of
    /// one of its Leases.
    pub(super) fn expect(self: &Arc<Self>, location: &LeaseLocation, version: Version) {
        if let Some(cache) = self.watchers.cache(self, location) {
            cache.expect(version);
        }
    }

    /// The watcher that caches all of a key's Leases, if there is one. It is returned once it has
    /// caught up with every version given to [`Self::expect`].
    pub(super) async fn caught_up_cache(
        self: &Arc<Self>,
        location: &LeaseLocation,
    ) -> Result<Option<Arc<Watcher>>> {
        let of_scope = self.watchers.of_scope(self, Some(&location.namespace));
        let listed = || self.watchers.cache(self, location).filter(|cache| cache.has_listed());
        let Some(cache) = of_scope.or_else(listed) else { return Ok(None) };
        Ok(cache.catch_up().await?.then_some(cache))
    }

    /// Sets the token offsets of a listed key's entries.
    pub(super) async fn with_offsets(&self, (key, mut entries): Listed) -> Listed {
        let ids = entries.iter_mut().flatten().map(|entry| &mut entry.id).collect();
        let applied = self.offsets.apply(&self.requests, &self.location(&key).namespace, ids).await;
        (key, applied.and(entries))
    }

    /// See [`Requests::write`].
    pub(super) async fn write(
        self: &Arc<Self>,
        (key, location): (&Key, &LeaseLocation),
        name: &str,
        over: Option<Version>,
        draft: &LeaseDraft<'_>,
    ) -> Result<Option<Version>> {
        let written = self.requests.write((key, location), name, over, draft).await?;
        Ok(written.inspect(|version| self.expect(location, *version)))
    }

    /// Writes an empty Lease, which the janitor will delete. Returns false if somebody else wrote
    /// first.
    pub(super) async fn empty(
        self: &Arc<Self>,
        (key, location): (&Key, &LeaseLocation),
        name: &str,
        over: Option<Version>,
    ) -> Result<bool> {
        let written = self.write((key, location), name, over, &LeaseDraft::Empty).await?;
        let note = |version| self.janitor.note(location, name, version, Some(janitor::OWN_DELAY));
        Ok(written.map(note).is_some())
    }
}

#[derive(Default)]
pub struct Watchers {
    pub(super) of_scope: Mutex<Option<RunningWatcher>>,
    pub(super) namespaces: Mutex<HashMap<String, NamespaceWatches>>,
}

#[derive(Default)]
pub(super) struct NamespaceWatches {
    pub(super) recent_appends: usize,
    pub(super) last_append: Option<Instant>,
    pub(super) whole: Option<RunningWatcher>,
    pub(super) keys: HashMap<LeaseLocation, WatchedKey>,
}

pub(super) struct WatchedKey {
    pub(super) key: Key,
    pub(super) interest: Interest,
    pub(super) running: Vec<RunningWatcher>,
}
