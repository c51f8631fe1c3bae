//! What callers send to a lane, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::lock::{
    Error, Grant, HeartbeatRef, Instant, Key, Record, Request, Result, Ticket, Token,
};
use crate::store::{Change, Pace, RecordListener};

/// When a wait ends, its answer is delayed by up to this long for pending reads and writes that may
/// still grant the claim.
pub const LONGEST_DELAY: Duration = Duration::from_secs(1);

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum LaneCommand {
    Key(Key, KeyCommand),
    Change(Change),
    /// A heartbeat has ended, or this process has begun to renew one.
    HeartbeatsChanged,
}

pub enum KeyCommand {
    Call(Op),
    Follow(Follower),
    Unfollow(u64),
    /// Watch the key for long enough to remove its dead claims.
    Sweep,
}

/// A call on a lock, with the channel for its answer.
pub enum Op {
    /// Joins the queue, or renews a claim that is in it.
    Join(WaitingCall),
    /// Renews a claim that may be waiting. It never creates one.
    KeepWaiting(WaitingCall),
    /// Removes the waiter's entry at this position, unless it may have been granted. The waiter
    /// then gets the given answer, or joins again if there is none.
    Withdraw(WaitingCall, Token, Option<Box<Result<ClaimOutcome>>>),
    /// Renews one grant. It never creates one.
    Renew { ticket: Ticket, token: Token, ready: bool, reply: Reply<Grant> },
    /// Releases, or leaves the queue.
    Leave { ticket: Ticket, keep_for: Option<Duration>, reply: Reply<()> },
    /// Refuses further renewals to the holders with this name. `positions` is filled in once those
    /// holders have been found.
    Revoke { holder: String, reason: String, positions: Option<Vec<Token>>, reply: Reply<()> },
    /// Moves a claim to another heartbeat. It never creates one.
    Adopt { ticket: Ticket, heartbeat: HeartbeatRef, reply: Reply<()> },
    /// Reads the whole key.
    Inspect(Reply<Arc<Record>>),
}

impl Op {
    /// Whether this renews a holder's lease, which runs out if the call is delayed.
    pub fn is_renewal(&self) -> bool {
        matches!(self, Self::Renew { .. })
    }

    /// Whether the caller has gone, so that the call can be skipped. A removal is never skipped.
    pub fn is_abandoned(&self) -> bool {
        match self {
            Self::Join(waiter) | Self::KeepWaiting(waiter) => waiter.reply.is_closed(),
            Self::Renew { reply, .. } => reply.is_closed(),
            _ => false,
        }
    }

    pub fn fail(self, error: Error) {
        match self {
            Self::Join(waiter) | Self::KeepWaiting(waiter) | Self::Withdraw(waiter, ..) => {
                waiter.answer(Err(error));
            }
            Self::Renew { reply, .. } => drop(reply.send(Err(error))),
            Self::Leave { reply, .. } | Self::Revoke { reply, .. } | Self::Adopt { reply, .. } => {
                let _ = reply.send(Err(error));
            }
            Self::Inspect(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// A call to `claim` that has no answer yet.
pub struct WaitingCall {
    pub request: Arc<Request>,
    pub arrived: Instant,
    pub until: Instant,
    pub gives_up: bool,
    /// A time no later than when the claim's last renewal was sent. The lease counts from here.
    pub renewed: Instant,
    /// The lease that the last renewal gave the claim.
    pub lease: Duration,
    /// This call has just appended an entry, and has yet to see whether the claim had one already.
    pub appended: bool,
    /// Another process has rewritten or moved the claim's entry during this call.
    pub was_displaced: bool,
    /// Set once the wait has ended. The answer may be delayed until this time, in case pending
    /// reads and writes still grant the claim.
    pub answer_by: Option<Instant>,
    pub reply: Reply<ClaimOutcome>,
}

impl WaitingCall {
    pub fn answer(self, claim_outcome: Result<ClaimOutcome>) {
        let _ = self.reply.send(claim_outcome);
    }
}

pub enum ClaimOutcome {
    Held(Grant),
    NotHeld { record: Arc<Record>, lease: Duration, paused_for: Option<Duration> },
}

pub struct Follower {
    pub id: u64,
    pub pace: Pace,
    pub listener: RecordListener,
    /// The last update that the listener got, so that it does not get the same one twice.
    pub last_notified: Option<Result<Arc<Record>>>,
}

pub fn claim_is_gone() -> Error {
    Error::Lost("its claim expired or was released".into())
}
