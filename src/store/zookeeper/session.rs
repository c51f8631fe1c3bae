//! One session, and what this process has learnt through it.
//!
//! A session is never closed, only left to time out, so that its nodes stay for other processes to
//! adopt.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use zookeeper_client as zk;

use super::fault::no_answer;
use super::layout::Layout;
use super::load::{Load, MAX_BYTES, RECOUNT_INTERVAL, weight};
use super::queue::NodeQueue;
use super::settings::{Origin, RootHistory, RootSettings, WatchedSettings};
use crate::host::Host;
use crate::lock::{Error, Key, Result, Token};
use crate::store::{Epoch, PauseTimer, TokenOffsets};

/// How long the client library may try to reconnect before a new session is opened. Its own delays
/// between attempts keep growing.
const RECONNECTION_TIME: Duration = Duration::from_secs(4);
/// The client library cannot reconnect with more than 128 KiB of watched paths, because it mixes up
/// the requests that restore them. A new session is then the only way back.
const MAX_RESTORED_BYTES: usize = 100 * 1024;
const RETRY: Duration = Duration::from_millis(150);

pub struct Session {
    pub client: zk::Client,
    pub host: Arc<dyn Host>,
    pub layout: Layout,
    pub acls: zk::Acls<'static>,
    pub origin: Origin,
    pub storage_id: u64,
    pub history: Arc<Mutex<RootHistory>>,
    pub settings: tokio::sync::Mutex<WatchedSettings>,
    pub timer: Arc<PauseTimer>,
    /// Cancelled when the session has ended, or was given up.
    pub over: CancellationToken,
    /// Whether the session is connected. The value is sent again whenever the connection breaks or
    /// is replaced.
    pub connected: watch::Sender<bool>,
    /// The length of all the paths that are watched.
    pub watched_bytes: AtomicUsize,
    /// Limits how many watches are being set up at once, so that thousands of them do not delay
    /// renewals.
    pub new_watches: Semaphore,
    /// Whether the last key that was new to this process already had a parent node. It is the guess
    /// for the next new key.
    pub new_keys_have_parents: Mutex<Option<bool>>,
    pub load: Mutex<Load>,
    pub queues: Mutex<HashMap<Key, Arc<NodeQueue>>>,
}

impl Session {
    pub fn id(&self) -> i64 {
        self.client.session_id().0
    }

    /// The epoch and the token offsets that apply to every answer so far. If a pause has run out,
    /// this also removes it from the settings.
    pub async fn epoch(&self) -> Result<(Epoch, TokenOffsets)> {
        let mut paused_for = None;
        let settings = self.amend_settings(|settings| {
            let left = settings.pause.map(|pause| {
                self.timer.remaining(&pause.id.to_string(), pause.length, self.host.now())
            });
            paused_for = left.filter(|left| !left.is_zero());
            settings.pause = settings.pause.filter(|_| paused_for.is_some());
        });
        let RootSettings { max_lease, has_moved, offsets, .. } = settings.await?;
        // A follower forwards a write at once, but tells the leader only later that the session is
        // alive. The leader may thus count the time-out from well before a renewal, so a renewal is
        // good for only half of it.
        let max_lease = max_lease.min(self.client.session_timeout() / 2);
        let paused_for = paused_for.max(self.history.lock().paused_for(self.host.now()));
        Ok((Epoch { start: self.origin.first_token(), paused_for, max_lease, has_moved }, offsets))
    }

    /// Applies `amend` to the settings and stores the result, repeating until nothing changes.
    /// Returns the final settings.
    ///
    /// With no change, this usually sends no request. The cached settings are as recent as any
    /// answer so far, because the server fires the watch on them before it gives any answer from
    /// after their change.
    pub async fn amend_settings(
        &self,
        mut amend: impl FnMut(&mut RootSettings),
    ) -> Result<RootSettings> {
        let mut watched = self.settings.lock().await;
        loop {
            if (&mut watched.changed).now_or_never().is_some() {
                // Keep the settings flagged as changed, so that the next caller reads them if this
                // read fails or is cancelled.
                watched.changed = std::future::ready(()).boxed();
                *watched = self.read_settings().await?;
            }
            let mut due = watched.settings.clone();
            amend(&mut due);
            if due == watched.settings {
                return Ok(due);
            }
            watched.replace(&self.client, &self.layout, &due).await?;
            watched.changed = std::future::ready(()).boxed();
        }
    }

    /// Reads and watches the settings. If the root was lost or recreated, this ends the session.
    async fn read_settings(&self) -> Result<WatchedSettings> {
        let found = WatchedSettings::read(&self.client, &self.layout).await?;
        let Some(found) = found.filter(|found| Origin::from(&found.stat) == self.origin) else {
            self.over.cancel();
            return Err(no_answer("dlock's nodes were lost"));
        };
        self.history.lock().note(self.origin, found.settings.max_lease, self.host.now());
        Ok(found)
    }

    pub fn queue(&self, key: &Key) -> Result<Arc<NodeQueue>> {
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get(key) {
            return Ok(queue.clone());
        }
        let queue = Arc::new(NodeQueue::new(key.clone(), self.layout.parent(key)?));
        queues.insert(key.clone(), queue.clone());
        Ok(queue)
    }

    /// The position of a node of `key`, if it is known, and about how many nodes the key has.
    pub fn recall(&self, key: &Key, name: &str) -> (Option<Token>, usize) {
        let queues = self.queues.lock();
        let index = queues.get(key).map(|queue| queue.index.lock());
        index.map_or((None, 0), |index| (index.position(name), index.children))
    }

    /// Drops what is known of a key, and deletes its parent if that seems empty. By default the
    /// server deletes only 10,000 empty containers a minute, and the rest would pile up. With
    /// Curator compatibility the parent is left alone, since it may be another program's.
    pub fn forget(&self, key: &Key) {
        let Some(queue) = self.queues.lock().remove(key) else { return };
        let index = queue.index.lock();
        if index.names.is_empty() && index.has_parent == Some(true) && !self.layout.curator {
            // The request is sent without being awaited. It fails harmlessly if the key is in use
            // again.
            drop(self.client.delete(&queue.parent, None));
        }
    }

    /// The result of `work`, unless the session is over first.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.over.cancelled() => Err(no_answer("the session ended")),
            result = work => result,
        }
    }

    /// Follows the settings, and ends the session when it is of no more use.
    pub async fn supervise(self: Arc<Self>) {
        tokio::select! {
            () = self.over.cancelled() => {}
            () = self.until_lost() => tracing::warn!("the ZooKeeper session was lost"),
            () = self.follow_settings() => {}
        }
        self.over.cancel();
    }

    async fn follow_settings(&self) {
        loop {
            match self.read_settings().await {
                Ok(found) => found.changed.await,
                Err(Error::Unreachable(_)) => self.host.sleep(RETRY).await,
                Err(_) => return,
            }
        }
    }

    async fn until_lost(&self) {
        let mut states = self.client.state_watcher();
        loop {
            let state = states.state();
            if state.is_terminated() {
                return;
            }
            let is_connected = state == zk::SessionState::SyncConnected;
            let limit = if is_connected { Duration::MAX } else { RECONNECTION_TIME };
            self.connected.send_replace(is_connected);
            if tokio::time::timeout(limit, states.changed()).await.is_err()
                || self.watched_bytes.load(Relaxed) > MAX_RESTORED_BYTES
            {
                return;
            }
        }
    }
}

impl Session {
    /// Asks the server for the true load, if `needed` more bytes seem not to fit.
    pub async fn recount_if_full(&self, needed: usize) -> Result<()> {
        let is_due = |load: &Load| {
            needed > 0 && load.bytes + needed > MAX_BYTES && load.next_recount <= self.host.now()
        };
        if is_due(&self.load.lock()) {
            let paths = self.client.list_ephemerals("/").await?;
            let parents = paths.iter().filter_map(|path| path.rsplit_once('/'));
            let bytes = parents.map(|(parent, _)| weight(parent)).sum();
            *self.load.lock() = Load { bytes, next_recount: self.host.now() + RECOUNT_INTERVAL };
        }
        Ok(())
    }
}
