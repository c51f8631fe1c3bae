//! The ZooKeeper [`Store`]. Dropping it stops its tasks, but does not delete its nodes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::edits::FIXED_ORDER;
use super::link::SessionLink;
use super::queue::NodeQueue;
use super::session::Session;
use super::settings::Pause;
use super::watcher;
use crate::lock::{Error, Key, Result, Token};
use crate::store::{
    Capabilities, ChangeFeed, ChangeSink, Config, Entry, ExchangeResult, Health, Interest, Move,
    Outcome, Read, Step, Store,
};

const MAX_BATCH: usize = 512;
const KEYS_LISTED_AT_ONCE: usize = 64;

/// The store for a `zk://` URL. It connects when it is first used.
///
/// # Panics
/// Outside a Tokio runtime.
pub fn open(config: &Config) -> Result<Arc<dyn Store>> {
    config.check_compatibility()?;
    let link = SessionLink::new(config)?;
    let (_stop, (watched, was_dropped)) = (link.stop.clone().drop_guard(), Default::default());
    Ok(Arc::new(ZooKeeper { link, watched, was_dropped, _stop }))
}

struct ZooKeeper {
    link: Arc<SessionLink>,
    /// Dropping a guard stops that key's watcher.
    watched: Mutex<HashMap<Key, (Interest, DropGuard)>>,
    /// Whether the last exchange was dropped before its end.
    was_dropped: AtomicBool,
    _stop: DropGuard,
}

#[async_trait]
impl Store for ZooKeeper {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lanes: 1,
            max_batch: MAX_BATCH,
            max_positions: MAX_BATCH,
            reads_head: false,
            fixed_order: self.link.layout.curator.then_some(FIXED_ORDER),
            feed: ChangeFeed::Complete,
        }
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.link.sink.set(sink);
    }

    fn set_interest(&self, key: &Key, interest: Interest) {
        let mut watched = self.watched.lock();
        if watched.get(key).is_some_and(|(running, _)| covers(running, &interest)) {
            return;
        }
        watched.remove(key);
        if interest != Interest::None {
            let stop = self.link.stop.child_token();
            watched.insert(key.clone(), (interest.clone(), stop.clone().drop_guard()));
            let watching = watcher::run(self.link.clone(), key.clone(), interest);
            self.link.host.spawn(Box::pin(async move {
                stop.run_until_cancelled(watching).await;
            }));
        }
    }

    fn forget(&self, key: &Key) {
        if let Some(session) = self.link.open_session() {
            session.forget(key);
        }
    }

    async fn max_lease(&self) -> Result<Duration> {
        if self.link.history.lock().max_lease.is_none() {
            self.link.session().await?;
        }
        Ok(self.link.history.lock().max_lease.unwrap_or_default())
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        let was_dropped = self.was_dropped.swap(true, SeqCst);
        let exchange = async {
            // The last exchange timed out, so the connection may be dead. If it is, this request
            // fails once the client library has replaced it. A new session would work too, but with
            // Curator compatibility every claim would then have to move to it.
            if let Some(session) = self.link.open_session().filter(|_| was_dropped) {
                let _ = session.during(async { Ok(session.client.sync("/").await?) }).await;
            }
            let session = self.link.session().await?;
            let mut outcomes = session.during(session.exchange(steps)).await?;
            let (epoch, offsets) = session.during(session.epoch()).await?;
            outcomes
                .iter_mut()
                .flatten()
                .flat_map(Outcome::ids_mut)
                .for_each(|id| offsets.apply(id));
            Ok(ExchangeResult { epoch, outcomes })
        };
        let answer = exchange.await;
        self.was_dropped.store(false, SeqCst);
        answer
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        let (link, prefix) = (self.link.clone(), Arc::<str>::from(prefix));
        let listing = async move {
            let session = link.session().await?;
            let parents = session.during(session.parents(&prefix)).await?;
            let read = move |queue| listed(session.clone(), queue, prefix.clone());
            let keys = stream::iter(parents).map(read).buffered(KEYS_LISTED_AT_ONCE);
            Ok::<_, Error>(keys.try_filter_map(|key| async { Ok(key) }))
        };
        stream::once(listing).try_flatten().boxed()
    }

    fn session(&self) -> Option<u64> {
        // 0 stands for no session, since no real session has that id.
        let id = || self.link.open_session().map_or(0, |session| session.id().cast_unsigned());
        self.link.layout.curator.then(id)
    }

    async fn health(&self) -> Result<Health> {
        let session = self.link.session().await?;
        // Only a write shows that there is a quorum, and that this user may lock.
        let write = session.client.set_data(&session.layout.zxid(), &[], None);
        session.during(async { Ok(write.await?) }).await?;
        let (max_lease, epoch) =
            (self.max_lease().await?, session.during(session.epoch()).await?.0);
        let warning = (epoch.max_lease < max_lease / 2).then(|| {
            let (timeout, validity) = (session.client.session_timeout(), epoch.max_lease);
            format!(
                "the server's maxSessionTimeout of {timeout:?} makes a renewal good for \
                 {validity:?} at most, whatever the lease"
            )
        });
        let version = self.link.address.server_version().await;
        Ok(Health {
            server_version: version.map_or("ZooKeeper".into(), |v| format!("ZooKeeper {v}")),
            storage_id: format!("zookeeper-{:016x}", session.storage_id),
            max_lease,
            paused_for: epoch.paused_for,
            has_moved: epoch.has_moved,
            warnings: warning.into_iter().collect(),
        })
    }

    async fn init(&self) -> Result<()> {
        let session = self.link.session().await?;
        let ending_pause = session.amend_settings(|settings| {
            settings.pause.take_if(|pause| pause.is_first_use);
        });
        session.during(ending_pause).await.map(drop)
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        let session = self.link.session().await?;
        let id = self.link.host.random();
        let next_position = async || {
            let written = session.client.set_data(&session.layout.zxid(), &[], None).await?;
            session.origin.token(written.mzxid)
        };
        let recording = async {
            let settings = session.amend_settings(|settings| {
                settings.has_moved = *end == Move::Away;
                if let Move::Here { floor, pause, .. } = *end {
                    if let Some(length) = pause {
                        let length =
                            settings.pause.map_or(length, |earlier| length.max(earlier.length));
                        settings.pause = Some(Pause { id, length, is_first_use: false });
                    }
                    settings.floor = (!settings.offsets.reaches(floor)).then_some(floor);
                }
            });
            Ok(settings.await?.offsets.token(next_position().await?))
        };
        session.during(recording).await
    }

    /// The server's watches notify waiters, so there is nothing to flush.
    async fn flush(&self) {}
}

/// Whether the watcher for `running` reports everything that `wanted` asks for.
fn covers(running: &Interest, wanted: &Interest) -> bool {
    let (Interest::Entries(running), Interest::Entries(wanted)) = (running, wanted) else {
        return running == wanted;
    };
    let mut pairs = running.iter().zip(wanted);
    running.len() == wanted.len()
        && pairs.all(|(old, new)| old.position == new.position && old.version <= new.version)
}

/// Reads one key for a listing. Returns `None` if the key has no entries, or turns out not to start
/// with `prefix`.
async fn listed(
    session: Arc<Session>,
    queue: NodeQueue,
    prefix: Arc<str>,
) -> Result<Option<(Key, Result<Vec<Entry>>)>> {
    let nodes = match session.during(session.read(&queue, Read::ALL)).await {
        Ok(nodes) if nodes.is_empty() => return Ok(None),
        Err(error @ Error::Unreachable(_)) => return Err(error),
        nodes => nodes,
    };
    let key = nodes.iter().flatten().find_map(|node| node.key.clone()).unwrap_or(queue.key);
    let mut entries: Result<Vec<_>> =
        nodes.map(|nodes| nodes.into_iter().map(|node| node.entry).collect());
    let (_, offsets) = session.during(session.epoch()).await?;
    entries.iter_mut().flatten().for_each(|entry| offsets.apply(&mut entry.id));
    Ok(key.as_stored().starts_with(&*prefix).then_some((key, entries)))
}
