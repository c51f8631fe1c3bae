//! Records in Kubernetes Leases. The version is the Lease's `resourceVersion`.
//!
//! dlock empties a Lease before it deletes it. So a Lease that goes with claims in it was deleted
//! by somebody else, and every process that watches can tell.

mod connection;
mod foreign;

mod format {
    pub fn namespace_of(key: &str) -> Option<&str> {
        key.split_once('/').map(|(namespace, _)| namespace)
    }
}

use std::sync::Arc;
use std::time::Duration;

pub use self::connection::{client, describe};
pub use self::foreign::ClientGo;
use super::{Config, Store};
use crate::lock::{Error, Result};

/// The longest lease. The API server never forgets a write, so no pause limits it.
pub const MAX_LEASE: Duration = Duration::from_secs(60 * 60);

/// Where a store keeps and watches its Leases.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The namespace of keys that do not start with one.
    pub default_namespace: String,
    /// What to keep in memory.
    pub watch: Watch,
}

/// Which Leases a store keeps in memory. Other namespaces are watched from their first use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Watch {
    /// Those of every namespace.
    Cluster,
    /// Those of one namespace.
    Namespace(String),
    /// None.
    AsUsed,
}

/// The cluster that the kubeconfig, or else the pod, names.
pub async fn infer_cluster() -> Result<kube::Config> {
    let cluster = kube::Config::infer().await;
    cluster.map_err(|error| Error::Refused(format!("no cluster to use: {error}")))
}

/// The store for this cluster.
pub fn open(_: &Config, _: kube::Config) -> Result<Arc<dyn Store>> {
    Err(Error::Invalid("the Lease store is not ported yet".into()))
}
