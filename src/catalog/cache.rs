//! A watch cache that keeps only what is needed of each object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use parking_lot::{RwLock, RwLockReadGuard};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::lock::BackOff;

/// Small pages keep the memory of a list small.
const PAGE_SIZE: u32 = 100;
/// Bounds how long a connection that died in silence goes unnoticed.
const WATCH_SECONDS: u32 = 90;
/// The longest delay is short, because after an outage no new lock works until the cache has caught
/// up.
const RETRY: BackOff = BackOff::new(Duration::from_millis(100), Duration::from_secs(3));

/// The last known objects of one kind. They stay available while the API server is down, and while
/// the watch lists them again.
pub(crate) struct Cache<N, V> {
    objects: RwLock<BTreeMap<N, Arc<V>>>,
    listed: CancellationToken,
}

impl<N, V> Default for Cache<N, V> {
    fn default() -> Self {
        Self { objects: RwLock::default(), listed: CancellationToken::new() }
    }
}

impl<N: Ord + Clone, V: PartialEq> Cache<N, V> {
    pub fn read(&self) -> RwLockReadGuard<'_, BTreeMap<N, Arc<V>>> {
        self.objects.read()
    }

    /// Waits for the first complete list.
    pub async fn listed(&self) {
        self.listed.cancelled().await;
    }

    /// Watches the objects for ever, and calls `changed` with the names of those that change.
    pub async fn follow<K>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        compact: impl Fn(K) -> (N, V),
        changed: impl Fn(&[N]),
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut events =
            pin!(watcher::watcher(api, config.page_size(PAGE_SIZE).timeout(WATCH_SECONDS)));
        let mut listing = BTreeMap::new();
        let mut failures = 0;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => {
                    let (name, value) = compact(object);
                    // Sharing what has not changed spares a new list a second copy of every object.
                    let known = self.read().get(&name).filter(|known| ***known == value).cloned();
                    listing.insert(name, known.unwrap_or_else(|| Arc::new(value)));
                }
                Ok(Event::InitDone) => {
                    let names = self.replace(std::mem::take(&mut listing));
                    changed(&names);
                    self.listed.cancel();
                    failures = 0;
                }
                Ok(Event::Apply(object)) => {
                    let (name, value) = compact(object);
                    let value = Arc::new(value);
                    if self.objects.write().insert(name.clone(), value.clone()) != Some(value) {
                        changed(&[name]);
                    }
                    failures = 0;
                }
                Ok(Event::Delete(object)) => {
                    let (name, _) = compact(object);
                    self.objects.write().remove(&name);
                    changed(&[name]);
                }
                Err(error) => {
                    tracing::warn!(kind = %K::kind(&()), error = &error as &dyn std::error::Error, "cannot watch; will try again");
                    tokio::time::sleep(RETRY.delay(failures)).await;
                    failures += 1;
                }
            }
        }
    }

    fn replace(&self, new: BTreeMap<N, Arc<V>>) -> Vec<N> {
        let mut objects = self.objects.write();
        let gone = objects.keys().filter(|name| !new.contains_key(name));
        let different = new.iter().filter(|(name, value)| objects.get(name) != Some(value));
        let changed = gone.chain(different.map(|(name, _)| name)).cloned().collect();
        *objects = new;
        changed
    }
}
