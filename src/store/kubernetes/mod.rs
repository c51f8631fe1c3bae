//! Entries in Kubernetes Leases. An entry's version is its Lease's `resourceVersion`, and its
//! position is the version of the write that appended it or sent it to the back.
//!
//! dlock empties a Lease before it deletes it. So if a Lease disappears with a claim in it,
//! somebody else deleted it, and any process that watches it puts it back.

mod cleanup;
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
mod shared;
mod steps;
mod upgrade;
mod watch;
mod watch_task;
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
use self::format::{FORMAT_LABEL, LeaseContents};
use self::index::LeaseIndex;
use self::janitor::Janitor;
pub use self::kubeconfig::{infer_cluster, load_cluster};
use self::offsets::Offsets;
use self::requests::{ListFreshness, Requests};
use self::shared::{Listed, Shared, Watchers};
pub use self::shared::{Scope, Watch};
use super::{
    Capabilities, ChangeFeed, ChangeSink, Config, Entry, Epoch, ExchangeResult, Health, Interest,
    Move, Read, Step, Store,
};
use crate::lock::{Error, Key, Result, Token};

/// The longest lease allowed. It can be long because the API server never loses a write, so grants
/// never pause for the length of a lease.
pub const MAX_LEASE: Duration = Duration::from_secs(60 * 60);

/// The store for this cluster.
pub fn open(config: &Config, cluster: kube::Config) -> Result<Arc<dyn Store>> {
    let scope = Scope {
        default_namespace: cluster.default_namespace.clone(),
        watch: if config.serves_cluster { Watch::Cluster } else { Watch::AsUsed },
        upgrades: config.upgrades,
    };
    Ok(Arc::new(Leases::new(cluster, scope)?))
}

/// The Lease store.
pub struct Leases {
    shared: Arc<Shared>,
    _stop: DropGuard,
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
        let chores = join(cleanup::run(shared.clone()), Watchers::narrow_when_idle(shared.clone()));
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
        cleanup::delete_due(&self.shared, janitor::OWN_DELAY).await;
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
