//! What a plan decides.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use crate::lock::{HeartbeatRef, Instant, Request, Slot, Ticket, Token};
use crate::operator::cause::Cause;
use crate::operator::pods::{Marking, Pod, PodRef};

/// Something to ask of the backend or the API server. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// Joins the queue. For a claim that has already joined, this stores a longer `hold_for`.
    Join(Arc<Request>),
    /// Repeats the join, to learn whether the grant with this token dates from before a failover.
    VerifyGrant(Arc<Request>, Token),
    Release(Ticket),
    Adopt(Ticket, HeartbeatRef),
    Revoke(CompactString, Cause),
    Mark(Arc<Pod>, Marking),
    /// Asks whether a pod that the watch has not reported exists.
    Find(PodRef),
}

/// What the `Acquired` condition should say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AcquiredState {
    /// The condition stays as it is.
    #[default]
    Unchanged,
    /// The lock is held. The token is given if this object has exactly one grant.
    Acquired(Option<Token>),
    Waiting,
    /// The lock waits for this pod, a former holder that may still be at work.
    HandingOver(CompactString, Option<Cause>),
    /// This object has the grant, but waits for the former holder of the named object, which has
    /// the same key.
    Behind(CompactString),
    NoCandidates,
    Free,
    /// The operator cannot tell who holds the lock.
    Unavailable,
    Ended(Cause),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub calls: Vec<Call>,
    pub acquired_state: AcquiredState,
    /// The ids of claims to leave out of the status, such as those of pods that are unmarked or are
    /// only next in line.
    pub hidden: Vec<CompactString>,
    pub notes: Vec<HolderChange>,
    /// The injected pods that have begun to wait, each with the holder that it waits for.
    pub waiting: Vec<(PodRef, CompactString)>,
    /// The nodes whose Leases matter to the lock.
    pub nodes: Vec<CompactString>,
    /// The pods that are chosen for the lock, and not marked yet.
    pub successors: Vec<PodRef>,
    /// For a shard, the pod that has the grant and is fit to keep it, with its token.
    pub(super) shard_holder: Option<(PodRef, Token)>,
    /// The conflicting lock for which a grant is held back.
    pub(super) conflicting_lock: Option<CompactString>,
    /// When to plan again if nothing changes.
    pub wake_at: Option<Instant>,
}

impl Plan {
    fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |at| at.min(time)));
    }

    /// Whether `time` has come. If not, the lock is planned again then.
    pub(super) fn reached(&mut self, time: Instant, now: Instant) -> bool {
        if now < time {
            self.wake_by(time);
        }
        now >= time
    }
}

/// A change of holder, for Events, metrics, the log and the history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HolderChange {
    Granted {
        holder: CompactString,
        token: Token,
        slot: Option<Slot>,
        waited: Duration,
    },
    Ended {
        holder: CompactString,
        token: Token,
        cause: Cause,
        /// What the holder was told, if its grant was revoked.
        reason: Option<String>,
        held: Duration,
    },
}
