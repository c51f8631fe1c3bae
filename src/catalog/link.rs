//! A backend as the operator uses it: its calls are measured, and its connection can be replaced
//! under its users, or taken away from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::measured::{BackendMetrics, Operation};
use crate::lock::{
    ClaimStatus, Error, Grant, HeartbeatRef, Key, Record, Request, Result, Ticket, Token,
};
use crate::store::{
    Backend, Claims, FollowHandle, Health, Heartbeat, HeartbeatRenewal, Move, Pace, RecordListener,
    Wait, heartbeat_with_task,
};

type CurrentBackend = Option<Arc<dyn Backend>>;

/// A backend that leads to the same storage for its whole life, even if the connection is replaced.
/// After `close`, it refuses every call except a release.
pub(super) struct BackendLink {
    connection: watch::Sender<CurrentBackend>,
    /// The latest connection, which is kept after `close`. Releases must still get through, or the
    /// claim of a `holder` lock would stay for its whole `holdFor`.
    for_releases: Mutex<Arc<dyn Backend>>,
    closed: CancellationToken,
    followers: Arc<Mutex<LinkFollowers>>,
    metrics: BackendMetrics,
}

#[derive(Default)]
struct LinkFollowers {
    next_id: u64,
    by_id: HashMap<u64, LinkFollower>,
}

struct LinkFollower {
    key: Key,
    pace: Pace,
    listener: RecordListener,
    following: Option<FollowHandle>,
}

impl LinkFollower {
    fn attach(&mut self, connection: &CurrentBackend) {
        self.following = None;
        match connection {
            Some(backend) => {
                self.following = Some(backend.follow(&self.key, self.pace, self.listener.clone()));
            }
            None => (self.listener)(&self.key, Err(closed())),
        }
    }
}

fn closed() -> Error {
    Error::Unreachable("the LockBackend was deleted, or now names other storage".into())
}

impl BackendLink {
    pub fn new(connection: Arc<dyn Backend>, metrics: BackendMetrics) -> Self {
        Self {
            connection: watch::Sender::new(Some(connection.clone())),
            for_releases: Mutex::new(connection),
            closed: CancellationToken::new(),
            followers: Arc::default(),
            metrics,
        }
    }

    /// Carries on over another connection to the same storage.
    pub fn switch_to(&self, connection: Arc<dyn Backend>) {
        *self.for_releases.lock() = connection.clone();
        self.replace(Some(connection));
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.replace(None);
    }

    fn replace(&self, connection: CurrentBackend) {
        let mut followers = self.followers.lock();
        self.connection.send_replace(connection.clone());
        followers.by_id.values_mut().for_each(|follower| follower.attach(&connection));
    }

    fn connection(&self) -> Result<Arc<dyn Backend>> {
        self.connection.borrow().clone().ok_or_else(closed)
    }

    /// Runs `call`, but fails if the link is closed before it returns. Otherwise a claim that began
    /// to wait before `close` could be granted long after it.
    async fn while_open<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.closed.run_until_cancelled(call).await;
        result.filter(|_| !self.closed.is_cancelled()).ok_or_else(closed)?
    }
}

#[async_trait]
impl Claims for BackendLink {
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus> {
        let connection = self.connection()?;
        let call = connection.claim(key, request, wait);
        if wait.duration().is_zero() {
            self.while_open(self.metrics.timed(Operation::Claim, call)).await
        } else {
            self.while_open(async { self.metrics.counted(call.await) }).await
        }
    }

    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        let connection = self.connection()?;
        let call = connection.renew(key, ticket, token, ready);
        self.while_open(self.metrics.timed(Operation::Renew, call)).await
    }

    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        let connection = self.for_releases.lock().clone();
        self.metrics.timed(Operation::Release, connection.release(key, ticket, keep_for)).await
    }

    async fn flush(&self) {
        if let Ok(connection) = self.connection() {
            connection.flush().await;
        }
    }
}

#[async_trait]
impl Backend for BackendLink {
    async fn inspect(&self, key: &Key) -> Result<Arc<Record>> {
        self.metrics.timed(Operation::Inspect, self.connection()?.inspect(key)).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
        match self.connection() {
            Ok(connection) => connection.list(prefix),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    fn follow(&self, key: &Key, pace: Pace, listener: RecordListener) -> FollowHandle {
        let mut follower = LinkFollower { key: key.clone(), pace, listener, following: None };
        let mut followers = self.followers.lock();
        follower.attach(&self.connection().ok());
        let id = followers.next_id;
        followers.next_id += 1;
        followers.by_id.insert(id, follower);
        let followers = self.followers.clone();
        FollowHandle::new(move || {
            let follower = followers.lock().by_id.remove(&id);
            drop(follower);
        })
    }

    async fn revoke(&self, key: &Key, holder: &str, reason: &str) -> Result<()> {
        self.metrics.timed(Operation::Revoke, self.connection()?.revoke(key, holder, reason)).await
    }

    fn heartbeat(&self, namespace: &str, owner: &str, lease: Duration) -> Heartbeat {
        let (namespace, owner) = (namespace.to_owned(), owner.to_owned());
        let begin = move |backend: Arc<dyn Backend>| backend.heartbeat(&namespace, &owner, lease);
        let connections = self.connection.subscribe();
        let (heartbeat, task) = heartbeat_with_task(async move |renewals| {
            relay(connections, begin, lease, &renewals).await;
            renewals.send_replace(None);
        });
        tokio::spawn(task);
        heartbeat
    }

    async fn adopt(&self, key: &Key, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()> {
        let connection = self.connection()?;
        let call = connection.adopt(key, ticket, heartbeat);
        self.while_open(self.metrics.timed(Operation::Adopt, call)).await
    }

    async fn health(&self) -> Result<Health> {
        self.metrics.timed(Operation::Health, self.connection()?.health()).await
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        self.connection()?.record_move(end).await
    }

    async fn init(&self) -> Result<()> {
        self.connection()?.init().await
    }
}

/// Forwards the heartbeat renewals of whichever connection is current, until the link is closed.
async fn relay(
    mut connections: watch::Receiver<CurrentBackend>,
    begin: impl Fn(Arc<dyn Backend>) -> Heartbeat,
    lease: Duration,
    renewals: &watch::Sender<Option<HeartbeatRenewal>>,
) {
    let mut current = connections.borrow_and_update().clone().map(&begin);
    while let Some(mut heartbeat) = current {
        // Until the new connection's heartbeat has been renewed, the last renewal on the old
        // connection still applies.
        if heartbeat.borrow_and_update().is_some() {
            heartbeat.mark_changed();
        }
        current = loop {
            tokio::select! {
                biased;
                changed = connections.changed() => {
                    break changed.ok().and_then(|()| connections.borrow_and_update().clone()).map(&begin);
                }
                Ok(()) = heartbeat.changed() => {
                    renewals.send_replace(heartbeat.borrow_and_update().clone());
                }
            }
        };
        if current.is_some() {
            // In some backends a heartbeat is a session, and its claims end with it. The old
            // heartbeat is kept for a lease, so that they have time to move to the new one.
            tokio::spawn(async move {
                tokio::time::sleep(lease).await;
                drop(heartbeat);
            });
        }
    }
}
