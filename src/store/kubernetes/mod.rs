//! Entries in Kubernetes Leases. An entry's version is its Lease's `resourceVersion`, and its
//! position is the version of the write that appended it or sent it to the back.
//!
//! dlock empties a Lease before it deletes it. So if a Lease disappears with a claim in it,
//! somebody else deleted it, and any process that watches it puts it back.

mod connection;
mod foreign;
mod format;
mod index;
mod janitor;
mod kubeconfig;
mod offsets;
mod plugin;
mod requests;
mod restore;
mod steps;
mod upgrade;
mod watch;
mod watchers;

#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{join, join_all, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kube::api::ListParams;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::connection::Connection;
pub use self::connection::client;
pub use self::foreign::ClientGo;
use self::format::{FORMAT_LABEL, LeaseContents, LeaseDraft, LeaseLocation};
use self::index::LeaseIndex;
use self::janitor::Janitor;
pub use self::kubeconfig::{infer_cluster, load_cluster};
use self::offsets::Offsets;
use self::requests::{ListFreshness, Requests};
use self::steps::KeySteps;
use self::watch::Watcher;
use self::watchers::Watchers;
use super::{
    Capabilities, Change, ChangeFeed, ChangeSink, Config, Entry, Epoch, ExchangeResult, Health,
    Interest, Move, Outcome, Read, Step, Store,
};
use crate::lock::{Error, Key, Result, Token, Version};

/// The longest lease allowed. It can be long because the API server never loses a write, so grants
/// never pause for the length of a lease.
pub const MAX_LEASE: Duration = Duration::from_secs(60 * 60);

/// Where a store keeps and watches its Leases.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The namespace of keys that do not start with one.
    pub default_namespace: String,
    /// What to keep in memory.
    pub watch: Watch,
    /// See [`Config::upgrades`].
    pub upgrades: bool,
}

/// Which Leases a store keeps in memory. It watches others as it needs them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Watch {
    /// Those of every namespace.
    Cluster,
    /// Those of one namespace.
    Namespace(String),
    /// No Leases, except while they are in use.
    AsUsed,
}

/// The store for this cluster.
pub fn open(config: &Config, cluster: kube::Config) -> Result<Arc<dyn Store>> {
    let scope = Scope {
        default_namespace: cluster.default_namespace.clone(),
        watch: if config.serves_cluster { Watch::Cluster } else { Watch::AsUsed },
        upgrades: config.upgrades,
    };
    Ok(Arc::new(Leases::new(cluster, scope)?))
}

type Listed = (Key, Result<Vec<Entry>>);

/// The Lease store.
pub struct Leases {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

/// What the store's tasks share.
struct Shared {
    requests: Requests,
    scope: Scope,
    sink: OnceLock<ChangeSink>,
    watchers: Watchers,
    janitor: Janitor,
    offsets: Offsets,
    stopped: CancellationToken,
}

impl Shared {
    fn location(&self, key: &Key) -> LeaseLocation {
        LeaseLocation::of(key, &self.scope.default_namespace)
    }

    fn report(&self, change: Change) {
        if let Some(sink) = self.sink.get() {
            sink(change);
        }
    }

    /// Ensures that later reads of the key from a watcher's cache are no older than this version of
    /// one of its Leases.
    fn expect(self: &Arc<Self>, location: &LeaseLocation, version: Version) {
        if let Some(cache) = self.watchers.cache(self, location) {
            cache.expect(version);
        }
    }

    /// The watcher that caches all of a key's Leases, if there is one. It is returned once it has
    /// caught up with every version given to [`Self::expect`].
    async fn caught_up_cache(
        self: &Arc<Self>,
        location: &LeaseLocation,
    ) -> Result<Option<Arc<Watcher>>> {
        let of_scope = self.watchers.of_scope(self, Some(&location.namespace));
        let listed = || self.watchers.cache(self, location).filter(|cache| cache.has_listed());
        let Some(cache) = of_scope.or_else(listed) else { return Ok(None) };
        Ok(cache.catch_up().await?.then_some(cache))
    }

    /// Takes steps that are all on one key.
    async fn take_steps(self: &Arc<Self>, steps: &[Step]) -> Vec<Result<Outcome>> {
        let (mut key, mut outcomes) = (KeySteps::new(self, &steps[0].key), Vec::new());
        for step in steps {
            outcomes.push(key.take(&step.action).await);
        }
        let ids = outcomes.iter_mut().flatten().flat_map(Outcome::ids_mut).collect();
        if let Err(error) = self.offsets.apply(&self.requests, key.namespace(), ids).await {
            outcomes.fill(Err(error));
        }
        outcomes
    }

    /// Sets the token offsets of a listed key's entries.
    async fn with_offsets(&self, (key, mut entries): Listed) -> Listed {
        let ids = entries.iter_mut().flatten().map(|entry| &mut entry.id).collect();
        let applied = self.offsets.apply(&self.requests, &self.location(&key).namespace, ids).await;
        (key, applied.and(entries))
    }

    /// See [`Requests::write`].
    async fn write(
        self: &Arc<Self>,
        (key, location): (&Key, &LeaseLocation),
        name: &str,
        over: Option<Version>,
        draft: &LeaseDraft<'_>,
    ) -> Result<Option<Version>> {
        let written = self.requests.write((key, location), name, over, draft).await?;
        Ok(written.inspect(|version| self.expect(location, *version)))
    }

    /// Writes an empty Lease, which the janitor will delete. Returns false if somebody else wrote
    /// first.
    async fn empty(
        self: &Arc<Self>,
        (key, location): (&Key, &LeaseLocation),
        name: &str,
        over: Option<Version>,
    ) -> Result<bool> {
        let written = self.write((key, location), name, over, &LeaseDraft::Empty).await?;
        let note = |version| self.janitor.note(location, name, version, Some(janitor::OWN_DELAY));
        Ok(written.map(note).is_some())
    }
}

impl Leases {
    /// A store that has not connected yet.
    pub fn new(cluster: kube::Config, scope: Scope) -> Result<Self> {
        let stopped = CancellationToken::new();
        let shared = Arc::new(Shared {
            requests: Requests::new(Connection::new(cluster)?, scope.default_namespace.clone()),
            scope,
            sink: OnceLock::new(),
            watchers: Watchers::default(),
            janitor: Janitor::default(),
            offsets: Offsets::default(),
            stopped: stopped.clone(),
        });
        let chores = join(janitor::run(shared.clone()), Watchers::narrow_when_idle(shared.clone()));
        tokio::spawn(stopped.clone().run_until_cancelled_owned(chores));
        Ok(Self { shared, _stop: stopped.drop_guard() })
    }
}

#[async_trait]
impl Store for Leases {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lanes: 16,
            max_batch: 4,
            max_positions: 1,
            reads_head: self.shared.scope.watch != Watch::AsUsed,
            fixed_order: None,
            feed: ChangeFeed::Complete,
        }
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.shared.sink.set(sink);
    }

    fn set_interest(&self, key: &Key, interest: Interest) {
        self.shared.watchers.set_interest(&self.shared, key, interest);
    }

    async fn max_lease(&self) -> Result<Duration> {
        Ok(MAX_LEASE)
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        let keys = steps.chunk_by(|a, b| a.key == b.key).map(|steps| self.shared.take_steps(steps));
        let epoch = Epoch { max_lease: MAX_LEASE, ..Epoch::default() };
        Ok(ExchangeResult { epoch, outcomes: join_all(keys).await.into_iter().flatten().collect() })
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        let (shared, prefix) = (self.shared.clone(), prefix.to_owned());
        let keys = async move {
            let namespace = format::namespace_of(&prefix);
            if let Some(cache) = shared.watchers.of_scope(&shared, namespace) {
                cache.catch_up().await?;
                return Ok(cache.look_at_all(|index| keys_in(index, &prefix)));
            }
            let options = ListParams::default().labels(FORMAT_LABEL);
            let (index, _) = shared.requests.list(namespace, options, ListFreshness::Fresh).await?;
            Ok::<_, Error>(keys_in(&index, &prefix))
        };
        let keys = stream::once(keys).map_ok(|keys| stream::iter(keys).map(Ok)).try_flatten();
        let shared = self.shared.clone();
        keys.and_then(move |listed| {
            let shared = shared.clone();
            async move { Ok(shared.with_offsets(listed).await) }
        })
        .boxed()
    }

    async fn health(&self) -> Result<Health> {
        let version = self.shared.requests.connection.server_version().await?;
        Ok(Health {
            server_version: format!("Kubernetes {version}"),
            storage_id: "kubernetes".into(),
            max_lease: MAX_LEASE,
            paused_for: None,
            has_moved: false,
            warnings: Vec::new(),
        })
    }

    /// A move away is not recorded. Locks that name no backend go on using these Leases, so they
    /// must keep working.
    async fn record_move(&self, end: &Move) -> Result<Token> {
        let Shared { requests, scope, offsets, .. } = &*self.shared;
        // A move is recorded twice: with a pause at its start, and without one at its end. Raising
        // the tokens is slow, so it is done only at the end.
        if let Move::Here { floor, pause: None, namespaces } = end {
            let all = namespaces.iter().chain([&scope.default_namespace]).unique();
            try_join_all(all.map(|namespace| offsets::lift(requests, namespace, *floor))).await?;
        }
        Ok(offsets.highest_token(requests.latest_version()))
    }

    async fn init(&self) -> Result<()> {
        self.health().await.map(drop)
    }

    async fn flush(&self) {
        janitor::delete_due(&self.shared, janitor::OWN_DELAY).await;
    }
}

/// The keys that start with `prefix` and have entries. A key in format 1 is converted in memory
/// only.
fn keys_in(index: &LeaseIndex, prefix: &str) -> Vec<Listed> {
    let mut keys = Vec::new();
    for (location, leases) in index {
        let key = leases.all().find_map(|lease| lease.key.as_ref());
        let Some(key) = key.filter(|key| key.as_stored().starts_with(prefix)) else { continue };
        let entries = match leases.get(&location.name).map(|main| &main.contents) {
            Some(LeaseContents::Format1 { record, written, .. }) => {
                upgrade::preview(location, record, *written)
            }
            _ => leases.snapshot(location, &Read::ALL).map(|snapshot| snapshot.entries),
        };
        if !entries.as_ref().is_ok_and(Vec::is_empty) {
            keys.push((key.clone(), entries));
        }
    }
    keys
}
