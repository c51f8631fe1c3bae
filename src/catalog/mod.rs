//! What every replica of the operator knows: cached resources, and the live backends.

mod cache;
mod changes;
mod lock;
mod not_ready;
mod resolve;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::core::DeserializeGuard;
use kube::runtime::watcher;
use kube::{Api, Client};

use crate::api::DistributedLock;
use crate::store::Backend;
use cache::Cache;
pub use changes::Changes;
use changes::Subscribers;
pub use lock::{BUILT_IN, LockName, LockObject};
pub use not_ready::{NotReady, Reason};
pub use resolve::Resolved;

/// Which objects this replica serves, and who it is.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The operator's own namespace.
    pub namespace: String,
    /// The only namespace to serve; none for all.
    pub watch_namespace: Option<String>,
    /// A label selector for the `LockBackend`s to serve; none for all.
    pub backend_selector: Option<String>,
    /// What people call this cluster.
    pub cluster_name: Option<String>,
    /// The pod that this replica runs in, if it runs in one.
    pub pod_name: Option<String>,
}

/// The cluster that the operator serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// The UID of `kube-system`. Use it to tell whose a claim or a heartbeat is.
    pub id: String,
    /// For people. It may change, and two clusters may have the same.
    pub name: String,
}

/// Answers from memory, so it goes on answering while the API server is away.
pub struct Catalog {
    client: Client,
    settings: Settings,
    cluster: Cluster,
    built_in: Arc<dyn Backend>,
    locks: Cache<LockName, LockObject>,
    subscribers: Subscribers,
}

impl Catalog {
    /// Starts the watches, and returns once each has listed its objects.
    pub async fn start(
        client: Client,
        settings: Settings,
        built_in: Arc<dyn Backend>,
    ) -> kube::Result<Arc<Self>> {
        let system = Api::<Namespace>::all(client.clone()).get_metadata("kube-system").await?;
        let id = system.metadata.uid.unwrap_or_default();
        let name = settings.cluster_name.clone().unwrap_or_else(|| id.chars().take(8).collect());
        let catalog = Arc::new(Self {
            client,
            settings,
            cluster: Cluster { id, name },
            built_in,
            locks: Cache::default(),
            subscribers: Subscribers::default(),
        });
        let this = catalog.clone();
        tokio::spawn(async move {
            let compact = |object: DeserializeGuard<DistributedLock>| {
                let lock = LockObject::from(object);
                (lock.name.clone(), lock)
            };
            let changed = |names: &[LockName]| this.subscribers.tell(names);
            this.locks.follow(this.served(), watcher::Config::default(), compact, changed).await;
        });
        catalog.locks.listed().await;
        Ok(catalog)
    }

    /// The client for the API server.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The objects of one kind in the namespaces that this operator serves.
    pub fn served<K>(&self) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        match &self.settings.watch_namespace {
            Some(namespace) => Api::namespaced(self.client(), namespace),
            None => Api::all(self.client()),
        }
    }

    /// What it was started with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The cluster that the operator serves.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The backend of locks that name none.
    pub fn built_in(&self) -> &Arc<dyn Backend> {
        &self.built_in
    }

    /// The lock of this name.
    pub fn lock(&self, name: &LockName) -> Option<Arc<LockObject>> {
        self.locks.read().get(name).cloned()
    }

    /// Every lock.
    pub fn locks(&self) -> Vec<Arc<LockObject>> {
        self.locks.read().values().cloned().collect()
    }

    /// Every lock in one namespace.
    pub fn locks_in(&self, namespace: &str) -> Vec<Arc<LockObject>> {
        let locks = self.locks.read();
        let from = locks.range(LockName::new(namespace, "")..).map(|(_, lock)| lock);
        from.take_while(|lock| lock.name.namespace == namespace).cloned().collect()
    }

    /// Names every lock there is, and then each that is created, changed or deleted, or that
    /// [`Catalog::resolve`] may now answer differently for.
    pub fn changes(&self) -> Changes {
        self.subscribers.add(self.locks.read().keys())
    }

    /// Lets go of every backend before the process ends. Claims stay, for other replicas to renew.
    pub async fn close(&self) {
        self.built_in.flush().await;
    }
}
