//! Which locks a command claims, and how it reaches them.

use std::sync::Arc;

use crate::client::{Client, Lock, Remote};
use crate::lock::{ClaimMode, Key};
use crate::store::Backend;

/// How a lock is reached: directly in a backend, or through the operator.
pub enum LockRoute {
    Backend(Arc<dyn Backend>),
    Operator(Arc<Remote>),
}

/// One lock, as the user named it.
#[derive(Clone)]
pub struct NamedLock {
    pub key: Key,
    /// The lock's name as it was typed, without the namespace or the tag.
    pub name: String,
}

/// The locks to hold, and how to claim them.
pub struct LockTarget {
    pub route: LockRoute,
    pub client: Client,
    /// The URL that identifies the backend or the operator. It may contain a password.
    pub place: String,
    /// At least one lock, and none twice.
    pub locks: Vec<NamedLock>,
    pub mode: ClaimMode,
    /// Builds the request for a new claim on one of the locks.
    pub claim: Box<dyn Fn(&NamedLock) -> Lock + Send + Sync>,
}

impl LockTarget {
    /// The key of the lock that was named first.
    pub fn key(&self) -> &Key {
        &self.locks[0].key
    }
}
