//! Plans for locks that are claimed through the API. Their holders renew their own claims, so the
//! marks on pods only reflect the record.

use std::sync::Arc;
use std::time::Duration;

use super::decisions::{AcquiredState, Call, Plan};
use super::facts::{Liveness, LockFacts};
use super::memory::PlanMemory;
use super::own_claim::OwnClaim;
use crate::lock::{Claim, Ending, Slot, Token};
use crate::operator::cause::Cause;
use crate::operator::pods::{Marking, Pod, PodPresence, PodRef};

/// However fast the lock changes hands, its marks move no more often than this.
const MARK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn plan(facts: &LockFacts, memory: &mut PlanMemory, plan: &mut Plan) {
    let is_open = facts.closing.is_none() && facts.liveness != Liveness::Lapsed;
    let mut serving: Vec<(&Arc<Pod>, Token, Option<Slot>)> = Vec::new();
    for own in &mut memory.own_claims {
        let id = PodRef::of(&own.claim.request);
        let pod = id.map_or(PodPresence::Unknown, |id| facts.pods.find(&id));
        match own.claim.ending() {
            Some(Ending::KeptUntil(_)) => continue,
            Some(Ending::Revoked(_)) => drop(own.cause.get_or_insert(Cause::Revoked)),
            None => {}
        }
        if pod.last_seen().is_some_and(|pod| has_outlived_its_process(own, pod)) {
            own.cause = Some(Cause::PodStopped);
            plan.hidden.push(own.claim.id().into());
            plan.calls.push(own.release());
        } else if let Some(holding) = own.claim.holding.as_ref().filter(|h| h.ending.is_none()) {
            // When the lock is deleted, a waiter is revoked once it is granted. Releasing it
            // earlier would be unsafe, because it may learn of its grant at any moment.
            if facts.closing == Some(Cause::LockDeleted) {
                plan.calls.push(Call::Revoke(own.claim.request.holder.clone(), Cause::LockDeleted));
            } else if leads_without_application(facts, pod, plan) {
                own.cause = Some(Cause::ApplicationDown);
                plan.calls
                    .push(Call::Revoke(own.claim.request.holder.clone(), Cause::ApplicationDown));
            }
            if let (PodPresence::Here(pod), token) = (pod, holding.token)
                && is_open
                && holding.ready
                && !serving.iter().any(|(other, ..)| *other == pod)
            {
                serving.push((pod, token, own.claim.slot));
            }
        } else if let (PodPresence::Here(pod), Some(record)) = (pod, facts.record)
            && let Some(holder) =
                record.holders().first().filter(|_| is_injected(facts, pod) && !own.holds())
            && !std::mem::replace(&mut own.was_notified, true)
        {
            plan.waiting.push((pod.id.clone(), holder.request.holder.clone()));
        }
    }
    plan.acquired_state = match facts.record {
        Some(record) if is_open && record.holders().len() > hidden_holders(memory, plan) => {
            AcquiredState::Acquired(None)
        }
        Some(_) if is_open => AcquiredState::Free,
        _ => AcquiredState::Unavailable,
    };

    let serves = |pod: &Pod| serving.iter().any(|(holder, ..)| holder.id == pod.id);
    if !facts.unmark_others(Cause::Released, serves, plan).is_empty() {
        return;
    }
    serving.retain(|(pod, token, slot)| {
        !pod.mark(&facts.spec.name).is_some_and(|mark| mark.shows(*token, *slot))
    });
    if serving.is_empty() {
        return;
    }
    let rests = |(at, _): &(_, _)| !plan.reached(*at + MARK_INTERVAL, facts.now);
    let round = memory.marking.take().filter(rests);
    let round = round.unwrap_or_else(|| (facts.now, serving.iter().map(|held| held.1).collect()));
    let due = serving.into_iter().filter(|(_, token, _)| round.1.contains(token));
    plan.calls
        .extend(due.map(|(pod, token, slot)| Call::Mark(pod.clone(), Marking::Set(token, slot))));
    memory.marking = Some(round);
}

fn is_injected(facts: &LockFacts, pod: &Pod) -> bool {
    pod.is_injected && pod.claims_lock.as_ref() == Some(&facts.spec.name)
}

/// Whether the holder is an injected sidecar whose application has been down for a lease, while
/// some waiter's application is not known to be down.
fn leads_without_application(facts: &LockFacts, holder: PodPresence, plan: &mut Plan) -> bool {
    let down_since = |pod: PodPresence| {
        pod.last_seen().filter(|pod| is_injected(facts, pod))?.application_down_since
    };
    let runs = |waiter: &Claim| {
        PodRef::of(&waiter.request).is_none_or(|id| down_since(facts.pods.find(&id)).is_none())
    };
    down_since(holder).is_some_and(|since| plan.reached(since + facts.spec.lease, facts.now))
        && facts.record.is_some_and(|record| record.waiters().iter().any(runs))
}

fn hidden_holders(memory: &PlanMemory, plan: &Plan) -> usize {
    let hidden = |own: &&OwnClaim| plan.hidden.iter().any(|id| id == own.claim.id());
    memory.own_claims.iter().filter(|own| own.holds()).filter(hidden).count()
}

/// Whether the process that made this claim has exited, so that the claim can be released.
///
/// Pod status lags, so a container that it shows as dead may already have restarted and made this
/// claim. Unless the pod has stopped for good, the claim must therefore predate an exit of every
/// container by two measures: the order in which this replica saw them, and their timestamps.
fn has_outlived_its_process(own: &mut OwnClaim, pod: &Pod) -> bool {
    let exits = own.exits.get_or_insert_with(|| pod.containers.iter().map(|c| c.exits).collect());
    let claimed_by = own.first_seen.1;
    let each_has_exited = pod.containers.iter().zip(exits).all(|(container, before)| {
        container.exits > *before && container.last_exit.is_some_and(|exit| claimed_by < exit)
    });
    pod.has_stopped_for_good() || !pod.containers.is_empty() && each_has_exited
}
