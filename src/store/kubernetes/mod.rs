//! Records in Kubernetes Leases. The version is the Lease's `resourceVersion`.
//!
//! dlock empties a Lease before it deletes it. So a Lease that goes with claims in it was deleted
//! by somebody else, and every process that watches can tell.

mod connection;
mod foreign;
mod format;
mod janitor;
mod watch;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Patch, PatchParams, PostParams};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::connection::{Connection, is_status};
pub use self::connection::{client, describe};
pub use self::foreign::ClientGo;
use self::format::{Contents, Place};
use self::janitor::Janitor;
use self::watch::Watcher;
use super::{
    ChangeSink, Config, Feed, Health, Outcome, RecordStore, Shape, Step, Stored, Write, Written,
};
use crate::lock::{Error, Key, Result, Version};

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
pub fn open(config: &Config, cluster: kube::Config) -> Result<Arc<dyn RecordStore>> {
    let watch = if config.serves_cluster { Watch::Cluster } else { Watch::AsUsed };
    let scope = Scope { default_namespace: cluster.default_namespace.clone(), watch };
    Ok(Arc::new(Store::new(cluster, scope)?))
}

/// The Lease store.
pub struct Store {
    shared: Arc<Shared>,
    watchers: Mutex<HashMap<Option<String>, Arc<Watcher>>>,
    _stop: DropGuard,
}

/// What the store's tasks share.
struct Shared {
    connection: Connection,
    scope: Scope,
    sink: OnceLock<ChangeSink>,
    janitor: Janitor,
    stopped: CancellationToken,
}

impl Shared {
    fn place(&self, key: &Key) -> Place {
        Place::of(key, &self.scope.default_namespace)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }
}

impl Store {
    /// A store that has not connected yet.
    pub fn new(cluster: kube::Config, scope: Scope) -> Result<Self> {
        super::install_crypto();
        let stopped = CancellationToken::new();
        let shared = Arc::new(Shared {
            connection: Connection::new(cluster)?,
            scope,
            sink: OnceLock::new(),
            janitor: Janitor::default(),
            stopped: stopped.clone(),
        });
        shared.spawn(janitor::run(shared.clone()));
        Ok(Self { shared, watchers: Mutex::default(), _stop: stopped.drop_guard() })
    }

    /// The watcher that keeps all of a namespace's Leases in memory, if there is one.
    fn cache_of(&self, namespace: Option<&str>) -> Option<Arc<Watcher>> {
        match &self.shared.scope.watch {
            Watch::Cluster => Some(self.start_watcher(None, true)),
            Watch::Namespace(own) if namespace.is_none_or(|namespace| namespace == own) => {
                Some(self.start_watcher(Some(own), true))
            }
            _ => None,
        }
    }

    fn watcher(&self, namespace: &str) -> Arc<Watcher> {
        self.cache_of(Some(namespace)).unwrap_or_else(|| self.start_watcher(Some(namespace), false))
    }

    fn start_watcher(&self, namespace: Option<&str>, lists_all: bool) -> Arc<Watcher> {
        let mut watchers = self.watchers.lock();
        let start =
            |namespace: &Option<String>| Watcher::start(&self.shared, namespace.clone(), lists_all);
        watchers.entry(namespace.map(str::to_owned)).or_insert_with_key(start).clone()
    }

    /// An API server that is starting refuses everybody, until it has loaded its RBAC rules.
    async fn step(&self, step: &Step) -> Result<Outcome> {
        match self.try_step(step).await {
            Err(Error::Refused(why)) if self.shared.connection.is_unready().await => {
                Err(Error::Unreachable(format!("{why}; it does not report itself ready")))
            }
            // It may have become ready since it refused.
            Err(Error::Refused(_)) => Box::pin(self.try_step(step)).await,
            outcome => outcome,
        }
    }

    async fn try_step(&self, step: &Step) -> Result<Outcome> {
        let (key, place) = (step.key(), self.shared.place(step.key()));
        let contents = match (step, self.cache_of(Some(&place.namespace))) {
            (Step::Write(write), _) => return self.write(write, &place).await,
            (Step::Peek(_), Some(cache)) => {
                cache.catch_up().await?;
                cache.last_seen(key)
            }
            _ => self.read(key, &place).await?,
        };
        Ok(Outcome::Current(contents.map(Contents::stored).transpose()?.flatten()))
    }

    async fn read(&self, key: &Key, place: &Place) -> Result<Option<Contents>> {
        let leases = self.shared.connection.leases(Some(&place.namespace))?;
        if let Some(lease) = leases.get_opt(&place.name).await.map_err(describe)? {
            return Ok(Some(Contents::of(&lease, key)));
        }
        let started = || self.watchers.lock().get(&Some(place.namespace.clone())).cloned();
        if let Some(watcher) = self.cache_of(Some(&place.namespace)).or_else(started) {
            watcher.see_gone(key).await?;
        }
        Ok(None)
    }

    async fn write(&self, write: &Write, place: &Place) -> Result<Outcome> {
        let watcher = self.watcher(&place.namespace);
        // An emptied Lease counts as absent, and is written over.
        let mut over = write.expected.or_else(|| self.shared.janitor.emptied(&write.key));
        loop {
            let written = match over {
                Some(version) => self.update(write, place, version, &watcher).await?,
                None => self.create(write, place, &watcher).await?,
            };
            if let Some(version) = written {
                self.shared.janitor.note(
                    &write.key,
                    version,
                    write.value.is_none(),
                    janitor::OWN_DELAY,
                );
                return Ok(Outcome::Written(Written {
                    version,
                    epoch_start: 0,
                    max_lease: MAX_LEASE,
                }));
            }
            let found = self.read(&write.key, place).await?;
            over = found.as_ref().map(|contents| contents.version);
            let current = found.map(Contents::stored).transpose()?.flatten();
            if current.is_some() || write.expected.is_some() {
                return Ok(Outcome::Current(current));
            }
        }
    }

    /// A patch, since replacing a Lease that is gone would create it whatever the version.
    async fn update(
        &self,
        write: &Write,
        place: &Place,
        over: Version,
        watcher: &Watcher,
    ) -> Result<Option<Version>> {
        let leases = self.shared.connection.leases(Some(&place.namespace))?;
        let patch = Patch::Merge(format::lease(write, place, Some(over)));
        match leases.patch(&place.name, &PatchParams::default(), &patch).await {
            Ok(lease) => {
                Ok(Some(watcher.expect(format::version(&lease.metadata.resource_version)?)))
            }
            Err(error) if is_status(&error, 409) || is_status(&error, 404) => Ok(None),
            Err(error) => Err(describe(error)),
        }
    }

    /// It waits until the watch shows the new Lease, and so any deletion by hand just before it.
    async fn create(
        &self,
        write: &Write,
        place: &Place,
        watcher: &Watcher,
    ) -> Result<Option<Version>> {
        watcher.started().await?;
        let leases = self.shared.connection.leases(Some(&place.namespace))?;
        let lease: Lease = serde_json::from_value(format::lease(write, place, None))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        match leases.create(&PostParams::default(), &lease).await {
            Ok(lease) => {
                let version = watcher.expect(format::version(&lease.metadata.resource_version)?);
                watcher.catch_up().await?;
                Ok(Some(version))
            }
            Err(error) if is_status(&error, 409) => Ok(None),
            Err(error) => Err(describe(error)),
        }
    }
}

#[async_trait]
impl RecordStore for Store {
    fn shape(&self) -> Shape {
        // Annotations may have 256 KiB in all, and the record is in base64.
        Shape { lanes: 16, max_batch: 4, max_record_bytes: 168 << 10, feed: Feed::Complete }
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.shared.sink.set(sink);
    }

    fn set_interest(&self, key: &Key, interested: bool) {
        if interested {
            self.watcher(&self.shared.place(key).namespace);
        }
    }

    async fn max_lease(&self) -> Result<Duration> {
        Ok(MAX_LEASE)
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        let attempt = self.shared.connection.attempt();
        let outcomes = join_all(steps.iter().map(|step| self.step(step))).await;
        attempt.finish();
        Ok(outcomes)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>> {
        let namespace = format::namespace_of(prefix);
        let all = match self.cache_of(namespace) {
            Some(cache) => {
                let everything = async move { cache.catch_up().await.map(|()| cache.everything()) };
                stream::once(everything).boxed()
            }
            None => {
                let pages =
                    watch::pages(self.shared.clone(), namespace.map(str::to_owned), watch::PAGE);
                pages.map_ok(|page| page.leases).boxed()
            }
        };
        let prefix = prefix.to_owned();
        let wanted = move |(key, contents): (Key, Contents)| {
            let stored =
                contents.stored().transpose().filter(|_| key.as_stored().starts_with(&prefix));
            std::future::ready(Ok(stored.map(|stored| (key, stored))))
        };
        all.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().try_filter_map(wanted).boxed()
    }

    async fn health(&self) -> Result<Health> {
        let server =
            self.shared.connection.client()?.apiserver_version().await.map_err(describe)?;
        Ok(Health {
            server_version: format!("Kubernetes {}", server.git_version),
            storage_id: "kubernetes".into(),
            max_lease: MAX_LEASE,
            paused_for: None,
            warnings: Vec::new(),
        })
    }

    async fn init(&self) -> Result<()> {
        self.health().await.map(drop)
    }

    async fn flush(&self) {
        janitor::delete_due(&self.shared, janitor::OWN_DELAY).await;
    }
}
