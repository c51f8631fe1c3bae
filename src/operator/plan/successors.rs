//! Choosing the pods that should have a claim.

use std::cmp::Reverse;
use std::sync::Arc;

use compact_str::format_compact;

use super::decisions::{Call, Plan};
use super::elected_pod::{Disposition, ElectedPod};
use super::facts::LockFacts;
use super::orphans::OrphanedPods;
use super::shard;
use crate::lock::{Request, detail};
use crate::operator::cause::Cause;
use crate::operator::pods::{Pod, PodPresence, PodRef};
use crate::operator::spec::Election;

/// Chooses the best candidates for the permits that healthy holders do not use, and plans their
/// claims. Those claims queue behind any holder that is leaving. Returns false if there is no pod
/// to elect.
pub(super) fn choose(
    facts: &LockFacts,
    election: &Election,
    elected_pods: &mut [ElectedPod],
    joining: &mut Vec<Arc<Request>>,
    orphans: &OrphanedPods,
    plan: &mut Plan,
) -> bool {
    if facts.closing.is_some() || facts.record.is_none() || facts.heartbeat().is_none() {
        joining.clear();
        return false;
    }
    let permits = facts.spec.permits as usize;
    let handover = elected_pods.iter().enumerate().find_map(|(index, elected)| {
        election.hands_over(&elected.own.claim).map(|handover| (index, handover))
    });
    let settled = elected_pods
        .iter()
        .all(|elected| elected.disposition == Disposition::Stays && elected.own.holds());
    let mut wanted: Vec<&Arc<Pod>> = Vec::new();
    let may_preempt = facts.spec.preempt_after.is_some();
    if !settled || elected_pods.len() != permits || handover.is_some() || may_preempt {
        let is_taken = |pod: &Pod| elected_pods.iter().any(|p| p.id == pod.id && p.is_taken());
        wanted = match facts.assignment {
            Some(assignment) => shard::eligible(facts, election, assignment, elected_pods),
            None => facts.candidates(election).collect(),
        };
        wanted.retain(|pod| !is_taken(pod));
        prefer_fewer_locks(facts, elected_pods, &mut wanted);
    }
    let named = handover.and_then(|(_, handover)| handover.to.as_deref());
    let is_named = |pod: &Pod| Some(&*pod.id.name) == named;
    // A healthy pod whose claim was lost is preferred, so that the lock stays where it was.
    let was_holder = |pod: &Pod| orphans.was_holder(&pod.id) || was_unmarked_by_outage(facts, pod);
    // Once its predecessor's claim has gone, a successor is not displaced by a better candidate.
    let is_next =
        |pod: &Pod| elected_pods.iter().any(|p| p.id == pod.id && p.own.awaits_grant(facts));
    // Pods on a dead node stay Ready for a while, so those on an overdue node go last. Among these,
    // a pod that is already waiting keeps its position, since no other is more likely to be alive.
    let doubt = |pod: &Pod| {
        let is_overdue = pod.node.as_ref().is_some_and(|node| facts.nodes.is_overdue(node));
        is_overdue.then(|| !elected_pods.iter().any(|elected| elected.id == pod.id))
    };
    wanted.sort_by_key(|pod| (!is_named(pod), !was_holder(pod), !is_next(pod), doubt(pod)));
    if let Some((index, _)) = handover
        && wanted.first().is_some_and(|pod| named.is_none() || is_named(pod))
        && elected_pods[index].disposition == Disposition::Stays
    {
        elected_pods[index].disposition = Disposition::Leaves(Some(Cause::Handover));
    }

    let mut holders = 0;
    for elected in elected_pods.iter_mut().filter(|elected| elected.own.holds()) {
        // After `permits` is lowered, the holders whose slots no longer exist are the ones to leave.
        if elected.disposition == Disposition::Stays
            && elected.own.claim.slot.is_some_and(|slot| slot >= facts.spec.permits)
        {
            elected.disposition = Disposition::Leaves(Some(Cause::PermitsChanged));
        }
        holders +=
            usize::from(matches!(elected.disposition, Disposition::Stays | Disposition::Spare));
        if elected.disposition == Disposition::Stays
            && holders + others_ahead(facts, elected) > permits
        {
            elected.disposition = Disposition::Leaves(Some(Cause::PermitsChanged));
        }
    }
    let returning =
        elected_pods.iter().filter(|elected| will_return(facts, election, elected)).count();
    let vacancies = permits.saturating_sub(holders + returning);
    let challenger = challenger(facts, elected_pods, wanted.get(vacancies..).unwrap_or_default());
    wanted.truncate(vacancies);
    wanted.extend(challenger);
    // After `permits` is raised, holders get their new claims one at a time, because each new claim
    // must be next in line when the old one is released.
    let short_of_permits =
        elected_pods.iter().find_map(|elected| match (elected.disposition, elected.pod) {
            (Disposition::Stays, PodPresence::Here(pod)) if elected.own.holds() => {
                (elected.own.claim.request.permits < facts.spec.permits).then_some(pod)
            }
            _ => None,
        });
    let is_replacing =
        elected_pods.iter().any(|elected| elected.disposition == Disposition::Replaces);
    let replacement = short_of_permits.filter(|_| !is_replacing && is_full(facts));
    let has_candidates = holders + returning > 0 || !wanted.is_empty();

    for elected in
        elected_pods.iter_mut().filter(|p| p.disposition == Disposition::Stays && !p.own.holds())
    {
        let PodPresence::Here(_) = elected.pod else { continue };
        let rank = wanted.iter().position(|pod| pod.id == elected.id);
        let request = &elected.own.claim.request;
        let cause = match rank.map(|rank| wanted.remove(rank)) {
            Some(_) if request.permits != facts.spec.permits => Some(Cause::PermitsChanged),
            Some(pod) if preempts_otherwise(facts, request, pod) => Some(Cause::Outranked),
            Some(_) => None,
            None => Some(Cause::Outranked),
        };
        if cause.is_some() {
            elected.disposition = Disposition::Leaves(cause);
        }
    }

    // A repeated join reuses its claim id, so that a lost answer does not leave a second claim.
    let earlier = std::mem::take(joining);
    let wanted = wanted.into_iter().map(|pod| (pod, is_named(pod)));
    for (pod, goes_first) in replacement.map(|pod| (pod, true)).into_iter().chain(wanted) {
        let asked = earlier.iter().find(|request| {
            PodRef::of(request).as_ref() == Some(&pod.id)
                && request.heartbeat.as_ref() == facts.heartbeat()
        });
        joining.extend(asked.cloned().or_else(|| request(facts, pod, goes_first)));
    }
    plan.calls.extend(joining.iter().cloned().map(Call::Join));
    let unmarked = elected_pods.iter().filter(|elected| {
        let is_marked = elected.pod.last_seen().is_some_and(|pod| pod.is_marked(&facts.spec.name));
        elected.disposition == Disposition::Stays && !is_marked
    });
    plan.successors.extend(unmarked.map(|elected| elected.id.clone()));
    plan.successors.extend(joining.iter().filter_map(|request| PodRef::of(request)));
    has_candidates
}

/// Whether the holders leave no room for another. Only then does a holder's new claim wait for its
/// old one, and get the same slot.
fn is_full(facts: &LockFacts) -> bool {
    let holders = facts.record.map_or(&[][..], |record| record.holders());
    holders.iter().any(|claim| claim.request.permits as usize <= holders.len())
}

/// With `preemptAfter`, the best of the `standbys` gets a claim too if it outranks the holder whose
/// claim has the lowest priority. The engine revokes that holder once the claim has waited long
/// enough. Among equal standbys, one that already waits is kept, so that its wait goes on counting.
fn challenger<'a>(
    facts: &LockFacts,
    elected_pods: &[ElectedPod],
    standbys: &[&'a Arc<Pod>],
) -> Option<&'a Arc<Pod>> {
    facts.spec.preempt_after?;
    let holders =
        elected_pods.iter().filter(|p| p.own.holds() && p.disposition == Disposition::Stays);
    let claimed = |holder: &ElectedPod| holder.own.claim.request.priority;
    let first_to_go = holders.rev().min_by_key(|holder| claimed(holder))?;
    // A holder whose annotation was raised after it joined would take the lock straight back.
    let annotated = first_to_go.pod.last_seen().map_or(i32::MIN, |pod| pod.priority);
    let lowest = claimed(first_to_go).max(annotated);
    let is_overdue = |pod: &Pod| pod.node.as_ref().is_some_and(|node| facts.nodes.is_overdue(node));
    let outranking = standbys.iter().filter(|pod| pod.priority > lowest && !is_overdue(pod));
    let waits = |pod: &Pod| elected_pods.iter().any(|elected| elected.id == pod.id);
    outranking.min_by_key(|pod| Reverse((pod.priority, waits(pod)))).copied()
}

/// Whether a waiting claim no longer says what its lock and its pod ask for in preempting. A claim
/// cannot be edited, so it is made again.
fn preempts_otherwise(facts: &LockFacts, request: &Request, pod: &Pod) -> bool {
    let wanted = facts.spec.preempt_after;
    request.priority != i32::MAX
        && (request.preempt_after != wanted || wanted.is_some() && request.priority != pod.priority)
}

/// Among equal priorities, puts the pods with the fewest other locks first, so that elections over
/// the same pods do not all choose the newest.
fn prefer_fewer_locks(facts: &LockFacts, elected_pods: &[ElectedPod], pods: &mut [&Arc<Pod>]) {
    // When a node has died, a node that nobody follows may have died with it unnoticed.
    let silenced = Disposition::Leaves(Some(Cause::NodeSilent));
    let has_node_died = elected_pods.iter().any(|elected| elected.disposition == silenced);
    let is_unchecked = |pod: &Pod| {
        has_node_died && pod.node.as_ref().is_some_and(|node| !facts.nodes.is_followed(node))
    };
    pods.sort_by_cached_key(|pod| {
        (Reverse(pod.priority), is_unchecked(pod), (facts.other_locks)(pod))
    });
}

/// Whether the pod lost its marks through no fault of its own. The pod's condition records this, so
/// that a later reconciler prefers the pod too.
pub(super) fn was_unmarked_by_outage(facts: &LockFacts, pod: &Pod) -> bool {
    pod.mark(&facts.spec.name).is_some_and(|mark| mark.was_lost)
}

/// Whether a healthy pod leaves only because its claim lapsed. Its permit is kept for it, and it
/// claims again once that claim is released.
fn will_return(facts: &LockFacts, election: &Election, elected: &ElectedPod) -> bool {
    let (Disposition::Leaves(cause), PodPresence::Here(pod)) = (elected.disposition, elected.pod)
    else {
        return false;
    };
    let claim = &elected.own.claim;
    cause.map_or_else(|| was_unmarked_by_outage(facts, pod), |cause| cause == Cause::NotRenewed)
        && elected.own.holds()
        && claim.ending().is_none()
        && election.hands_over(claim).is_none()
        && pod.can_be_elected()
        && election.selector.matches(pod)
}

/// How many holders of other objects or clusters were granted before this one.
fn others_ahead(facts: &LockFacts, elected: &ElectedPod) -> usize {
    let holders = facts.record.iter().flat_map(|record| record.holders());
    let ahead = holders.take_while(|claim| claim.id() != elected.own.claim.id());
    ahead.filter(|claim| !facts.owns(claim) && claim.ending().is_none()).count()
}

fn request(facts: &LockFacts, pod: &Pod, goes_first: bool) -> Option<Arc<Request>> {
    let PodRef { namespace, name, uid } = &pod.id;
    let priority = if goes_first { i32::MAX } else { pod.priority };
    let mut request = facts.request(&(facts.new_id)(), name, priority)?;
    request.details.insert(detail::POD.into(), format_compact!("{namespace}/{name}"));
    request.details.insert(detail::POD_UID.into(), uid.clone());
    Some(Arc::new(request))
}
