//! What an engine's tasks share, and the calls that go through its lanes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::call::{ClaimOutcome, Follower, KeyCommand, LaneCommand, Op, Reply, WaitingCall};
use super::timeout::with_timeout;
use crate::host::Host;
use crate::lock::{
    ClaimStatus, Error, Grant, HeartbeatRef, Key, Record, Request, Result, Ticket, Token, WallTime,
};
use crate::store::{Capabilities, Change, FollowHandle, Pace, RecordListener, Store, Wait};

/// Heartbeats' last renewals, remembered across the records of one listing.
pub type LastRenewals = HashMap<HeartbeatRef, Option<WallTime>>;

pub struct Core {
    pub store: Arc<dyn Store>,
    pub capabilities: Capabilities,
    pub host: Arc<dyn Host>,
    pub serves_cluster: bool,
    /// The keys of the heartbeats that this process renews, each with its number of heartbeat
    /// tasks.
    pub heartbeats: Mutex<HashMap<Key, usize>>,
    pub lanes: Lanes,
    prepared: AtomicBool,
    next_follower: AtomicU64,
    stopped: CancellationToken,
}

impl Core {
    /// Also returns the inbox of each lane, for the caller to serve.
    pub fn new(
        store: Arc<dyn Store>,
        host: Arc<dyn Host>,
        serves_cluster: bool,
    ) -> (Arc<Self>, Vec<mpsc::UnboundedReceiver<LaneCommand>>) {
        let capabilities = store.capabilities();
        let (senders, inboxes): (Vec<_>, Vec<_>) =
            (0..capabilities.lanes).map(|_| mpsc::unbounded_channel()).unzip();
        let lanes = Lanes(senders.into());
        let sink = lanes.clone();
        store.report_to(Arc::new(move |change| sink.report(change)));
        let core = Arc::new(Self {
            store,
            capabilities,
            host,
            serves_cluster,
            heartbeats: Mutex::default(),
            lanes,
            prepared: AtomicBool::new(false),
            next_follower: AtomicU64::new(0),
            stopped: CancellationToken::new(),
        });
        (core, inboxes)
    }

    /// Runs a task until the engine is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped.clone();
        self.host.spawn(Box::pin(async move {
            stopped.run_until_cancelled(task).await;
        }));
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    pub async fn claim(
        &self,
        key: &Key,
        request: &Arc<Request>,
        wait: Wait,
    ) -> Result<ClaimStatus> {
        let arrived = self.host.now();
        request.check(self.max_lease().await?)?;
        if let Some(why) = self.capabilities.fixed_order.filter(|_| request.priority != 0) {
            return Err(Error::Invalid(why.into()));
        }
        self.check_session(request.heartbeat.as_ref())?;
        let gives_up = matches!(wait, Wait::ThenGiveUp(_));
        let claim_outcome = self.ask(key, |reply| {
            Op::Join(WaitingCall {
                request: request.clone(),
                arrived,
                until: arrived + wait.duration(),
                gives_up,
                renewed: arrived,
                lease: request.lease,
                appended: false,
                was_displaced: false,
                answer_by: None,
                reply,
            })
        });
        let claim_outcome = claim_outcome.await?;
        self.check_session(request.heartbeat.as_ref())?;
        Ok(match claim_outcome {
            ClaimOutcome::Held(grant) => ClaimStatus::Held(grant),
            ClaimOutcome::NotHeld { mut record, lease, paused_for } => {
                // A claim with a heartbeat is not renewed itself, so it would look dead unless the
                // heartbeat's last renewal is filled in.
                let mut heartbeats = record.holders().iter().flat_map(|c| &c.request.heartbeat);
                let has_heartbeat = heartbeats.clone().next().is_some();
                let may_be_dead =
                    request.heartbeat.is_none() && heartbeats.any(|h| !self.is_renewed_here(h));
                if gives_up || may_be_dead {
                    record = self.with_last_renewals(record, &mut Default::default()).await?;
                }
                let mut queue = record.queue(&request.ticket.id, lease, self.host.wall());
                queue.paused_for = paused_for;
                if has_heartbeat && !gives_up && !may_be_dead {
                    queue.worth_watching = None;
                }
                if gives_up { ClaimStatus::Busy(queue) } else { ClaimStatus::Waiting(queue) }
            }
        })
    }

    pub async fn renew(
        &self,
        key: &Key,
        ticket: &Ticket,
        token: Token,
        ready: bool,
    ) -> Result<Grant> {
        self.ask(key, |reply| Op::Renew { ticket: ticket.clone(), token, ready, reply }).await
    }

    pub async fn read(&self, key: &Key) -> Result<Arc<Record>> {
        self.ask(key, Op::Inspect).await
    }

    /// Sets `renewed_at` on each claim with a heartbeat to that heartbeat's last renewal.
    pub async fn with_last_renewals(
        &self,
        mut record: Arc<Record>,
        known: &mut LastRenewals,
    ) -> Result<Arc<Record>> {
        for index in 0..record.claims.len() {
            let Some(heartbeat) = record.claims[index].request.heartbeat.clone() else { continue };
            if !known.contains_key(&heartbeat) {
                let renewal = self.read(&heartbeat.key).await?;
                known.insert(
                    heartbeat.clone(),
                    renewal.find(heartbeat.claim_id()).map(|claim| claim.renewed_at),
                );
            }
            if let Some(renewed_at) = known[&heartbeat] {
                Arc::make_mut(&mut record).claims[index].renewed_at = renewed_at;
            }
        }
        Ok(record)
    }

    /// The id by which claims refer to the heartbeat whose own claim has `claim_id`.
    ///
    /// In a store where those claims end with a session, the id includes the session. A claim from
    /// another session then seems to have another heartbeat, so a replica does not count it as safe
    /// until it has adopted it, which moves the claim to the replica's own session.
    pub fn heartbeat_id(&self, claim_id: &str) -> String {
        match self.store.session() {
            Some(session) => format!("{claim_id}@{session:x}"),
            None => claim_id.to_owned(),
        }
    }

    /// Refuses a heartbeat from another session. An entry that is written now belongs to the
    /// current session, so that heartbeat's renewals would not show that the entry still exists.
    pub fn check_session(&self, heartbeat: Option<&HeartbeatRef>) -> Result<()> {
        match heartbeat {
            Some(heartbeat) if heartbeat.id != self.heartbeat_id(heartbeat.claim_id()) => {
                Err(Error::Unreachable("the heartbeat's session has ended".into()))
            }
            _ => Ok(()),
        }
    }

    /// Whether this process renews the heartbeat.
    pub fn is_renewed_here(&self, heartbeat: &HeartbeatRef) -> bool {
        self.heartbeats.lock().contains_key(&heartbeat.key)
            && self.check_session(Some(heartbeat)).is_ok()
    }

    pub fn follow(&self, key: &Key, pace: Pace, listener: RecordListener) -> FollowHandle {
        let id = self.next_follower.fetch_add(1, Ordering::Relaxed);
        self.lanes
            .send(key, KeyCommand::Follow(Follower { id, pace, listener, last_notified: None }));
        let (lanes, key) = (self.lanes.clone(), key.clone());
        FollowHandle::new(move || lanes.send(&key, KeyCommand::Unfollow(id)))
    }

    async fn max_lease(&self) -> Result<Duration> {
        // After the first time the answer comes from memory, and is not worth a timer.
        if self.prepared.load(Ordering::Relaxed) {
            return self.store.max_lease().await;
        }
        let max_lease = with_timeout(&*self.host, self.store.max_lease()).await?;
        self.prepared.store(true, Ordering::Relaxed);
        Ok(max_lease)
    }

    pub async fn ask<T>(&self, key: &Key, op: impl FnOnce(Reply<T>) -> Op) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.lanes.send(key, KeyCommand::Call(op(reply)));
        answer.await.unwrap_or_else(|_| Err(Error::Unreachable("the backend was closed".into())))
    }
}

/// The sending end of each lane's inbox. Sending to a stopped engine does nothing.
#[derive(Clone)]
pub struct Lanes(Arc<[mpsc::UnboundedSender<LaneCommand>]>);

impl Lanes {
    pub fn send(&self, key: &Key, command: KeyCommand) {
        let _ = self.of(key).send(LaneCommand::Key(key.clone(), command));
    }

    pub fn broadcast(&self, command: impl Fn() -> LaneCommand) {
        for lane in self.0.iter() {
            let _ = lane.send(command());
        }
    }

    fn report(&self, change: Change) {
        match change.key() {
            Some(key) => drop(self.of(key).send(LaneCommand::Change(change))),
            None => self.broadcast(|| LaneCommand::Change(Change::Resync)),
        }
    }

    fn of(&self, key: &Key) -> &mpsc::UnboundedSender<LaneCommand> {
        &self.0[crc32fast::hash(key.as_stored().as_bytes()) as usize % self.0.len()]
    }
}
