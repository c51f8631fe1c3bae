//! Starting the catalog: first its caches, and then its backends.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::binding::Replica;
use super::cache::Cache;
use super::changes::Subscribers;
use super::limits::Ranking;
use super::link::BackendLink;
use super::lock::BUILT_IN;
use super::measured::BackendMetrics;
use super::{Catalog, CatalogSettings, Cluster, Connect};
use crate::host::Host;
use crate::lock::with_causes;
use crate::store::Backend;

/// How long a starting replica waits for the first check of each backend. It should start out
/// serving every backend that works, but must not be held up by one that hangs.
const LONGEST_WAIT_FOR_BACKENDS: Duration = Duration::from_secs(3);

impl Catalog {
    /// Starts the watches, and returns once each has listed its objects, however long that takes.
    #[cfg(feature = "internals")]
    pub async fn start(platform: super::Platform, settings: CatalogSettings) -> Arc<Self> {
        let super::Platform { host, client, built_in, connect } = platform;
        let catalog = Self::start_without_backends(host, client, connect, settings).await;
        catalog.open_backends(built_in).await;
        catalog
    }

    /// Like [`Catalog::start`], but every lock is `Connecting` until [`Catalog::open_backends`].
    pub async fn start_without_backends(
        host: Arc<dyn Host>,
        client: Client,
        connect: Connect,
        settings: CatalogSettings,
    ) -> Arc<Self> {
        let id = cluster_id(&client).await;
        let name = settings.cluster_name.clone().unwrap_or_else(|| id.chars().take(8).collect());
        let catalog = Arc::new(Self {
            host,
            connect,
            client,
            cluster: Cluster { id, name },
            replica: Replica::this_process(settings.pod_name.clone()),
            ranking: RwLock::new(Ranking::new(settings.limits)),
            settings,
            leaving_pods: RwLock::default(),
            grant_log: Default::default(),
            history_backlog: Default::default(),
            built_in: OnceLock::new(),
            locks: Cache::default(),
            backends: Cache::default(),
            secrets: Cache::default(),
            namespaces: Cache::default(),
            controllers: RwLock::default(),
            subscribers: Subscribers::default(),
            backends_changed: watch::Sender::new(()),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        catalog.start_watches().await;
        catalog
    }

    /// Begins to use the built-in backend, and connects to the others.
    pub async fn open_backends(self: &Arc<Self>, built_in: Arc<dyn Backend>) {
        self.built_in
            .get_or_init(|| Arc::new(BackendLink::new(built_in, BackendMetrics::new(BUILT_IN))));
        self.update_controllers();
        self.notify_locks(|_| true);
        let _ = tokio::time::timeout(LONGEST_WAIT_FOR_BACKENDS, self.backends_checked()).await;
    }

    async fn backends_checked(&self) {
        let mut changes = self.backends_changed.subscribe();
        while self
            .controllers
            .read()
            .values()
            .any(|controller| controller.state.describes.is_none())
        {
            let _ = changes.changed().await;
        }
    }
}

/// `kube-system` cannot be deleted, so its UID lasts as long as the cluster.
async fn cluster_id(client: &Client) -> String {
    let namespaces = Api::<Namespace>::all(client.clone());
    loop {
        let request = namespaces.get_metadata("kube-system");
        let error = match tokio::time::timeout(Duration::from_secs(10), request).await {
            Ok(Ok(system)) => return system.uid().unwrap_or_default(),
            Ok(Err(error)) => with_causes(&error),
            Err(error) => error.to_string(),
        };
        tracing::warn!(error, "cannot read the namespace kube-system; will try again");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
