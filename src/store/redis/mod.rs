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
mod scan;
mod server_info;
mod session;
mod shared;
mod survey;
mod tls;
mod upgrade;
mod url;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use self::batch::MAX_BATCH;
use self::locate::Locator;
use self::marker::LEASE_LIMIT;
use self::pool::Pool;
use self::shared::Shared;
use self::url::RedisUrl;
use super::{
    Capabilities, ChangeFeed, ChangeSink, Config, Entry, ExchangeResult, Health, Interest, Move,
    PauseTimer, Step, Store,
};
use crate::lock::{Error, Key, MIN_LEASE, Result, Token};

/// With two lanes, the server runs one batch while this process prepares the next.
const LANES: usize = 2;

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
