//! Entries in Redis or Valkey: standalone, behind Sentinel, or in a Cluster.

mod batch;
mod connection;
mod feed;
mod foreign;
mod layout;
mod list;
mod locate;
mod marker;
mod pool;
mod safety;
mod session;
mod survey;
mod tls;
mod upgrade;
mod url;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use self::locate::Locator;
use self::marker::{LEASE_LIMIT, Marker};
use self::pool::Pool;
use self::url::RedisUrl;
use super::{
    Capabilities, Change, ChangeFeed, ChangeSink, Config, Entry, ExchangeResult, Health, Interest,
    Move, PauseTimer, Step, Store,
};
use crate::lock::{Error, Instant, Key, MIN_LEASE, Result, Token};

/// With two lanes, the server runs one batch while this process prepares the next.
const LANES: usize = 2;
/// A batch's fields go into one Redis command, to which Lua can pass at most 8,000 arguments.
const MAX_BATCH: usize = 256;

/// Opens the store at a `redis://`, `redis+sentinel://` or `redis+cluster://` URL. The store
/// connects when it is first used.
pub fn open(config: &Config) -> Result<Arc<dyn Store>> {
    if config.max_lease.is_some_and(|limit| !(MIN_LEASE..=LEASE_LIMIT).contains(&limit)) {
        return Err(Error::Invalid(format!(
            "on Redis, which can lose the setting itself, maxLeaseDuration must be from \
             {MIN_LEASE:?} to {LEASE_LIMIT:?}"
        )));
    }
    let target = RedisUrl::from_config(config)?;
    let shared = Arc::new(Shared {
        feed: feed::SubscriptionFeed::new(target.database),
        upgrades: config.upgrades,
        promoted: config.promoted,
        locator: Locator::new(target, config.tls.clone()),
        configured_max_lease: config.max_lease,
        configured_epoch: AtomicU64::new(0),
        next_raise: Mutex::default(),
        remembered: Mutex::default(),
        highest_version: AtomicU64::new(0),
        timer: PauseTimer::default(),
    });
    Ok(Arc::new(Redis { pool: Pool::new(shared.clone()), shared }))
}

/// Gives access to the foreign locks that other programs take in Redis with `SET NX`.
pub fn foreign(config: &Config) -> Result<Arc<dyn super::ForeignLocks>> {
    Ok(Arc::new(foreign::SetNx::new(config)?))
}

struct Redis {
    shared: Arc<Shared>,
    pool: Pool,
}

/// The state that all of a store's connections share, and that survives a reconnection.
struct Shared {
    locator: Locator,
    upgrades: bool,
    promoted: bool,
    configured_max_lease: Option<Duration>,
    /// The start of the last epoch in which the marker was seen to have `configured_max_lease`.
    configured_epoch: AtomicU64,
    /// When this process may next try to raise the lease limit, after a raise that too few replicas
    /// acknowledged.
    next_raise: Mutex<Instant>,
    remembered: Mutex<Option<Marker>>,
    /// The highest version that this process has seen. It keeps tokens rising if a server loses its
    /// data and its clock is also behind.
    highest_version: AtomicU64,
    timer: PauseTimer,
    feed: feed::SubscriptionFeed,
}

impl Shared {
    /// The lease limit that this process still has to write to the marker, if any. It does so only
    /// once in each epoch, or processes with different limits would keep overwriting each other.
    fn wanted_max_lease(&self, marker: &Marker) -> Option<Duration> {
        let is_set = self.configured_epoch.load(Ordering::Relaxed) == marker.epoch_start;
        self.configured_max_lease.filter(|_| !is_set)
    }

    fn remember(&self, marker: &Marker) {
        if self.configured_max_lease.map(|limit| limit.as_millis() as u64)
            == Some(marker.max_lease_ms)
        {
            self.configured_epoch.store(marker.epoch_start, Ordering::Relaxed);
        }
        self.highest_version.fetch_max(marker.epoch_start, Ordering::Relaxed);
        let earlier = self.remembered.lock().replace(marker.clone());
        if earlier.is_some_and(|earlier| earlier.epoch_start != marker.epoch_start) {
            if marker.pause_ends(&self.timer, crate::host::now()).is_some() {
                tracing::warn!(
                    "grants are paused: locks are moving to this Redis, or it restarted, was \
                     flushed or failed over and may have lost writes"
                );
            }
            self.feed.report(Change::Resync);
        }
    }

    fn max_lease(&self) -> Option<Duration> {
        self.remembered.lock().as_ref().map(Marker::max_lease)
    }
}

#[async_trait]
impl Store for Redis {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lanes: LANES,
            max_batch: MAX_BATCH,
            max_positions: MAX_BATCH,
            reads_head: true,
            fixed_order: None,
            feed: ChangeFeed::Hints,
        }
    }

    fn report_to(&self, sink: ChangeSink) {
        self.shared.feed.sink.get_or_init(|| sink);
    }

    fn set_interest(&self, key: &Key, interest: Interest) {
        if self.shared.feed.set_interest(key, interest) {
            self.pool.listen();
        }
    }

    async fn max_lease(&self) -> Result<Duration> {
        loop {
            if let Some(limit) = self.shared.max_lease() {
                return Ok(limit);
            }
            self.pool.connect().await?;
        }
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        self.pool.exchange(steps).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        list::list(self.shared.clone(), prefix)
    }

    async fn health(&self) -> Result<Health> {
        self.pool.health().await
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        session::Session::record_move(self.shared.clone(), end).await
    }

    async fn init(&self) -> Result<()> {
        session::Session::open(self.shared.clone(), true).await.map(drop)
    }

    async fn flush(&self) {}
}
