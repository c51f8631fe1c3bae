//! What is kept for one lock: a little on every replica, and more on the one that reconciles.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::attempts::CallAttempts;
use super::heartbeats::HeartbeatHandle;
use super::location::{LockId, LockLocation};
use super::reporting::Reporting;
use crate::catalog::{LockObject, NotReady, Reason};
use crate::lock::{Error, Instant, Record, Token, detail};
use crate::operator::cause::Cause;
use crate::operator::plan::{
    Assignment, Liveness, PlanMemory, ShardReport, Spread, confirmation_grace,
};
use crate::operator::spec::{LockKind, LockSpec};
use crate::operator::status::{self, Failure};
use crate::operator::topics::Topic;
use crate::store::FollowHandle;

/// The least time that a heartbeat gets to be confirmed. A replica that was frozen or cut off needs
/// a moment to resume its renewals.
const SHORTEST_GRACE: Duration = Duration::from_secs(1);

pub struct TrackedLock {
    pub spec: LockSpec,
    pub role: Role,
    pub location: Option<LockLocation>,
    pub heartbeat: Option<Arc<HeartbeatHandle>>,
    /// After a change of `leaseDuration`, when the claims that are still on the old heartbeat may
    /// expire.
    pub earlier_heartbeat_ends: Option<Instant>,
    /// Why the catalog finds the lock not ready.
    pub not_ready: Option<NotReady>,
    pub accepts_claims: bool,
    /// Orders objects by arrival: creation time, then the first version seen.
    pub arrival: (jiff::Timestamp, u64),
    /// The tracked locks of the object's shards, in order.
    pub shards: Vec<LockId>,
}

#[derive(Clone)]
pub enum Role {
    /// Serves this object.
    Open(Arc<LockObject>),
    /// Ends the claims and marks that an object has left behind.
    Closing(Cause),
}

/// The state that only the reconciling replica keeps for a tracked lock.
pub struct LockWork {
    pub began: Instant,
    /// Whether the heartbeat was alive at `began`. If so, a later lapse cannot be a slow start.
    began_alive: bool,
    pub following: Option<FollowHandle>,
    pub record: Option<Arc<Record>>,
    /// Why the record cannot be read, and since when.
    pub unreadable: Option<(Error, Instant)>,
    pub lapsed_since: Option<Instant>,
    pub memory: PlanMemory,
    pub attempts: CallAttempts,
    pub reporting: Reporting,
    /// The last token that was sent in a status write, with the object version that the write is
    /// conditional on. While the object has that version, the write may still take effect.
    pub offer: Option<(u64, Token)>,
    pub topics: Vec<Topic>,
    /// The nodes whose Leases it follows.
    pub nodes: Vec<CompactString>,
    /// The pods that the lock has chosen and not marked yet.
    pub successors: Vec<Topic>,
    pub shard: Option<Box<ShardWork>>,
    /// For an object with shards, what their last balancing found.
    pub group: Option<Box<GroupWork>>,
    pub wake_at: Option<Instant>,
}

/// What one shard and its group tell each other.
#[derive(Default)]
pub struct ShardWork {
    pub assignment: Assignment,
    /// `None` while it is too early to say where the shard is.
    pub report: Option<ShardReport>,
    pub failure: Option<Failure>,
}

#[derive(PartialEq)]
pub struct GroupWork {
    pub spread: Spread,
    /// The failure of the first shard that has one.
    pub failure: Option<Failure>,
    /// The candidates' nodes that have missed a renewal.
    pub overdue_nodes: Vec<CompactString>,
}

pub fn version(object: &LockObject) -> u64 {
    object.resource_version.parse().unwrap_or(0)
}

impl TrackedLock {
    pub fn closing(spec: LockSpec, location: Option<LockLocation>, cause: Cause) -> Self {
        Self {
            spec,
            role: Role::Closing(cause),
            location,
            heartbeat: None,
            earlier_heartbeat_ends: None,
            not_ready: None,
            accepts_claims: false,
            arrival: Default::default(),
            shards: Vec::new(),
        }
    }

    /// The tracked lock for one of this lock's shards.
    pub fn for_shard(&self, shard: u32) -> Self {
        Self {
            spec: self.spec.for_shard(shard),
            role: self.role.clone(),
            location: self.location.as_ref().map(|location| location.of_shard(shard)),
            heartbeat: self.heartbeat.clone(),
            earlier_heartbeat_ends: None,
            not_ready: self.not_ready.clone(),
            accepts_claims: self.accepts_claims,
            arrival: self.arrival,
            shards: Vec::new(),
        }
    }

    pub fn object(&self) -> Option<&Arc<LockObject>> {
        match &self.role {
            Role::Open(object) => Some(object),
            Role::Closing(_) => None,
        }
    }

    /// Whether this tracked lock is responsible for the claims of `spec` at `location`.
    pub fn has_claims_of(&self, spec: &LockSpec, location: Option<&LockLocation>) -> bool {
        self.spec.uid == spec.uid
            && self.spec.kind.is_like(&spec.kind)
            && self.location.as_ref() == location
    }

    fn grace(&self) -> Duration {
        confirmation_grace(self.spec.lease).max(SHORTEST_GRACE)
    }

    /// The deadline for the first renewal of the lock's heartbeat.
    fn start_ends(&self) -> Option<Instant> {
        let end = self.heartbeat.as_ref()?.started + self.grace();
        Some(self.earlier_heartbeat_ends.map_or(end, |earlier| earlier.min(end)))
    }

    /// Takes over the claims of `old`. If the lease has changed, those claims still expire with the
    /// old heartbeat until they have moved to the new one.
    pub fn succeed(&mut self, old: &Self) {
        self.earlier_heartbeat_ends = match &old.heartbeat {
            Some(handle) if old.spec.lease != self.spec.lease => {
                handle.safe_until().or(old.start_ends())
            }
            _ => old.earlier_heartbeat_ends,
        };
    }

    /// The name of the lock's `LockBackend`, if this replica cannot use it and another replica
    /// might.
    pub fn failing_backend(&self, now: Instant) -> Option<&str> {
        let object = self.object()?;
        let name = object.backend_ref()?;
        // A backend that is still starting counts as failing at once only if the lock has a holder
        // to lose.
        let is_held = || status::is_acquired(&object.status);
        let is_failing = match (&self.heartbeat, self.not_ready.as_ref().map(|n| n.reason)) {
            (Some(heartbeat), _) => heartbeat
                .is_overdue(now)
                .unwrap_or_else(|| is_held() || self.start_ends() <= Some(now)),
            (None, Some(Reason::Connecting)) => is_held(),
            (None, Some(Reason::BackendUnreachable | Reason::NotRegistered)) => true,
            (None, Some(Reason::BackendRefused)) => self.location.is_none(),
            (None, _) => false,
        };
        is_failing.then_some(name)
    }

    /// Whether the lock's claims can be trusted, and when that may change through time alone.
    pub fn liveness(&self, work: &LockWork, now: Instant) -> (Liveness, Option<Instant>) {
        let grace = self.grace();
        let until = |end: Instant, meanwhile| match now < end {
            true => (meanwhile, Some(end)),
            false => (Liveness::Lapsed, None),
        };
        if self.location.is_none() {
            let connecting =
                self.not_ready.as_ref().is_some_and(|n| n.reason == Reason::Connecting);
            return until(if connecting { work.began + grace } else { now }, Liveness::Pending);
        }
        let reference = self.heartbeat.as_ref().and_then(|heartbeat| heartbeat.reference(now));
        if let Some(start_ends) = self.start_ends().filter(|_| reference.is_none()) {
            let least = match work.began_alive {
                true => now,
                // Give the heartbeat a grace period from when this work began. After an outage of
                // the API server, it may be the last thing to recover.
                false => {
                    work.began + confirmation_grace(self.granted_lease(work)).max(SHORTEST_GRACE)
                }
            };
            return until(start_ends.max(least), Liveness::Pending);
        }
        match (&work.record, &work.unreadable) {
            (None, None) => (Liveness::Pending, None),
            (None, Some(_)) => until(work.began + grace, Liveness::Pending),
            // These holders renew their own claims. If the record stays unreadable, their renewals
            // may be failing too.
            (Some(_), Some((_, since))) if matches!(self.spec.kind, LockKind::Claimed) => {
                until(*since + grace, Liveness::Alive(None))
            }
            (Some(_), _) => (Liveness::Alive(reference), None),
        }
    }

    /// The shortest lease among this lock's grants. It is zero if there are none, or if the record
    /// cannot be read.
    fn granted_lease(&self, work: &LockWork) -> Duration {
        let record = work.record.iter().filter(|_| work.unreadable.is_none());
        let holders = record.flat_map(|record| record.holders()).map(|claim| &claim.request);
        let own = holders.filter(|held| held.detail(detail::LOCK_UID) == Some(&self.spec.uid));
        own.map(|held| held.lease.min(self.spec.lease)).min().unwrap_or_default()
    }

    /// Why `Ready` is false.
    pub fn failure(&self, work: &LockWork, liveness: &Liveness) -> Option<Failure> {
        let is_starting =
            |cause: &NotReady| cause.reason == Reason::Connecting && *liveness != Liveness::Lapsed;
        let lapse = || {
            let message = "the backend does not confirm the operator's heartbeat: check that it \
                           can be reached, and has not paused its grants";
            Failure { reason: Reason::BackendUnreachable.as_str(), message: message.to_owned() }
        };
        (self.not_ready.clone().filter(|cause| !is_starting(cause)).map(Failure::from))
            .or_else(|| work.unreadable.clone().map(|(error, _)| error.into()))
            .or_else(|| work.attempts.failure().cloned())
            .or_else(|| (*liveness == Liveness::Lapsed).then(lapse))
            .or_else(|| work.group.as_ref()?.failure.clone())
    }
}

impl LockWork {
    pub fn new(tracked: &TrackedLock, now: Instant) -> Self {
        Self {
            began: now,
            began_alive: tracked.heartbeat.as_ref().is_some_and(|h| h.reference(now).is_some()),
            following: None,
            record: None,
            unreadable: None,
            lapsed_since: None,
            memory: PlanMemory::default(),
            attempts: CallAttempts::default(),
            reporting: Reporting::new(tracked.object().map(|object| &object.status)),
            offer: None,
            topics: Vec::new(),
            nodes: Vec::new(),
            successors: Vec::new(),
            shard: tracked.spec.shard().map(|_| Box::default()),
            group: None,
            wake_at: None,
        }
    }
}
