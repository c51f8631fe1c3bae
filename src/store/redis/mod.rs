//! Records in Redis or Valkey: standalone, behind Sentinel, or in a Cluster.

mod batch;
mod connection;
mod feed;
mod foreign;
mod layout;
mod list;
mod locate;
mod marker;
mod safety;
mod seat;
mod session;
mod survey;
mod tls;
mod url;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use self::locate::Locator;
use self::marker::{LEASE_LIMIT, Marker};
use self::seat::Seat;
use self::url::Target;
use super::{
    Change, ChangeSink, Config, Feed, Health, Outcome, PauseTimer, RecordStore, Shape, Step, Stored,
};
use crate::lock::{Error, Instant, Key, MIN_LEASE, Result};

/// The server works on one lane's batch while this process prepares the other's.
const LANES: usize = 2;
/// Lua passes at most 8,000 arguments to a command.
const MAX_BATCH: usize = 256;
const MAX_RECORD_BYTES: usize = 900 * 1024;
/// After this long without an answer, a health check tries a fresh connection.
const IDLE_SESSION_TIMEOUT: Duration = Duration::from_secs(2);

/// The store at a `redis://`, `redis+sentinel://` or `redis+cluster://` URL. It connects when used.
pub fn open(config: &Config) -> Result<Arc<dyn RecordStore>> {
    if config.max_lease.is_some_and(|limit| !(MIN_LEASE..=LEASE_LIMIT).contains(&limit)) {
        return Err(Error::Invalid(format!(
            "on Redis, which can lose the setting itself, maxLeaseDuration must be from \
             {MIN_LEASE:?} to {LEASE_LIMIT:?}"
        )));
    }
    let target = Target::parse(config.url.expose())?;
    let shared = Shared {
        channel_prefix: layout::channel_prefix(target.database),
        locator: Locator::new(target, config.tls.clone()),
        configured_max_lease: config.max_lease,
        configured_epoch: AtomicU64::new(0),
        next_raise: Mutex::default(),
        remembered: Mutex::default(),
        highest_version: AtomicU64::new(0),
        timer: PauseTimer::default(),
        feed: feed::Feed::default(),
    };
    Ok(Arc::new(Redis {
        shared: Arc::new(shared),
        lanes: Default::default(),
        spare: Default::default(),
        listener: Mutex::default(),
    }))
}

/// The locks that other programs take there with `SET NX`.
pub fn foreign(config: &Config) -> Result<Arc<dyn super::ForeignLocks>> {
    Ok(Arc::new(foreign::SetNx::new(config)?))
}

struct Redis {
    shared: Arc<Shared>,
    lanes: [tokio::sync::Mutex<Seat>; LANES],
    /// For all but exchanges.
    spare: tokio::sync::Mutex<Seat>,
    listener: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// What outlives any one connection.
struct Shared {
    locator: Locator,
    channel_prefix: String,
    configured_max_lease: Option<Duration>,
    /// The last epoch in which the configured limit was in force.
    configured_epoch: AtomicU64,
    /// A raise that the replicas did not acknowledge is not tried again before this.
    next_raise: Mutex<Instant>,
    remembered: Mutex<Option<Marker>>,
    /// Keeps tokens rising when a server loses its data and has a slow clock too.
    highest_version: AtomicU64,
    timer: PauseTimer,
    feed: feed::Feed,
}

impl Shared {
    /// The limit is set once in each epoch, so that processes which disagree do not take turns.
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
            tracing::warn!("Redis restarted, was flushed or failed over, and may have lost writes");
            self.feed.report(Change::Resync);
        }
    }

    fn max_lease(&self) -> Option<Duration> {
        self.remembered.lock().as_ref().map(Marker::max_lease)
    }
}

#[async_trait]
impl RecordStore for Redis {
    fn shape(&self) -> Shape {
        Shape {
            lanes: LANES,
            max_batch: MAX_BATCH,
            max_record_bytes: MAX_RECORD_BYTES,
            feed: Feed::Hints,
        }
    }

    fn report_to(&self, sink: ChangeSink) {
        self.shared.feed.sink.get_or_init(|| sink);
    }

    fn set_interest(&self, key: &Key, interested: bool) {
        if self.shared.feed.set_interest(key, interested) {
            let task = tokio::spawn(feed::run(self.shared.clone()));
            *self.listener.lock() = Some(AbortOnDropHandle::new(task));
        }
    }

    async fn max_lease(&self) -> Result<Duration> {
        loop {
            if let Some(limit) = self.shared.max_lease() {
                return Ok(limit);
            }
            let mut spare = self.spare.lock().await;
            if self.shared.max_lease().is_none() {
                spare.idle = Some(spare.take(&self.shared).await?);
            }
        }
    }

    async fn exchange(&self, lane: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        let mut seat = self.lanes[lane].lock().await;
        // So that a program which takes one lock connects once.
        if seat.first_use() {
            seat.idle = self.spare.try_lock().ok().and_then(|mut spare| spare.idle.take());
        }
        let mut session = seat.take(&self.shared).await?;
        let outcomes = session.exchange(steps).await?;
        seat.idle = Some(session);
        Ok(outcomes)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>> {
        list::list(self.shared.clone(), prefix)
    }

    async fn health(&self) -> Result<Health> {
        let mut spare = self.spare.lock().await;
        // An idle connection may have died long ago, which says nothing of the server now.
        if let Some(mut session) = spare.idle.take()
            && let Ok(Ok(health)) =
                tokio::time::timeout(IDLE_SESSION_TIMEOUT, session.health()).await
        {
            spare.idle = Some(session);
            return Ok(health);
        }
        let mut session = spare.take(&self.shared).await?;
        let health = session.health().await?;
        spare.idle = Some(session);
        Ok(health)
    }

    async fn init(&self) -> Result<()> {
        session::Session::open(self.shared.clone(), true).await.map(drop)
    }

    async fn flush(&self) {}
}
