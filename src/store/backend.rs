//! Locks at the level of claims: what the client, the operator and the commands call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio::sync::watch;

use super::Move;
use crate::lock::{
    ClaimStatus, Deadline, Error, Grant, HeartbeatRef, Key, Record, Request, Result, Ticket, Token,
};

/// How long a claim waits for its grant, and what it does then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Stay in the queue afterwards.
    ThenStay(Duration),
    /// Give up afterwards, and leave nothing behind.
    ThenGiveUp(Duration),
}

impl Wait {
    /// How long to wait.
    pub fn duration(self) -> Duration {
        let (Self::ThenStay(duration) | Self::ThenGiveUp(duration)) = self;
        duration
    }
}

/// Where a lock is kept, whatever name a caller knows it by. Locks that are taken together are
/// taken in this order, so the order of the fields must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// The key without its tag, as the backend has it.
    pub key: String,
    /// The LockBackend's name, if the lock is reached through the operator.
    pub backend: String,
}

/// The calls that a holder needs. A backend and the operator's claim API both provide them.
///
/// Each call is one try, and is safe to repeat or to drop half-way.
#[async_trait]
pub trait Claims: Send + Sync + 'static {
    /// Joins the queue, or renews the claim if it is there, and answers at the grant or when the
    /// wait ends. The claim is kept alive meanwhile; dropping the call leaves it to expire.
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus>;

    /// Renews the grant with this token. It never creates a claim.
    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant>;

    /// Releases, or leaves the queue. With `keep_for`, a held lock stays taken until that long
    /// after its grant.
    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()>;

    /// Sends anything that is still pending, such as a notification, before the process ends. It
    /// returns quickly, and leaves claims as they are, so that other processes can renew them.
    async fn flush(&self);

    /// Where the lock is kept.
    async fn locate(&self, key: &Key) -> Result<Location> {
        Ok(Location { key: key.name().to_owned(), backend: String::new() })
    }

    /// The names of the key's holders, in the order of the queue. Only shards need it.
    async fn holders(&self, _key: &Key) -> Result<Vec<String>> {
        Err(no_shards())
    }

    /// Each tag of the key that is in use, with the names of its holders and then of its waiters.
    /// Only shards need it.
    async fn tags(&self, _key: &Key) -> Result<BTreeMap<String, Vec<String>>> {
        Err(no_shards())
    }
}

fn no_shards() -> Error {
    Error::Invalid("this backend cannot be used for shards".into())
}

/// A place that keeps locks. Making one does no I/O: it connects, and reconnects, when needed.
#[async_trait]
pub trait Backend: Claims {
    /// Reads a key's claims afresh, and writes nothing.
    async fn inspect(&self, key: &Key) -> Result<Arc<Record>>;

    /// Every key with claims whose stored form starts with `prefix`, heartbeats included.
    /// A key that cannot be read comes with its error. It writes nothing.
    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>>;

    /// Follows a key: calls `listener` with the key's record at once and whenever it changes, until
    /// the handle is dropped. Meanwhile this process removes the key's dead claims, and grants its
    /// waiters.
    fn follow(&self, key: &Key, pace: Pace, listener: RecordListener) -> FollowHandle;

    /// Refuses further renewals to the holders with this name. A claim with a heartbeat stays until
    /// its owner has seen the revocation and released it, or until the heartbeat ends.
    async fn revoke(&self, key: &Key, holder: &str, reason: &str) -> Result<()>;

    /// Renews a heartbeat until the handle is dropped. Every replica of an operator renews the same
    /// heartbeat, so the claims that use it do not depend on any one replica.
    fn heartbeat(&self, namespace: &str, owner: &str, lease: Duration) -> Heartbeat;

    /// Moves a claim to another heartbeat, keeping its position and token. It never creates a
    /// claim.
    async fn adopt(&self, key: &Key, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()>;

    /// Asks the server for its version and state.
    async fn health(&self) -> Result<Health>;

    /// Prepares empty storage, declaring that nobody holds a lock in it. It does nothing to storage
    /// that is prepared already, unless [`super::Config::promoted`] is set.
    async fn init(&self) -> Result<()>;

    /// Records that the locks move from or to this storage, and returns a token that no earlier
    /// grant here exceeds. On Kubernetes it can take over half a minute.
    async fn record_move(&self, end: &Move) -> Result<Token>;
}

/// Receives a followed key's record, or the reason why it cannot be read. It must not block.
pub type RecordListener = Arc<dyn Fn(&Key, Result<Arc<Record>>) + Send + Sync>;

/// How soon a follower needs to learn of a change that the store does not report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Within a fraction of a second, for a few keys.
    Prompt,
    /// Within a third of a lease, for thousands of keys.
    Relaxed,
}

/// Keeps a key followed until it is dropped.
#[must_use = "dropping it stops following"]
pub struct FollowHandle(Option<Box<dyn FnOnce() + Send + Sync>>);

impl FollowHandle {
    /// A handle that calls `stop` when it is dropped.
    pub fn new(stop: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(stop)))
    }
}

impl Drop for FollowHandle {
    fn drop(&mut self) {
        if let Some(stop) = self.0.take() {
            stop();
        }
    }
}

/// A handle to a heartbeat, which gives its latest renewal. That is `None` before the first
/// renewal, and when the heartbeat is known to have ended. While any clone of the handle exists,
/// the heartbeat is renewed, or begun again under a new id.
pub type Heartbeat = watch::Receiver<Option<HeartbeatRenewal>>;

/// Returns a heartbeat handle, and a future that runs the heartbeat task until every clone of the
/// handle is dropped.
pub(crate) fn heartbeat_with_task<Task: Future<Output = ()>>(
    make_task: impl FnOnce(watch::Sender<Option<HeartbeatRenewal>>) -> Task,
) -> (Heartbeat, impl Future<Output = ()>) {
    let (renewals, heartbeat) = watch::channel(None);
    let task = async move {
        tokio::select! {
            biased;
            () = renewals.closed() => {}
            () = make_task(renewals.clone()) => {}
        }
    };
    (heartbeat, task)
}

/// One renewal of a heartbeat.
///
/// A held claim that refers to `reference` and is not revoked is safe until `deadline`. A claim
/// that refers to another heartbeat must be adopted first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeartbeatRenewal {
    /// The heartbeat, as claims refer to it.
    pub reference: HeartbeatRef,
    /// How long those claims are safe.
    pub deadline: Deadline,
}

/// What a reachable server says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Such as `PostgreSQL 18.1`.
    pub server_version: String,
    /// The same for every URL that reaches this storage, and through a failover.
    pub storage_id: String,
    /// The longest lease allowed.
    pub max_lease: Duration,
    /// How much longer new grants are paused.
    pub paused_for: Option<Duration>,
    /// The locks have [moved away](Move::Away).
    pub has_moved: bool,
    /// What an administrator should know, such as a set-up that hides a deposed primary.
    pub warnings: Vec<String>,
}
