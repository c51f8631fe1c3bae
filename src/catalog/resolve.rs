//! From a `DistributedLock` to its backend and key.

use std::sync::Arc;
use std::time::Duration;

use kube::core::SelectorExt;

use super::{Catalog, LockObject, NotReady, Reason};
use crate::api::KeyScope;
use crate::lock::{Key, Result};
use crate::store::Backend;

const BUILT_IN_MAX_LEASE: Duration = Duration::from_secs(3600);

/// Where a lock is kept.
#[derive(Clone)]
pub struct ResolvedLock {
    /// The lock's backend. It stays the same `Arc` through a change of password, certificate or
    /// address. Once the `LockBackend` is deleted or names other storage, this backend's heartbeats
    /// end, and it refuses every call except a release.
    pub backend: Arc<dyn Backend>,
    /// The key without a tag.
    pub key: Key,
    /// The longest lease allowed.
    pub max_lease: Duration,
    /// Why `Ready` is false although calls are worth trying: the backend failed its last check,
    /// or its new settings do not work and the earlier ones are still in use.
    pub failure: Option<NotReady>,
}

impl ResolvedLock {
    /// The key of the independent lock with this tag, or the lock's own key if there is no tag.
    pub fn key_for(&self, tag: Option<&str>) -> Result<Key> {
        match tag {
            Some(_) => Key::new(None, self.key.name(), tag),
            None => Ok(self.key.clone()),
        }
    }
}

impl Catalog {
    /// Finds the backend and key for a new claim on `lock`. Unlike [`Catalog::locate`], this also
    /// checks the limits on its lease and its namespace.
    pub fn resolve(&self, lock: &LockObject) -> Result<ResolvedLock, NotReady> {
        let resolved = self.locate(lock)?;
        let (lease, limit) =
            (lock.spec.as_ref().map_err(Clone::clone)?.lease(), resolved.max_lease);
        if lease > limit {
            let message = format!(
                "leaseDuration {lease:?} is above the limit of {limit:?} on backend {}: \
                 shorten it, or raise the backend's maxLeaseDuration",
                lock.backend_name()
            );
            return Err(NotReady::new(Reason::LeaseTooLong, message));
        }
        self.ranking.read().check(lock)?;
        Ok(resolved)
    }

    /// Finds the backend and key for renewing, releasing or reading the claims on `lock`. Existing
    /// claims keep the lease that they have, so no limit is checked. This also works for a lock
    /// that has been deleted.
    pub fn locate(&self, lock: &LockObject) -> Result<ResolvedLock, NotReady> {
        let spec = lock.spec.as_ref().map_err(Clone::clone)?;
        let (namespace, key) = (&*lock.name.namespace, spec.key.as_ref());
        let key = key.map_or(&*lock.name.name, String::as_str);
        let built_in = self.built_in.get().ok_or_else(|| {
            let message = "this replica waits for those of the earlier release to stop";
            NotReady::new(Reason::Connecting, message)
        })?;
        let Some(name) = lock.backend_ref() else {
            return Ok(ResolvedLock {
                backend: built_in.clone(),
                key: Key::new(Some(namespace), key, None)?,
                max_lease: BUILT_IN_MAX_LEASE,
                failure: None,
            });
        };
        self.admit(namespace, name)?;
        let controllers = self.controllers.read();
        let state = controllers.get(name).map(|controller| &controller.state);
        let failure = state.and_then(|state| Some(state.failure.as_ref()?.of_backend(name)));
        let Some(route) = state.and_then(|state| state.route.as_ref()) else {
            return Err(failure.unwrap_or_else(|| NotReady::connecting().of_backend(name)));
        };
        let prefix = (route.key_scope == KeyScope::Namespace).then_some(namespace);
        Ok(ResolvedLock {
            backend: route.link.clone(),
            key: Key::new(prefix, key, None)?,
            max_lease: route.max_lease,
            failure,
        })
    }

    /// How many of the lock's shards are served. A lock that is past its namespace's limit on locks
    /// gets no more shards, but keeps those that it has, since their pods may be at work.
    pub fn served_shards(&self, lock: &LockObject) -> u32 {
        let asked = lock.shards();
        if asked == 0 || self.ranking.read().has_room_for(lock) {
            return asked;
        }
        let served = lock.status.shards.as_ref().map_or(0, |shards| shards.total);
        served.min(asked as usize) as u32
    }

    /// Fails unless the `LockBackend` exists, is valid, and allows the namespace.
    pub(super) fn admit(&self, namespace: &str, name: &str) -> Result<(), NotReady> {
        let backend = self.backends.read().get(name).cloned();
        let backend = backend.ok_or_else(|| NotReady::no_backend(name))?;
        let (_, selector) = backend.spec.as_ref().map_err(|problem| problem.of_backend(name))?;
        if selector.selects_all() {
            return Ok(());
        }
        match self.namespaces.read().get(namespace) {
            Some(labels) if selector.matches(labels) => Ok(()),
            Some(_) => Err(NotReady::new(
                Reason::NamespaceNotAllowed,
                format!(
                    "the namespaceSelector of LockBackend {name} leaves out the namespace \
                     {namespace}: ask an administrator to allow it"
                ),
            )),
            None => Err(NotReady::new(Reason::Connecting, "the namespace has not been seen yet")),
        }
    }
}
