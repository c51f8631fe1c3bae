//! What callers send to a lane, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::lock::{Error, Grant, Instant, Key, Op, Record, Request, Result, Token};
use crate::store::{Change, Listener, Pace};

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    Key(Key, KeyCommand),
    Change(Change),
    /// A heartbeat has ended, so claims that lived by it may go.
    HeartbeatEnded,
}

pub enum KeyCommand {
    Call(Call),
    Read(Reply<Arc<Record>>),
    Follow(Follower),
    Unfollow(u64),
    /// Watch the key for long enough to remove its dead claims.
    Tend,
}

/// An operation, and who waits for its answer.
pub struct Call {
    pub op: Op,
    pub asker: Asker,
    /// The store was read after the call arrived, so an answer that needs no write can be given.
    pub confirmed: bool,
}

impl Call {
    pub fn new(op: Op, asker: Asker) -> Self {
        Self { op, asker, confirmed: false }
    }

    /// Whether a lease runs out if this is late.
    pub fn is_renewal(&self) -> bool {
        matches!(self.op, Op::Renew { .. })
    }

    /// Whether nobody waits for it any more. A release is worth making even then.
    pub fn is_abandoned(&self) -> bool {
        match &self.asker {
            Asker::Waiter(waiter) => waiter.reply.is_closed(),
            Asker::Holder(reply) => reply.is_closed(),
            Asker::Other(_) => false,
        }
    }
}

pub enum Asker {
    Waiter(Waiter),
    Holder(Reply<Grant>),
    Other(Reply<()>),
}

impl Asker {
    pub fn fail(self, error: Error) {
        match self {
            Self::Waiter(waiter) => drop(waiter.reply.send(Err(error))),
            Self::Holder(reply) => drop(reply.send(Err(error))),
            Self::Other(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// A call to `claim` that has no answer yet.
pub struct Waiter {
    /// As asked at first, and as the record has it once the claim is there.
    pub request: Arc<Request>,
    pub arrived: Instant,
    pub until: Instant,
    pub gives_up: bool,
    /// A time before the claim's last renewal was sent.
    pub renewed: Instant,
    /// What that renewal bought.
    pub lease: Duration,
    /// A grant with a lower token was brought back by a failover. In the writes that were lost it
    /// may have expired, and a later one been made, so the claim must start again.
    pub least_token: Token,
    pub reply: Reply<Verdict>,
}

pub enum Verdict {
    Held(Grant),
    NotHeld { record: Arc<Record>, lease: Duration, paused_for: Option<Duration> },
}

pub struct Follower {
    pub id: u64,
    pub pace: Pace,
    pub listener: Listener,
    /// What it was last told, so that it hears nothing twice.
    pub told: Option<Result<Arc<Record>>>,
}
