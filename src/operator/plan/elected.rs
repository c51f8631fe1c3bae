//! Plans for locks with a `podSelector`, which have one claim for each elected pod.
//!
//! A pod's claim is in the backend before the pod is marked. Before the claim is released, the pod
//! is fenced: its condition names the claim as ended, so that a late write cannot mark it for that
//! claim again. The release then waits until the pod has had time to stop.

use super::decisions::{AcquiredState, Call, Plan};
use super::drain::Drain;
use super::elected_pod::{Disposition, ElectedPod};
use super::facts::{Liveness, LockFacts};
use super::memory::PlanMemory;
use super::orphans::OrphanedPods;
use super::own_claim::OwnClaim;
use super::silent_nodes::{self, SHORT_DRAIN};
use super::{shard, successors};
use crate::lock::Token;
use crate::operator::cause::Cause;
use crate::operator::pods::{Marking, Pod, PodPresence, PodRef};
use crate::operator::spec::{Election, LockSpec};

pub(super) fn plan(
    facts: &LockFacts,
    election: &Election,
    memory: &mut PlanMemory,
    plan: &mut Plan,
) {
    let PlanMemory { own_claims, joining, orphans, .. } = memory;
    let mut elected_pods = Vec::new();
    for own in own_claims {
        let Some(id) = PodRef::of(&own.claim.request) else { continue };
        let pod = facts.pods.find(&id);
        let disposition = disposition(facts, election, own, pod, plan);
        elected_pods.push(ElectedPod { own, id, pod, disposition });
    }
    silent_nodes::depose(facts, election, &mut elected_pods, plan);
    sort_out_duplicates(facts, &mut elected_pods);
    plan.shard_holder = shard::hand_over(facts, election, &mut elected_pods);
    let holds = |id: &PodRef| {
        elected_pods.iter().any(|elected| {
            elected.id == *id && elected.own.holds() && !shows_former_slot(facts, elected)
        })
    };
    // When `permits` is raised, a pod's first claim is released a moment before its second is
    // granted. The pod keeps its marks through that gap.
    let keeps_marks = |id: &PodRef| {
        elected_pods
            .iter()
            .filter(|elected| elected.id == *id && elected.disposition == Disposition::Stays)
            .any(|elected| {
                elected.own.claim.request.priority == i32::MAX && elected.own.awaits_grant(facts)
            })
    };
    orphans.clear(facts, holds, keeps_marks, plan);
    let has_candidates =
        successors::choose(facts, election, &mut elected_pods, joining, orphans, plan);

    let holders = || elected_pods.iter().filter(|elected| elected.own.holds());
    // Other objects and programs that share the key take up permits too.
    let held = holders().count().max(facts.record.map_or(0, |record| record.holders().len()));
    let in_the_way =
        orphans.pods().filter(|pod| holders().all(|elected| elected.id != **pod)).count()
            + usize::from(orphans.has_unseen());
    for elected in &mut elected_pods {
        match elected.disposition {
            Disposition::Stays => {
                let has_permit =
                    in_the_way == 0 || held + in_the_way <= facts.spec.permits as usize;
                if has_permit && may_show_slot(facts, elected, orphans) {
                    mark(facts, elected, plan);
                }
            }
            // In a handover, the old claim is released only once the successor's claim is in the
            // record, so that the choice of successor is stored first.
            Disposition::Leaves(cause) => {
                let waits =
                    !joining.is_empty() && election.hands_over(&elected.own.claim).is_some();
                if retire(facts, elected, cause, plan) && !waits {
                    plan.calls.push(elected.own.release());
                }
            }
            Disposition::Replaces => {}
            Disposition::Spare => plan.calls.push(elected.own.release()),
        }
    }
    forget_replaced_holders(facts, &elected_pods, orphans, plan);
    conclude(facts, &elected_pods, orphans, has_candidates, plan);
}

fn disposition(
    facts: &LockFacts,
    election: &Election,
    own: &mut OwnClaim,
    pod: PodPresence,
    plan: &mut Plan,
) -> Disposition {
    let lapse = own.keep_alive(facts, plan);
    if own.drain.is_some() || is_fenced(facts, own, pod) {
        return Disposition::Leaves(own.cause);
    }
    let unfit = match pod {
        PodPresence::Gone(_) => Some(Cause::PodDeleted),
        PodPresence::Here(pod) if pod.grace_end.is_some() => Some(Cause::PodDeleted),
        PodPresence::Here(pod) if pod.has_stopped() => Some(Cause::PodStopped),
        PodPresence::Here(pod) if !pod.ready && !may_be_ready_again(facts, pod, plan) => {
            Some(Cause::PodNotReady)
        }
        PodPresence::Here(pod) if !election.selector.matches(pod) => Some(Cause::PodDeselected),
        PodPresence::Here(_) => None,
        PodPresence::Unknown => {
            plan.calls.extend(PodRef::of(&own.claim.request).map(Call::Find));
            None
        }
    };
    // If the heartbeat lapses, only holders leave. A waiter has no marks to lose, and keeps its
    // position in case the heartbeat comes back.
    own.cause = facts.closing.or(unfit).or(lapse.filter(|_| own.holds()));
    own.cause.map_or(Disposition::Stays, |cause| Disposition::Leaves(Some(cause)))
}

/// A kubelet that has restarted reports its pods as not ready until it has probed them again,
/// which takes about a second. So a marked pod whose containers run on gets a fifth of a lease.
fn may_be_ready_again(facts: &LockFacts, pod: &Pod, plan: &mut Plan) -> bool {
    let since = pod.unready_since.filter(|_| pod.is_marked(&facts.spec.name));
    since.is_some_and(|since| !plan.reached(since + facts.spec.lease / 5, facts.now))
}

fn is_fenced(facts: &LockFacts, own: &OwnClaim, pod: PodPresence) -> bool {
    let mark = pod.last_seen().and_then(|pod| pod.mark(&facts.spec.name));
    mark.is_some_and(|mark| mark.ended_claim.as_deref() == Some(own.claim.id()))
}

fn marked_token(facts: &LockFacts, pod: PodPresence) -> Option<Token> {
    pod.last_seen()?.mark(&facts.spec.name)?.token
}

/// Whether the pod is still marked for an earlier grant, which had another slot than this claim.
fn shows_former_slot(facts: &LockFacts, elected: &ElectedPod) -> bool {
    let claim = &elected.own.claim;
    let mark = elected.pod.last_seen().and_then(|pod| pod.mark(&facts.spec.name));
    mark.is_some_and(|mark| {
        mark.token.is_some_and(|token| Some(token) != claim.token())
            && mark.slot.is_some_and(|slot| slot != claim.slot.unwrap_or(0))
    })
}

/// Whether marking the pod for this claim leaves each slot with one worker.
fn may_show_slot(facts: &LockFacts, elected: &ElectedPod, orphans: &OrphanedPods) -> bool {
    let claim = &elected.own.claim;
    let is_free = |slot| orphans.leave_room_for(&elected.id, slot);
    marked_token(facts, elected.pod) == claim.token() || claim.slot.is_none_or(is_free)
}

/// Decides what to do when one pod has two claims. That happens through a deposed reconciler's late
/// write, or when `permits` is raised, since an existing claim's permits cannot be changed. In that
/// case the first claim is released once the second is next in line, and so sure to be granted. If
/// the second is granted beside the first, it has another slot, and is released.
fn sort_out_duplicates(facts: &LockFacts, elected_pods: &mut [ElectedPod]) {
    let next_in_line = facts.record.and_then(|record| record.waiters().first());
    for later in 1..elected_pods.len() {
        let (before, after) = elected_pods.split_at_mut(later);
        let second = &mut after[0];
        let same_pod = |elected: &&mut ElectedPod| {
            elected.id == second.id && elected.disposition != Disposition::Spare
        };
        let Some(first) = before.iter_mut().find(same_pod) else { continue };
        let (old, new) = (&first.own.claim, &second.own.claim);
        let both_stay =
            first.disposition == Disposition::Stays && second.disposition == Disposition::Stays;
        let adds_permits = old.request.permits < new.request.permits;
        if new.token().is_some() && new.token() == marked_token(facts, second.pod) {
            first.disposition = Disposition::Spare;
        } else if !(both_stay && adds_permits && first.own.holds() && !second.own.holds()) {
            second.disposition = Disposition::Spare;
        } else {
            second.disposition = Disposition::Replaces;
        }
        if second.disposition == Disposition::Replaces
            && next_in_line.is_some_and(|next| next.id() == new.id())
        {
            first.disposition = Disposition::Spare;
            first.own.cause = Some(Cause::PermitsChanged);
        }
    }
}

fn mark(facts: &LockFacts, elected: &ElectedPod, plan: &mut Plan) {
    if let (PodPresence::Here(pod), Some(token)) = (elected.pod, elected.own.claim.token())
        && !pod.mark(&facts.spec.name).is_some_and(|mark| mark.shows(token, elected.own.claim.slot))
        && (pod.is_marked(&facts.spec.name) || has_waited_for_unseen_pods(facts, elected.own, plan))
        && elected.own.may_be_shown(facts, plan)
    {
        plan.calls.push(Call::Mark(pod.clone(), Marking::Set(token, elected.own.claim.slot)));
    }
}

/// Whether it is safe to mark the pod for a claim that an earlier reconciler may have made.
///
/// That reconciler may have held the grant back while it waited for another pod, whose claim the
/// backend had lost. If that pod was deleted before this replica began to watch, this replica knows
/// nothing of it. So it waits until it has been watching for a lease.
fn has_waited_for_unseen_pods(facts: &LockFacts, own: &OwnClaim, plan: &mut Plan) -> bool {
    let since = facts.pods.watched_since.filter(|_| own.is_inherited && facts.may_forget);
    since.is_none_or(|since| plan.reached(since + facts.spec.lease, facts.now))
}

/// Unmarks the pod and waits for it to stop. Returns true once the claim may be released.
fn retire(
    facts: &LockFacts,
    elected: &mut ElectedPod,
    cause: Option<Cause>,
    plan: &mut Plan,
) -> bool {
    let own = &mut *elected.own;
    own.cause = cause;
    let for_another_grant = |token| !facts.owns_name && Some(token) != own.claim.token();
    match elected.pod {
        PodPresence::Here(_) if marked_token(facts, elected.pod).is_some_and(for_another_grant) => {
        }
        PodPresence::Here(pod)
            if pod.is_marked(&facts.spec.name)
                || own.drain.is_none() && !is_fenced(facts, own, elected.pod) =>
        {
            let (claim, cause) = (Some(own.claim.id().into()), cause.unwrap_or(Cause::Released));
            plan.calls.push(Call::Mark(pod.clone(), Marking::Clear { claim, cause }));
            return false;
        }
        PodPresence::Unknown if own.drain.is_none() => return false,
        _ => {}
    }
    let lease = facts.spec.lease.max(own.claim.request.lease);
    // If the claim was still waiting when its pod was fenced, the pod was never marked, so there is
    // nothing to wait for.
    let unstarted = if own.holds() { Drain::begin(facts.now, lease) } else { Drain::needless() };
    let drain = own.drain.get_or_insert(unstarted);
    if silent_nodes::is_presumed_dead(facts, elected.pod, cause)
        && plan.reached(drain.began() + SHORT_DRAIN, facts.now)
    {
        drain.cut_short(facts.now);
    }
    plan.reached(drain.end(elected.pod, facts.now), facts.now)
}

/// Whether the pod is marked with this claim's token, and is to stay so.
fn serves(facts: &LockFacts, elected: &ElectedPod) -> bool {
    let token = elected.own.claim.token();
    let leaves = matches!(elected.disposition, Disposition::Leaves(_));
    !leaves && token.is_some() && token == marked_token(facts, elected.pod)
}

/// A pod that was unmarked by an outage is preferred over better candidates. Once other pods hold
/// all the permits, this rewrites its condition to end that preference.
fn forget_replaced_holders(
    facts: &LockFacts,
    elected_pods: &[ElectedPod],
    orphans: &OrphanedPods,
    plan: &mut Plan,
) {
    let LockSpec { namespace, name, permits, .. } = facts.spec;
    if elected_pods.iter().filter(|elected| serves(facts, elected)).count() < *permits as usize {
        return;
    }
    for pod in facts.pods.touched_by(namespace, name) {
        let mut in_hand = elected_pods.iter().map(|elected| &elected.id).chain(orphans.pods());
        if successors::was_unmarked_by_outage(facts, pod) && !in_hand.any(|id| *id == pod.id) {
            let claim = pod.mark(name).and_then(|mark| mark.ended_claim.clone());
            let clear = Marking::Clear { claim, cause: Cause::Replaced };
            plan.calls.push(Call::Mark(pod.clone(), clear));
        }
    }
}

fn conclude(
    facts: &LockFacts,
    elected_pods: &[ElectedPod],
    orphans: &OrphanedPods,
    has_candidates: bool,
    plan: &mut Plan,
) {
    let serves = |elected: &&ElectedPod| serves(facts, elected);
    let any_held = elected_pods.iter().any(|elected| elected.own.holds());
    // A pod that waits to preempt is shown as a waiter, so that the move comes as no surprise.
    let waits_to_preempt = |elected: &ElectedPod| {
        elected.disposition == Disposition::Stays
            && !elected.own.holds()
            && elected.own.claim.request.preempt_after.is_some()
    };
    let hidden = elected_pods
        .iter()
        .filter(|elected| any_held && !serves(elected) && !waits_to_preempt(elected));
    plan.hidden.extend(hidden.map(|elected| elected.own.claim.id().into()));
    let tokens: Vec<_> = elected_pods.iter().filter(serves).map(|p| p.own.claim.token()).collect();
    let leaving = elected_pods.iter().find_map(|elected| match elected.disposition {
        Disposition::Leaves(cause) if elected.own.holds() => Some((elected.id.name.clone(), cause)),
        _ => None,
    });
    let cause = |pod| orphans.was_holder(pod).then_some(Cause::Lost);
    let orphan = || orphans.pods().next().map(|pod| (pod.name.clone(), cause(pod)));
    plan.acquired_state = match (&tokens[..], leaving.or_else(orphan)) {
        _ if facts.liveness == Liveness::Lapsed => AcquiredState::Unavailable,
        ([token], _) => AcquiredState::Acquired(*token),
        ([_, ..], _) => AcquiredState::Acquired(None),
        (_, Some((pod, cause))) => AcquiredState::HandingOver(pod, cause),
        _ if let Some(conflicting_lock) = &plan.conflicting_lock => {
            AcquiredState::Behind(conflicting_lock.clone())
        }
        _ if has_candidates => AcquiredState::Waiting,
        _ => AcquiredState::NoCandidates,
    };
}
