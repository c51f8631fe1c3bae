//! From a `DistributedLock` to its backend and key.

use std::sync::Arc;
use std::time::Duration;

use super::{Catalog, LockObject, NotReady, Reason};
use crate::lock::{Key, Result};
use crate::store::Backend;

/// Where a lock is kept.
#[derive(Clone)]
pub struct Resolved {
    /// It stays the same `Arc` through a change of password, certificate or address. Once the
    /// `LockBackend` is deleted or names other storage, its calls fail and its heartbeats end.
    pub backend: Arc<dyn Backend>,
    /// The key without a tag.
    pub key: Key,
    /// The longest lease allowed.
    pub max_lease: Duration,
    /// Why `Ready` is false although calls are worth trying: the backend failed its last check,
    /// or its new settings do not work and the earlier ones are still in use.
    pub trouble: Option<NotReady>,
}

impl Resolved {
    /// The key of one of the independent locks under this one, or with no tag its own.
    pub fn key_for(&self, tag: Option<&str>) -> Result<Key> {
        match tag {
            Some(_) => Key::new(None, self.key.name(), tag),
            None => Ok(self.key.clone()),
        }
    }
}

impl Catalog {
    /// Where to make a new claim on `lock`.
    pub fn resolve(&self, lock: &LockObject) -> Result<Resolved, NotReady> {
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
        Ok(resolved)
    }

    /// Where to renew, release or read the claims on `lock`, which keep the lease that they have.
    /// It works for a lock that has been deleted, too.
    pub fn locate(&self, lock: &LockObject) -> Result<Resolved, NotReady> {
        let spec = lock.spec.as_ref().map_err(Clone::clone)?;
        let (namespace, key) = (&*lock.name.namespace, spec.key.as_ref());
        let key = key.map_or(&*lock.name.name, String::as_str);
        let Some(name) = lock.backend_ref() else {
            return Ok(Resolved {
                backend: self.built_in.clone(),
                key: Key::new(Some(namespace), key, None)?,
                max_lease: Duration::from_secs(3600),
                trouble: None,
            });
        };
        let message = format!("there is no LockBackend {name}: ask an administrator to create it");
        Err(NotReady::new(Reason::BackendNotFound, message))
    }
}
