//! Replaces an elected pod whose node has stopped renewing its Lease, sooner than Kubernetes would.

use std::time::Duration;

use compact_str::CompactString;
use itertools::Itertools;

use super::decisions::Plan;
use super::elected_pod::{Disposition, ElectedPod};
use super::facts::LockFacts;
use crate::client::DEFAULT_LEASE;
use crate::operator::cause::Cause;
use crate::operator::pods::{Pod, PodPresence};
use crate::operator::spec::Election;

/// The wait between unmarking a pod on a silent node and marking its successor. A dead pod needs no
/// wait, and no wait helps a pod that is cut off and cannot see its marks. This wait is for a pod
/// that is alive and watching its marks while only its kubelet is down.
pub(super) const SHORT_DRAIN: Duration = Duration::from_secs(4);
/// How many nodes of standby pods are followed, starting with those of the best candidates. A
/// holder's node and an overdue node are followed without being counted.
const STANDBY_NODES: usize = 3;
/// Bounds the reads that one election causes when every node is overdue.
const MOST_OVERDUE_NODES: usize = 16;

/// Makes each holder on a silent node leave, if a standby pod on a live node can replace it. Also
/// lists in `plan` the nodes whose Leases must be followed.
pub(super) fn depose(
    facts: &LockFacts,
    election: &Election,
    elected_pods: &mut [ElectedPod],
    plan: &mut Plan,
) {
    // A lease above the default means that the user prefers waiting to an early failover. Such a
    // holder stays until Kubernetes itself reports that the pod is not ready.
    if facts.closing.is_some() || facts.spec.lease > DEFAULT_LEASE {
        return;
    }
    let standbys = standby_nodes(facts, election, elected_pods);
    let placed = elected_pods.iter().filter_map(|elected| elected.pod.last_seen()?.node.as_ref());
    plan.nodes = placed.chain(standbys.iter().copied()).cloned().sorted().dedup().collect();
    if standbys.is_empty() || plan.nodes.len() == 1 {
        return plan.nodes.clear();
    }
    if !facts.may_join || facts.heartbeat().is_none() {
        return;
    }

    let is_leaving = |elected: &&ElectedPod| {
        elected.own.holds() && matches!(elected.disposition, Disposition::Leaves(_))
    };
    let mut leaving = elected_pods.iter().filter(is_leaving).count();
    for elected in elected_pods
        .iter_mut()
        .filter(|elected| elected.disposition == Disposition::Stays && elected.own.holds())
    {
        let PodPresence::Here(pod) = elected.pod else { continue };
        let Some(node) = &pod.node else { continue };
        let live = standbys.iter().filter(|by| facts.nodes.is_silent_beside(node, by, facts.now));
        if live.count() > leaving && elected.own.claim.request.lease <= DEFAULT_LEASE {
            elected.disposition = Disposition::Leaves(Some(Cause::NodeSilent));
            leaving += 1;
        }
    }
}

/// The nodes of the best standby pods, far enough down the list to find some that can outlive the
/// holders' nodes.
fn standby_nodes<'a>(
    facts: &LockFacts<'a>,
    election: &'a Election,
    elected_pods: &[ElectedPod],
) -> Vec<&'a CompactString> {
    let is_standby = |pod: &Pod| !elected_pods.iter().any(|p| p.id == pod.id && p.is_taken());
    let holders = elected_pods.iter().filter(|elected| elected.own.holds());
    let of_holders: Vec<_> = holders.filter_map(|p| p.pod.last_seen()?.node.as_ref()).collect();
    let candidates = facts.candidates(election);
    let (mut nodes, mut on_time, mut overdue) = (Vec::new(), 0, 0);
    for node in candidates.filter(|pod| is_standby(pod)).filter_map(|p| p.node.as_ref()).unique() {
        nodes.push(node);
        if facts.nodes.is_overdue(node) {
            overdue += 1;
        } else if !of_holders.contains(&node) {
            on_time += 1;
        }
        if on_time == STANDBY_NODES || overdue == MOST_OVERDUE_NODES {
            break;
        }
    }
    nodes
}

/// Whether the holder was unmarked for its node's silence, and the node has not come back.
pub(super) fn is_presumed_dead(facts: &LockFacts, pod: PodPresence, cause: Option<Cause>) -> bool {
    let node = pod.last_seen().and_then(|pod| pod.node.as_ref());
    cause == Some(Cause::NodeSilent) && node.is_some_and(|node| facts.nodes.is_silent(node))
}
