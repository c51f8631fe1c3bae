//! What one shard's plan does beyond that of an election: it follows the shard's assignment, and
//! reports where the shard is.

use std::sync::Arc;

use super::assignment::{Assignment, ShardReport};
use super::decisions::Plan;
use super::elected_pod::{Disposition, ElectedPod};
use super::facts::LockFacts;
use super::memory::PlanMemory;
use crate::lock::Token;
use crate::operator::cause::Cause;
use crate::operator::pods::{Pod, PodRef};
use crate::operator::spec::Election;

/// Makes a healthy holder leave if the shard is assigned to another pod, and that pod can claim it.
/// Returns the healthy holder even then, since it has the shard until it is unmarked.
pub(super) fn hand_over(
    facts: &LockFacts,
    election: &Election,
    elected_pods: &mut [ElectedPod],
) -> Option<(PodRef, Token)> {
    let assignment = facts.assignment?;
    let holder = elected_pods
        .iter_mut()
        .find(|elected| elected.disposition == Disposition::Stays && elected.own.holds())?;
    let token = holder.own.claim.token()?;
    if assignment.ends == Some(token)
        && facts.may_join
        && facts.heartbeat().is_some()
        && assignment.pod.as_ref().is_some_and(|pod| facts.candidate(election, pod).is_some())
    {
        holder.disposition = Disposition::Leaves(Some(Cause::Rebalanced));
    }
    Some((holder.id.clone(), token))
}

/// The pods that may have a claim on the shard.
pub(super) fn eligible<'a>(
    facts: &LockFacts<'a>,
    election: &Election,
    assignment: &Assignment,
    elected_pods: &[ElectedPod],
) -> Vec<&'a Arc<Pod>> {
    let claimants = elected_pods.iter().filter(|elected| elected.disposition == Disposition::Stays);
    let claimants = claimants.map(|elected| &elected.id).filter(|_| assignment.pod.is_none());
    assignment
        .pod
        .iter()
        .chain(claimants)
        .filter_map(|pod| facts.candidate(election, pod))
        .collect()
}

/// Reports on the shard whose plan has just been made.
pub fn report(facts: &LockFacts, memory: &PlanMemory, plan: &Plan) -> ShardReport {
    // A pod that lost the shard through no fault of its own gets it back.
    let lapsed = memory.own_claims.iter().filter(|own| own.cause == Some(Cause::NotRenewed));
    let orphans = memory.orphans.pods().filter(|pod| memory.orphans.was_holder(pod));
    let (namespace, name) = (&facts.spec.namespace, &facts.spec.name);
    let unmarked = facts.pods.touched_by(namespace, name);
    let unmarked = unmarked.filter(|pod| pod.mark(name).is_some_and(|mark| mark.was_lost));
    let former = (lapsed.filter_map(|own| PodRef::of(&own.claim.request)))
        .chain(orphans.cloned())
        .chain(unmarked.map(|pod| pod.id.clone()));
    let held_by = facts.record.and_then(|record| record.holders().first());
    ShardReport {
        acquired_state: plan.acquired_state.clone(),
        holder: plan.shard_holder.clone(),
        preferred: plan.successors.iter().cloned().chain(former).collect(),
        held_by: held_by.map(|claim| claim.request.holder.clone()),
    }
}
