//! The cached form of a `DistributedLock`.

use std::collections::BTreeMap;
use std::fmt;

use compact_str::CompactString;
use jiff::Timestamp;
use kube::core::{DeserializeGuard, Selector};

use super::{NotReady, Reason};
use crate::api::{DistributedLock, DistributedLockSpec, DistributedLockStatus, MAX_SHARDS};

/// The name that status and metrics use for the built-in backend.
pub const BUILT_IN: &str = "kubernetes";

/// Names a `DistributedLock`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LockName {
    /// Its namespace.
    pub namespace: CompactString,
    /// Its name there.
    pub name: CompactString,
}

impl LockName {
    /// The lock `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A `DistributedLock`, without what the operator never reads.
#[derive(Clone, Debug, PartialEq)]
pub struct LockObject {
    /// Its namespace and name.
    pub name: LockName,
    /// Tells this object apart from an earlier one with the same name.
    pub uid: String,
    /// The version on which writes to the object are conditional.
    pub resource_version: String,
    /// Counts changes to the spec.
    pub generation: i64,
    /// When it was created, to the second.
    pub created: Timestamp,
    /// Whether the object has been deleted, and remains only because of its finalizers.
    pub deleting: bool,
    /// Its finalizers.
    pub finalizers: Vec<String>,
    /// Its annotations under `dlock.dev`.
    pub annotations: BTreeMap<String, String>,
    /// Its spec, or why that cannot be used.
    pub spec: Result<DistributedLockSpec, NotReady>,
    /// Its status.
    pub status: DistributedLockStatus,
}

impl LockObject {
    /// The `LockBackend` that it names.
    pub fn backend_ref(&self) -> Option<&str> {
        Some(&self.spec.as_ref().ok()?.backend_ref.as_ref()?.name)
    }

    /// How many shards its spec asks for, or 0.
    pub fn shards(&self) -> u32 {
        self.spec.as_ref().ok().and_then(|spec| spec.shards).unwrap_or(0).min(MAX_SHARDS)
    }

    /// Its backend, for status and metrics.
    pub fn backend_name(&self) -> &str {
        self.backend_ref().unwrap_or(BUILT_IN)
    }
}

impl From<DeserializeGuard<DistributedLock>> for LockObject {
    fn from(object: DeserializeGuard<DistributedLock>) -> Self {
        let (metadata, spec, status) = match object.0 {
            Ok(lock) => (lock.metadata, checked(lock.spec), lock.status),
            Err(broken) => (broken.metadata, Err(NotReady::unreadable(&broken.error)), None),
        };
        let annotations = metadata.annotations.into_iter().flatten();
        Self {
            name: LockName {
                namespace: metadata.namespace.unwrap_or_default().into(),
                name: metadata.name.unwrap_or_default().into(),
            },
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            annotations: annotations.filter(|(name, _)| name.contains("dlock.dev/")).collect(),
            spec,
            status: status.unwrap_or_default(),
        }
    }
}

fn checked(spec: DistributedLockSpec) -> Result<DistributedLockSpec, NotReady> {
    match spec.pod_selector.clone().map(Selector::try_from) {
        Some(Err(error)) => {
            Err(NotReady::new(Reason::InvalidSpec, format!("podSelector: {error}")))
        }
        _ => Ok(spec),
    }
}
