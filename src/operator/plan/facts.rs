//! What a plan is made from.

use std::sync::Arc;
use std::time::Duration;

use compact_str::{CompactString, format_compact};
use itertools::Either;

use super::assignment::Assignment;
use super::decisions::{Call, Plan};
use crate::catalog::Cluster;
use crate::lock::{Claim, HeartbeatRef, Instant, Record, Request, Token, WallTime, detail};
use crate::operator::cause::Cause;
use crate::operator::nodes::Nodes;
use crate::operator::pods::{Marking, Pod, PodPresence, PodRef, Pods};
use crate::operator::spec::{Election, LockKind, LockSpec};

/// The detail that holds `<namespace>/<name>` of the lock that a claim was made for.
pub const LOCK_DETAIL: &str = "lock";
/// The detail that holds the id of the cluster, whose name may change and need not be unique.
pub const CLUSTER_ID_DETAIL: &str = "clusterId";

pub struct LockFacts<'a> {
    pub spec: &'a LockSpec,
    /// What the object's status says. A closing lock has this too, while its object still exists.
    pub shown: &'a ShownStatus,
    /// When the `Acquired` condition became true.
    pub acquired_at: Option<WallTime>,
    /// The record of the lock's key, or `None` until it has been read.
    pub record: Option<&'a Record>,
    pub liveness: Liveness,
    /// Whether the lock's `LockBackend` was deleted, is moving, or no longer admits the lock.
    pub backend_is_gone: bool,
    /// Set, with the cause, when all that is left to do is to end the lock's claims.
    pub closing: Option<Cause>,
    /// False when another object has taken this lock's name. Marks are keyed by name, so they then
    /// belong to that object.
    pub owns_name: bool,
    /// Whether a new claim may be made now.
    pub may_join: bool,
    /// Whether the backend can lose writes, and so bring back a grant that had ended.
    pub may_forget: bool,
    /// Returns the name of another object with the same key, if its holder may still be at work
    /// although its grant is gone.
    pub conflicting_lock: &'a dyn Fn() -> Option<CompactString>,
    /// For a shard, where the balancing wants it.
    pub assignment: Option<&'a Assignment>,
    /// Returns how many other locks a pod holds or has been chosen for.
    pub other_locks: &'a dyn Fn(&Pod) -> usize,
    pub pods: &'a Pods,
    pub nodes: &'a Nodes,
    pub cluster: &'a Cluster,
    pub now: Instant,
    pub wall: WallTime,
    pub new_id: &'a dyn Fn() -> CompactString,
}

/// Whether the lock's claims can be trusted not to expire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// It is too early to say, so the plan changes nothing.
    Pending,
    /// The claims that refer to this heartbeat are safe. Locks that are claimed through the API
    /// have no heartbeat.
    Alive(Option<HeartbeatRef>),
    /// The claims may be about to expire.
    Lapsed,
}

/// What the object's status says of its own grant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ShownStatus {
    #[default]
    Nothing,
    Acquired(Option<Token>),
    /// The reason of the `Acquired` condition is `Lost` or `Expired`.
    Ended(Cause),
}

/// How long a claim may go unconfirmed after a start or a change of heartbeat. Its previous
/// heartbeat was renewed at most a third of a lease earlier, so it outlasts this wait.
pub fn confirmation_grace(lease: Duration) -> Duration {
    lease / 2
}

impl<'a> LockFacts<'a> {
    /// The pods that could be elected, by priority and then the newest first.
    pub(super) fn candidates(&self, election: &Election) -> impl Iterator<Item = &'a Arc<Pod>> {
        match self.assignment {
            Some(assignment) => Either::Left(
                assignment.candidates.iter().filter_map(move |id| self.candidate(election, id)),
            ),
            None => Either::Right(self.pods.candidates(&self.spec.namespace, &election.selector)),
        }
    }

    /// The pod with this id, if it could be elected.
    pub(super) fn candidate(&self, election: &Election, id: &PodRef) -> Option<&'a Arc<Pod>> {
        let PodPresence::Here(pod) = self.pods.find(id) else { return None };
        (pod.can_be_elected() && election.selector.matches(pod)).then_some(pod)
    }

    pub(super) fn heartbeat(&self) -> Option<&HeartbeatRef> {
        match &self.liveness {
            Liveness::Alive(heartbeat) => heartbeat.as_ref(),
            _ => None,
        }
    }

    pub(super) fn owns(&self, claim: &Claim) -> bool {
        let by_api = matches!(self.spec.kind, LockKind::Claimed);
        claim.request.detail(detail::LOCK_UID) == Some(&self.spec.uid)
            && claim.request.heartbeat.is_none() == by_api
            // A tenant can write the Leases in its own namespace. A forged claim there must not
            // make the operator act on another namespace's pods.
            && PodRef::of(&claim.request).is_none_or(|pod| pod.namespace == self.spec.namespace)
    }

    /// Builds the request for a new claim on this lock, or `None` if the lock may not make one now.
    pub(super) fn request(&self, id: &str, holder: &str, priority: i32) -> Option<Request> {
        let LockSpec { namespace, uid, permits, .. } = self.spec;
        let name = self.spec.object_name();
        let heartbeat = self.heartbeat().filter(|_| self.may_join)?.clone();
        let mut request = Request::new(id, holder, heartbeat.lease);
        (request.permits, request.priority) = (*permits, priority);
        request.heartbeat = Some(heartbeat);
        // The highest priority only keeps a chosen successor's place, and is no reason to preempt.
        request.preempt_after = self.spec.preempt_after.filter(|_| priority != i32::MAX);
        request.details.extend([
            (detail::CLUSTER.into(), self.cluster.name.as_str().into()),
            (CLUSTER_ID_DETAIL.into(), self.cluster.id.as_str().into()),
            (detail::LOCK_UID.into(), uid.clone()),
            (LOCK_DETAIL.into(), format_compact!("{namespace}/{name}")),
        ]);
        Some(request)
    }

    /// Plans to unmark each pod that is marked for this lock and fails `entitled`. Returns those
    /// pods.
    pub(super) fn unmark_others(
        &self,
        cause: Cause,
        entitled: impl Fn(&Pod) -> bool,
        plan: &mut Plan,
    ) -> Vec<&Arc<Pod>> {
        let LockSpec { namespace, name, .. } = self.spec;
        let marked = self.pods.touched_by(namespace, name).filter(|pod| pod.is_marked(name));
        let others: Vec<_> = marked.filter(|pod| self.owns_name && !entitled(pod)).collect();
        let clear = Marking::Clear { claim: None, cause: self.closing.unwrap_or(cause) };
        plan.calls.extend(others.iter().map(|pod| Call::Mark(Arc::clone(pod), clear.clone())));
        others
    }
}
