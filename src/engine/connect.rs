//! From a URL to a backend.

use std::sync::Arc;

use crate::host::Host;
use crate::lock::{Error, Result};
use crate::store::{self, Backend, BackendKind, Config, RecordStore};

/// The backend that `config` names. It checks the URL and reads local files, but does not connect.
pub async fn connect(config: &Config) -> Result<Arc<dyn Backend>> {
    store::install_crypto();
    #[allow(unused_variables, reason = "unused when no record store's feature is on")]
    let engine = |store: Arc<dyn RecordStore>| -> Arc<dyn Backend> {
        Arc::new(super::Engine::start(store, <dyn Host>::system(), config.serves_cluster))
    };
    match config.url.kind() {
        #[cfg(feature = "kubernetes")]
        BackendKind::Kubernetes => store::kubernetes::open(config).await.map(engine),
        #[cfg(feature = "postgres")]
        BackendKind::Postgres => store::postgres::open(config).map(engine),
        #[cfg(feature = "mysql")]
        BackendKind::MySql => store::mysql::open(config).map(engine),
        #[cfg(feature = "redis")]
        BackendKind::Redis => store::redis::open(config).map(engine),
        #[cfg(feature = "zookeeper")]
        BackendKind::ZooKeeper => store::zookeeper::open(config),
        #[allow(unreachable_patterns, reason = "reachable when a feature is off")]
        kind => Err(Error::Invalid(format!("this build of dlock has no {kind:?} support"))),
    }
}
