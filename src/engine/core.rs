//! What an engine's tasks share, and the calls that go through its lanes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::call::{Asker, Call, Command, Follower, KeyCommand, Reply, Verdict, Waiter};
use super::lane::Lane;
use super::monitor::{self, Monitors};
use crate::host::Host;
use crate::lock::{Error, Grant, Key, Op, Record, Request, Result, Standing, Ticket, Token};
use crate::store::{Change, Following, Listener, Pace, RecordStore, Shape, Wait};

/// The longest that anything waits for a store.
pub const LONGEST_TRY: Duration = Duration::from_secs(10);

pub struct Core {
    pub store: Arc<dyn RecordStore>,
    pub shape: Shape,
    pub host: Arc<dyn Host>,
    pub serves_cluster: bool,
    pub monitors: Monitors,
    pub lanes: Lanes,
    prepared: AtomicBool,
    next_follower: AtomicU64,
    stopped: CancellationToken,
}

impl Core {
    pub fn start(
        store: Arc<dyn RecordStore>,
        host: Arc<dyn Host>,
        serves_cluster: bool,
    ) -> Arc<Self> {
        let shape = store.shape();
        let (senders, inboxes): (Vec<_>, Vec<_>) =
            (0..shape.lanes).map(|_| mpsc::unbounded_channel()).unzip();
        let lanes = Lanes(senders.into());
        let sink = lanes.clone();
        store.report_to(Arc::new(move |change| sink.report(change)));
        let core = Arc::new(Self {
            store,
            shape,
            host,
            serves_cluster,
            monitors: Monitors::default(),
            lanes,
            prepared: AtomicBool::new(false),
            next_follower: AtomicU64::new(0),
            stopped: CancellationToken::new(),
        });
        for (index, inbox) in inboxes.into_iter().enumerate() {
            core.spawn(Lane::new(core.clone(), index, inbox).run());
        }
        core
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

    pub async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<Standing> {
        let arrived = self.host.now();
        request.check(self.max_lease().await?)?;
        let gives_up = matches!(wait, Wait::ThenGiveUp(_));
        let op =
            Op::Join { request: request.clone(), give_up: gives_up && wait.duration().is_zero() };
        let verdict = self.ask(key, |reply| {
            let waiter = Waiter {
                request: request.clone(),
                arrived,
                until: arrived + wait.duration(),
                gives_up,
                renewed: arrived,
                lease: request.lease,
                least_token: 0,
                reply,
            };
            KeyCommand::Call(Call::new(op, Asker::Waiter(waiter)))
        });
        Ok(match verdict.await? {
            Verdict::Held(grant) => Standing::Held(grant),
            Verdict::NotHeld { mut record, lease, paused_for } => {
                if gives_up {
                    record =
                        monitor::with_last_renewals(self, record, &mut Default::default()).await?;
                }
                let mut queue = record.queue(&request.ticket.id, lease, self.host.wall());
                queue.paused_for = paused_for;
                if gives_up { Standing::Busy(queue) } else { Standing::Waiting(queue) }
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
        let op = Op::Renew { ticket: ticket.clone(), token, ready };
        self.ask(key, |reply| KeyCommand::Call(Call::new(op, Asker::Holder(reply)))).await
    }

    /// Does an operation whose only answer is whether it took effect.
    pub async fn apply(&self, key: &Key, op: Op) -> Result<()> {
        self.ask(key, |reply| KeyCommand::Call(Call::new(op, Asker::Other(reply)))).await
    }

    pub async fn read(&self, key: &Key) -> Result<Arc<Record>> {
        self.ask(key, KeyCommand::Read).await
    }

    pub fn follow(&self, key: &Key, pace: Pace, listener: Listener) -> Following {
        let id = self.next_follower.fetch_add(1, Ordering::Relaxed);
        self.lanes.send(key, KeyCommand::Follow(Follower { id, pace, listener, told: None }));
        let (lanes, key) = (self.lanes.clone(), key.clone());
        Following::new(move || lanes.send(&key, KeyCommand::Unfollow(id)))
    }

    /// Gives the store the longest time that it ever gets.
    pub async fn patiently<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = self.host.before(self.host.now() + LONGEST_TRY, work).await;
        answer.unwrap_or_else(|| Err(no_answer(LONGEST_TRY)))
    }

    async fn max_lease(&self) -> Result<Duration> {
        // After the first time the answer comes from memory, and is not worth a timer.
        if self.prepared.load(Ordering::Relaxed) {
            return self.store.max_lease().await;
        }
        let max_lease = self.patiently(self.store.max_lease()).await?;
        self.prepared.store(true, Ordering::Relaxed);
        Ok(max_lease)
    }

    async fn ask<T>(&self, key: &Key, command: impl FnOnce(Reply<T>) -> KeyCommand) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.lanes.send(key, command(reply));
        answer.await.unwrap_or_else(|_| Err(Error::Unreachable("the backend was closed".into())))
    }
}

pub fn no_answer(waited: Duration) -> Error {
    Error::Unreachable(format!("the backend did not answer within {waited:.1?}"))
}

/// The way into each lane. Sending to a stopped engine does nothing.
#[derive(Clone)]
pub struct Lanes(Arc<[mpsc::UnboundedSender<Command>]>);

impl Lanes {
    pub fn send(&self, key: &Key, command: KeyCommand) {
        let _ = self.of(key).send(Command::Key(key.clone(), command));
    }

    pub fn broadcast(&self, command: impl Fn() -> Command) {
        for lane in self.0.iter() {
            let _ = lane.send(command());
        }
    }

    fn report(&self, change: Change) {
        match &change {
            Change::Written(key, ..) | Change::Touched(key) | Change::Vanished(key, _) => {
                let _ = self.of(key).send(Command::Change(change));
            }
            Change::Resync => self.broadcast(|| Command::Change(Change::Resync)),
        }
    }

    fn of(&self, key: &Key) -> &mpsc::UnboundedSender<Command> {
        &self.0[crc32fast::hash(key.as_stored().as_bytes()) as usize % self.0.len()]
    }
}
