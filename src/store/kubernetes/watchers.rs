//! Which watches a store keeps.
//!
//! A process that only waits watches just the keys or entries that it waits for, so that it is not
//! sent everybody's renewals. A busy process watches the whole namespace, which saves it a list for
//! every claim.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::format::LeaseLocation;
use super::shared::{NamespaceWatches, Shared, Watch, WatchedKey, Watchers};
use super::watch::{RunningWatcher, Selection, Watcher};
use crate::lock::Key;
use crate::store::Interest;

/// A process is busy in a namespace from this many appends on, until it makes none for `IDLE`.
const BUSY_APPENDS: usize = 4;
const IDLE: Duration = Duration::from_secs(10);
/// A process is also busy in a namespace while it waits for more than this many keys there.
const MOST_KEYS: usize = 8;
/// With more than this many entries of interest, one watch on the whole key replaces a watch on
/// each.
const MOST_ENTRIES: usize = 8;

impl Watchers {
    /// The watcher that the store's scope asks for, if it covers this namespace.
    pub fn of_scope(&self, shared: &Arc<Shared>, namespace: Option<&str>) -> Option<Arc<Watcher>> {
        let watched = match &shared.scope.watch {
            Watch::Cluster => None,
            Watch::Namespace(own) if namespace.is_none_or(|namespace| namespace == own) => {
                Some(own)
            }
            _ => return None,
        };
        let start = || Watcher::start(shared, Selection::All(watched.cloned()));
        Some(self.of_scope.lock().get_or_insert_with(start).watcher.clone())
    }

    /// Every watcher that sees any of a key's Leases.
    pub fn of_key(&self, shared: &Arc<Shared>, location: &LeaseLocation) -> Vec<Arc<Watcher>> {
        if let Some(watcher) = self.of_scope(shared, Some(&location.namespace)) {
            return vec![watcher];
        }
        let namespaces = self.namespaces.lock();
        let Some(namespace) = namespaces.get(&location.namespace) else { return Vec::new() };
        let narrow = namespace.keys.get(location).into_iter().flat_map(|key| &key.running);
        namespace.whole.iter().chain(narrow).map(|running| running.watcher.clone()).collect()
    }

    /// The watcher that sees all of a key's Leases, if there is one.
    pub fn cache(&self, shared: &Arc<Shared>, location: &LeaseLocation) -> Option<Arc<Watcher>> {
        let watcher = self.of_key(shared, location).into_iter().next();
        watcher.filter(|watcher| !matches!(watcher.selection, Selection::Entry(..)))
    }

    pub fn set_interest(&self, shared: &Arc<Shared>, key: &Key, interest: Interest) {
        let location = shared.location(key);
        self.change(shared, &location, |namespace| {
            let running =
                namespace.keys.remove(&location).map(|key| key.running).unwrap_or_default();
            if interest != Interest::None {
                let mut watched = WatchedKey { key: key.clone(), interest, running };
                if namespace.whole.is_none() {
                    watched.follow_interest(shared, &location);
                }
                namespace.keys.insert(location.clone(), watched);
            }
        });
    }

    pub fn count_append(&self, shared: &Arc<Shared>, location: &LeaseLocation) {
        self.change(shared, location, |namespace| {
            namespace.recent_appends += 1;
            namespace.last_append = Some(Instant::now());
        });
    }

    fn change(
        &self,
        shared: &Arc<Shared>,
        location: &LeaseLocation,
        change: impl FnOnce(&mut NamespaceWatches),
    ) {
        if self.of_scope(shared, Some(&location.namespace)).is_none() {
            let mut namespaces = self.namespaces.lock();
            let namespace = namespaces.entry(location.namespace.clone()).or_default();
            change(namespace);
            namespace.follow_load(shared, &location.namespace);
        }
    }

    /// Goes back from watching a whole namespace to watching single keys, wherever this process has
    /// stopped being busy.
    pub async fn narrow_when_idle(shared: Arc<Shared>) {
        loop {
            tokio::time::sleep(IDLE).await;
            shared.watchers.namespaces.lock().retain(|name, namespace| {
                if namespace.last_append.is_none_or(|last| last.elapsed() >= IDLE) {
                    namespace.recent_appends = 0;
                }
                namespace.follow_load(&shared, name);
                namespace.recent_appends > 0 || !namespace.keys.is_empty()
            });
        }
    }
}

impl NamespaceWatches {
    fn follow_load(&mut self, shared: &Arc<Shared>, name: &str) {
        let is_busy = self.recent_appends >= BUSY_APPENDS || self.keys.len() > MOST_KEYS;
        if is_busy && self.whole.is_none() {
            self.whole = Some(Watcher::start(shared, Selection::All(Some(name.to_owned()))));
            self.keys.values_mut().for_each(|key| key.running.clear());
        } else if self.recent_appends == 0 && !is_busy && self.whole.take().is_some() {
            self.keys.iter_mut().for_each(|(location, key)| key.follow_interest(shared, location));
        }
    }
}

impl WatchedKey {
    /// Starts the watchers that the interest needs, and stops the others.
    fn follow_interest(&mut self, shared: &Arc<Shared>, location: &LeaseLocation) {
        let (key, mut before) = (&self.key, std::mem::take(&mut self.running));
        let wanted = match &self.interest {
            Interest::Entries(ids) if ids.len() <= MOST_ENTRIES => {
                let select = |id| Selection::Entry(key.clone(), location.clone(), id);
                ids.iter().cloned().map(select).collect()
            }
            _ => vec![Selection::Key(key.clone(), location.clone())],
        };
        for selection in wanted {
            let is_same = |running: &RunningWatcher| match (&running.watcher.selection, &selection)
            {
                (Selection::Entry(.., old), Selection::Entry(.., new)) => {
                    (old.position, &old.handle) == (new.position, &new.handle)
                }
                (Selection::Key(..), Selection::Key(..)) => true,
                _ => false,
            };
            let kept = before.iter().position(is_same).map(|index| before.swap_remove(index));
            self.running.push(kept.unwrap_or_else(|| Watcher::start(shared, selection)));
        }
    }
}
