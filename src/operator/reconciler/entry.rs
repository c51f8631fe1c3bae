//! What is kept for one lock: a little on every replica, and more on the one that reconciles.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::attempts::Attempts;
use super::heartbeats::Beating;
use super::reporting::Reporting;
use crate::catalog::{LockObject, NotReady, Reason};
use crate::lock::{Error, Instant, Key, Record};
use crate::operator::cause::Cause;
use crate::operator::plan::{Liveness, Memory, benefit_of_doubt};
use crate::operator::spec::{Spec, Way};
use crate::operator::status::Trouble;
use crate::operator::topics::Topic;
use crate::store::{Backend, Following};

/// A replica that was frozen or cut off needs a moment to pick its heartbeats up again.
const LEAST_DOUBT: Duration = Duration::from_secs(1);

/// Where a lock's claims are.
#[derive(Clone)]
pub struct Binding {
    pub backend: Arc<dyn Backend>,
    pub name: CompactString,
    pub key: Key,
}

impl Binding {
    /// Tells live backends apart.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.backend).addr()
    }
}

impl PartialEq for Binding {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address() && self.key == other.key
    }
}

pub struct Entry {
    pub spec: Spec,
    pub role: Role,
    pub binding: Option<Binding>,
    pub heartbeat: Option<Arc<Beating>>,
    /// What the catalog finds wrong.
    pub not_ready: Option<NotReady>,
    pub accepts_claims: bool,
    /// Orders objects by arrival: creation time, then the first version seen.
    pub arrival: (jiff::Timestamp, u64),
}

pub enum Role {
    /// Serves this object.
    Open(Arc<LockObject>),
    /// Ends the claims and marks that an object has left behind.
    Closing(Cause),
}

/// The reconciler's work on one entry.
pub struct Work {
    pub began: Instant,
    pub following: Option<Following>,
    pub record: Option<Arc<Record>>,
    /// Why the record cannot be read, and since when.
    pub unreadable: Option<(Error, Instant)>,
    pub lapsed_since: Option<Instant>,
    pub memory: Memory,
    pub attempts: Attempts,
    pub reporting: Reporting,
    pub topics: Vec<Topic>,
    pub wake_at: Option<Instant>,
}

pub fn version(object: &LockObject) -> u64 {
    object.resource_version.parse().unwrap_or(0)
}

impl Entry {
    pub fn closing(spec: Spec, binding: Option<Binding>, cause: Cause) -> Self {
        Self {
            spec,
            role: Role::Closing(cause),
            binding,
            heartbeat: None,
            not_ready: None,
            accepts_claims: false,
            arrival: Default::default(),
        }
    }

    pub fn object(&self) -> Option<&Arc<LockObject>> {
        match &self.role {
            Role::Open(object) => Some(object),
            Role::Closing(_) => None,
        }
    }

    /// Whether the same claims belong to both.
    pub fn has_claims_of(&self, spec: &Spec, binding: Option<&Binding>) -> bool {
        self.spec.uid == spec.uid
            && self.spec.way.is_like(&spec.way)
            && self.binding.as_ref() == binding
    }

    /// Whether its claims can be trusted, and when time alone may change that.
    pub fn liveness(&self, work: &Work, now: Instant) -> (Liveness, Option<Instant>) {
        let doubt = benefit_of_doubt(self.spec.lease).max(LEAST_DOUBT);
        let until = |end: Instant, meanwhile| match now < end {
            true => (meanwhile, Some(end)),
            false => (Liveness::Lapsed, None),
        };
        if self.binding.is_none() {
            let connecting =
                self.not_ready.as_ref().is_some_and(|n| n.reason == Reason::Connecting);
            return until(if connecting { work.began + doubt } else { now }, Liveness::Pending);
        }
        let reference = self.heartbeat.as_ref().and_then(|heartbeat| heartbeat.reference(now));
        if let Some(heartbeat) = self.heartbeat.as_ref().filter(|_| reference.is_none()) {
            return until(
                (heartbeat.started + doubt).max(work.began + LEAST_DOUBT),
                Liveness::Pending,
            );
        }
        match (&work.record, &work.unreadable) {
            (None, None) => (Liveness::Pending, None),
            (None, Some(_)) => until(work.began + doubt, Liveness::Pending),
            // Its holders renew for themselves, and may be failing to.
            (Some(_), Some((_, since))) if matches!(self.spec.way, Way::Claimed) => {
                until(*since + doubt, Liveness::Alive(None))
            }
            (Some(_), _) => (Liveness::Alive(reference), None),
        }
    }

    /// Why `Ready` is false.
    pub fn trouble(&self, work: &Work, liveness: &Liveness) -> Option<Trouble> {
        let is_starting =
            |cause: &NotReady| cause.reason == Reason::Connecting && *liveness != Liveness::Lapsed;
        let lapse = || {
            let message = "the backend does not confirm the operator's heartbeat: check that it \
                           can be reached, and has not paused its grants";
            Trouble { reason: Reason::BackendUnreachable.as_str(), message: message.to_owned() }
        };
        (self.not_ready.clone().filter(|cause| !is_starting(cause)).map(Trouble::from))
            .or_else(|| work.unreadable.clone().map(|(error, _)| error.into()))
            .or_else(|| work.attempts.trouble().cloned())
            .or_else(|| (*liveness == Liveness::Lapsed).then(lapse))
    }
}

impl Work {
    pub fn new(entry: &Entry, now: Instant) -> Self {
        Self {
            began: now,
            following: None,
            record: None,
            unreadable: None,
            lapsed_since: None,
            memory: Memory::default(),
            attempts: Attempts::default(),
            reporting: Reporting::new(entry.object().map(|object| &object.status)),
            topics: Vec::new(),
            wake_at: None,
        }
    }
}
