//! Watching one key for as long as the engine is interested, through reconnections and sessions.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use zookeeper_client::{self as zk, EventType};

use super::fault::{if_present, no_answer};
use super::format::OLD_FORMAT;
use super::layout::name;
use super::link::SessionLink;
use super::node::{Handle, Node};
use super::queue::{FEW, NodeQueue};
use super::session::Session;
use crate::lock::{Key, Result};
use crate::store::{Change, EntryId, Interest, Read};

const RETRY: Duration = Duration::from_millis(250);

pub async fn run(link: Arc<SessionLink>, key: Key, interest: Interest) {
    let Ok(parent) = link.layout.parent(&key) else { return };
    let (queue, mut failed_before) = (NodeQueue::new(key, parent), false);
    loop {
        let session = link.session().await;
        if let Ok(session) = &session {
            let watcher = Watcher { link: &link, session, queue: &queue };
            if session.during(watcher.until_disconnected(&interest)).await.is_ok() {
                return;
            }
        }
        // When opening a session first fails, report a change, so that the engine reads the key and
        // gets the error itself.
        if !std::mem::replace(&mut failed_before, session.is_err()) && session.is_err() {
            link.report(Change::Touched(queue.key.clone()));
        }
        drop(session);
        link.host.sleep(RETRY).await;
    }
}

/// Counts a path as watched until it is dropped.
struct WatchedPathGuard<'a>(&'a AtomicUsize, usize);

impl<'a> WatchedPathGuard<'a> {
    fn new(session: &'a Session, path: &str) -> Self {
        session.watched_bytes.fetch_add(path.len(), Relaxed);
        Self(&session.watched_bytes, path.len())
    }
}

impl Drop for WatchedPathGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

struct Watcher<'a> {
    link: &'a SessionLink,
    session: &'a Session,
    queue: &'a NodeQueue,
}

impl Watcher<'_> {
    /// Watches until the connection breaks, and then fails so that the caller sets every watch
    /// again. The client library does not restore persistent watches after a reconnection.
    async fn until_disconnected(&self, interest: &Interest) -> Result<()> {
        let mut connected = self.session.connected.subscribe();
        let _ = connected.wait_for(|is_connected| *is_connected).await;
        let watching = async {
            match interest {
                Interest::Entries(ids) => {
                    let watches: Vec<_> = ids.iter().map(|id| self.entry(id.clone())).collect();
                    try_join_all(watches).await.map(drop)
                }
                _ => self.whole_key().await,
            }
        };
        tokio::select! {
            biased;
            _ = connected.changed() => Err(no_answer("the connection broke")),
            result = watching => result,
        }
    }

    async fn whole_key(&self) -> Result<()> {
        let (NodeQueue { key, parent, .. }, client) = (self.queue, &self.session.client);
        let turn = self.session.new_watches.acquire().await;
        let mut events = client.watch(parent, zk::AddWatchMode::PersistentRecursive).await?;
        drop(turn);
        let _counted = WatchedPathGuard::new(self.session, parent);
        self.link.report(Change::Touched(key.clone()));
        let mut last_created = String::new();
        loop {
            let zk::WatchedEvent { event_type, path, .. } = events.changed().await;
            if event_type == EventType::Session {
                // `Session::until_lost` sees the disconnection too, and checks the watched bytes.
                // This path must still be counted then, so wait here to be cancelled.
                return std::future::pending().await;
            }
            let Some((_, name)) = path.rsplit_once('/').filter(|(above, name)| {
                above == parent && (!self.session.layout.curator || name::is_claim(name))
            }) else {
                continue;
            };
            let (position, children) = self.session.recall(key, name);
            let was_renamed = name != last_created && name::stem(name) == name::stem(&last_created);
            if event_type == EventType::NodeCreated {
                name.clone_into(&mut last_created);
            }
            self.link.report(match (event_type, position) {
                (EventType::NodeDeleted, _) if was_renamed => continue,
                (EventType::NodeDeleted, Some(position)) => Change::Removed(key.clone(), position),
                (_, Some(position)) => Change::Written(key.clone(), position, None),
                (EventType::NodeCreated, None) => Change::Appended(key.clone()),
                // Reading this one node to learn its position saves the engine from reading the
                // whole queue.
                (EventType::NodeDataChanged, None) if children > FEW => {
                    Box::pin(self.change_at(&path, name)).await?
                }
                _ => Change::Touched(key.clone()),
            });
        }
    }

    async fn change_at(&self, path: &str, name: &str) -> Result<Change> {
        let (key, session) = (self.queue.key.clone(), self.session);
        let found = if_present(session.client.get_data(path).await)?;
        Ok(match found.and_then(|(data, stat)| Node::decode(name, &data, &stat, session.origin)) {
            Some(Node { entry, is_old: false, .. }) => {
                Change::Written(key, entry.id.position, Some(entry.id.version))
            }
            _ => Change::Touched(key),
        })
    }

    /// Watches one entry, across renamings of its node, until the entry is gone.
    async fn entry(&self, mut id: EntryId) -> Result<()> {
        let (key, position, mut reported) = (&self.queue.key, id.position, id.version);
        while let Some(handle) = Handle::of(&id) {
            let (path, is_old) = (self.queue.path(handle.name), handle.format == OLD_FORMAT);
            let mut states = self.session.client.state_watcher();
            let Some((_, stat, watch)) =
                if_present(self.session.client.get_and_watch_data(&path).await)?
            else {
                // The node is missing, and only a read can tell whether it was renamed or removed.
                let read = Read { known: Some(vec![id.clone()]), ..Read::ALL };
                match Box::pin(self.session.read(self.queue, read)).await?.pop() {
                    Some(node) => id = node.entry.id,
                    None => break,
                }
                continue;
            };
            let version = self.session.origin.token(stat.mzxid)?;
            if std::mem::replace(&mut reported, version) != version {
                self.link.report(Change::Written(key.clone(), position, Some(version)));
            }
            let _counted = WatchedPathGuard::new(self.session, &path);
            // A renaming begins with a write to the old node, which this watch would have reported
            // instead. So a deletion means that the entry is gone, except in format 1 or after a
            // reconnection.
            let was_deleted = watch.changed().await.event_type == EventType::NodeDeleted;
            if was_deleted && !is_old && states.changed().now_or_never().is_none() {
                break;
            }
        }
        self.link.report(Change::Removed(key.clone(), position));
        Ok(())
    }
}
