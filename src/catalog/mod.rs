//! What every replica of the operator knows: cached resources, and the live backends.

mod backend;
mod binding;
mod cache;
mod changes;
mod controller;
mod limits;
mod link;
mod lock;
mod measured;
mod mover;
mod not_ready;
mod report;
mod resolve;
mod start;
mod state;
mod watches;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use futures::future::{BoxFuture, OptionFuture};
use kube::{Api, Client};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::history::{Backlog, GrantLog};
use crate::host::Host;
use crate::lock::Result;
use crate::store::{Backend, Config};
use backend::{BackendObject, SecretData};
use binding::Replica;
pub(crate) use cache::Cache;
pub use changes::Changes;
use changes::Subscribers;
pub use limits::Limits;
use limits::Ranking;
pub use lock::{BUILT_IN, LockName, LockObject};
pub use not_ready::{NotReady, Reason};
pub use resolve::ResolvedLock;
use state::ControllerHandle;

/// Which objects this replica serves, and who it is.
#[derive(Clone, Debug)]
pub struct CatalogSettings {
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
    /// The limits on each namespace. They must be the same on every replica.
    pub limits: Limits,
}

/// What a replica runs on. A simulation supplies its own.
#[cfg(feature = "internals")]
pub struct Platform {
    /// Its clocks and tasks.
    pub host: Arc<dyn Host>,
    /// The client for the API server.
    pub client: Client,
    /// The backend of locks that name none.
    pub built_in: Arc<dyn Backend>,
    /// Opens the backend that a `LockBackend` names.
    pub connect: Connect,
}

/// Opens the backend that a `LockBackend` names.
pub type Connect =
    Box<dyn Fn(Config) -> BoxFuture<'static, Result<Arc<dyn Backend>>> + Send + Sync>;

/// The cluster that the operator serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// The UID of `kube-system`. It identifies the cluster that owns a claim or a heartbeat.
    pub id: String,
    /// A name to show to people. It may change, and two clusters may have the same name.
    pub name: String,
}

/// A replica's view of the locks and backends. It answers from memory, so it goes on answering
/// while the API server is down.
pub struct Catalog {
    /// The injected pods that are shutting down, by UID, each with the name of its lock.
    pub leaving_pods: RwLock<HashMap<CompactString, CompactString>>,
    /// Where the claim API and the reconciler log grants.
    pub grant_log: GrantLog,
    /// What they have seen of holders, until it is written to the histories.
    pub history_backlog: Backlog,
    host: Arc<dyn Host>,
    connect: Connect,
    client: Client,
    settings: CatalogSettings,
    cluster: Cluster,
    replica: Replica,
    /// Until this is set, no backend is used.
    built_in: OnceLock<Arc<dyn Backend>>,
    locks: Cache<LockName, LockObject>,
    /// To avoid deadlock, lock this before any of the caches.
    ranking: RwLock<Ranking>,
    backends: Cache<String, BackendObject>,
    secrets: Cache<String, SecretData>,
    /// The labels of each namespace.
    namespaces: Cache<String, BTreeMap<String, String>>,
    /// To avoid deadlock, lock this before any of the caches.
    controllers: RwLock<HashMap<String, ControllerHandle>>,
    subscribers: Subscribers,
    backends_changed: watch::Sender<()>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Catalog {
    /// This replica's clocks and tasks.
    pub fn host(&self) -> &Arc<dyn Host> {
        &self.host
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

    /// The settings that the catalog was started with.
    pub fn settings(&self) -> &CatalogSettings {
        &self.settings
    }

    /// The cluster that the operator serves.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The backend of locks that name none.
    ///
    /// # Panics
    /// Before [`Catalog::open_backends`].
    pub fn built_in(&self) -> &Arc<dyn Backend> {
        self.built_in.get().expect("the backends are open")
    }

    /// Every backend that claims can go to now, with its name.
    pub fn connected_backends(&self) -> Vec<(String, Arc<dyn Backend>)> {
        let mut backends = Vec::new();
        backends.extend(self.built_in.get().map(|backend| (BUILT_IN.to_owned(), backend.clone())));
        for (name, controller) in self.controllers.read().iter() {
            if let Some(route) = &controller.state.route {
                backends.push((name.clone(), route.link.clone()));
            }
        }
        backends
    }

    /// The lock of this name.
    pub fn lock(&self, name: &LockName) -> Option<Arc<LockObject>> {
        self.locks.read().get(name).cloned()
    }

    /// Every lock in one namespace.
    pub fn locks_in(&self, namespace: &str) -> Vec<Arc<LockObject>> {
        let locks = self.locks.read();
        let from = locks.range(LockName::new(namespace, "")..).map(|(_, lock)| lock);
        from.take_while(|lock| lock.name.namespace == namespace).cloned().collect()
    }

    /// Yields the name of every existing lock. After that it yields a lock's name whenever the lock
    /// is created, changed or deleted, or [`Catalog::resolve`] may give a different answer for it.
    pub fn changes(&self) -> Changes {
        self.subscribers.add(self.locks.read().keys())
    }

    /// Stops using every backend before the process ends. Claims are not released, so that other
    /// replicas can go on renewing them.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        let flush = OptionFuture::from(self.built_in.get().map(|backend| backend.flush()));
        tokio::join!(flush, self.tasks.wait());
    }

    /// Starts a task that [`Catalog::close`] waits for.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.host.spawn(Box::pin(self.tasks.track_future(task)));
    }

    fn notify_locks(&self, affected: impl Fn(&LockObject) -> bool) {
        self.subscribers.notify(&self.lock_names(affected));
    }

    fn lock_names(&self, is_wanted: impl Fn(&LockObject) -> bool) -> Vec<LockName> {
        let locks = self.locks.read();
        locks.values().filter(|lock| is_wanted(lock)).map(|lock| lock.name.clone()).collect()
    }
}
