//! Decides which pod should hold each of a lock's shards, and sums them up for the status.
//!
//! Safety does not depend on this. Each shard is an election of its own, and an assignment only
//! tells it whom to elect.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use compact_str::CompactString;

use super::assignment::ShardReport;
use super::decisions::AcquiredState;
use crate::lock::shards::assign;
use crate::operator::nodes::Nodes;
use crate::operator::pods::{Pod, PodRef};

/// The pod's node, if it has missed a renewal.
pub fn overdue_node<'a>(pod: &'a Pod, nodes: &Nodes) -> Option<&'a CompactString> {
    pod.node.as_ref().filter(|node| nodes.is_overdue(node))
}

/// Returns the pod that should hold each shard, if there is one.
pub fn balance<'a>(
    shards: &[&'a ShardReport],
    candidates: &[&'a Arc<Pod>],
    nodes: &Nodes,
) -> Vec<Option<&'a PodRef>> {
    // Pods on a dead node stay Ready for a while, so one on an overdue node gets no more shards
    // unless there is no other.
    let mut members = candidates.to_vec();
    if members.iter().any(|pod| overdue_node(pod, nodes).is_none()) {
        members.retain(|pod| overdue_node(pod, nodes).is_none());
    }
    let indexes: HashMap<_, _> =
        members.iter().enumerate().map(|(index, pod)| (&*pod.id.uid, index)).collect();
    let index_of = |pod: &PodRef| indexes.get(&*pod.uid).copied();

    // A holder that is no member may yet recover, and keeps its shards until their own plans say
    // otherwise. Leaving out both the pod and its shards keeps the rest as even as they were.
    let (mut assigned, mut movable, mut owners) = (Vec::new(), Vec::new(), Vec::new());
    for (shard, report) in shards.iter().enumerate() {
        let holder = report.holder.as_ref().map(|(pod, _)| pod);
        assigned.push(holder);
        if holder.is_none_or(|pod| index_of(pod).is_some()) {
            movable.push(shard);
            owners.push(holder.into_iter().chain(&report.preferred).find_map(index_of));
        }
    }
    if !members.is_empty() {
        for (shard, member) in movable.into_iter().zip(assign(&owners, members.len())) {
            assigned[shard] = Some(&members[member].id);
        }
    }
    assigned
}

/// How a lock's shards are spread now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spread {
    pub total: usize,
    /// How many shards each pod is marked for.
    pub by_pod: BTreeMap<CompactString, usize>,
    /// The first shard that no pod is marked for, and the name of its holder if it has one.
    pub first_unmarked: Option<(usize, Option<CompactString>)>,
    pub acquired_state: AcquiredState,
}

impl Spread {
    pub fn of(shards: &[&ShardReport], has_candidates: bool) -> Self {
        let mut spread = Self { total: shards.len(), ..Self::default() };
        for (shard, report) in shards.iter().enumerate() {
            if let (AcquiredState::Acquired(_), Some((pod, _))) =
                (&report.acquired_state, &report.holder)
            {
                *spread.by_pod.entry(pod.name.clone()).or_default() += 1;
            } else if spread.first_unmarked.is_none() {
                spread.first_unmarked = Some((shard, report.held_by.clone()));
            }
        }
        spread.acquired_state = match shards.first().map(|report| &report.acquired_state) {
            _ if spread.held() > 0 => AcquiredState::Acquired(None),
            Some(AcquiredState::NoCandidates) if has_candidates => AcquiredState::Waiting,
            Some(AcquiredState::Acquired(_)) | None => AcquiredState::Waiting,
            Some(state) => state.clone(),
        };
        spread
    }

    /// How many shards have a marked pod.
    pub fn held(&self) -> usize {
        self.by_pod.values().sum()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::scenario::pod_ref;
    use super::*;
    use crate::lock::Instant;
    use crate::operator::nodes::NodeRenewal;

    /// Each letter is a pod, on a node of the same name. In `shards`, a small letter holds, a
    /// capital is only preferred, and a dash is nobody.
    fn balanced(shards: &str, candidates: &str, overdue: &str) -> String {
        let id = |letter: char| pod_ref(&letter.to_lowercase().to_string());
        let report = |letter: char| ShardReport {
            holder: letter.is_lowercase().then(|| (id(letter), 1)),
            preferred: letter.is_uppercase().then(|| id(letter)).into_iter().collect(),
            ..ShardReport::default()
        };
        let pod = |letter| Pod { id: id(letter), node: Some(id(letter).name), ..Pod::default() };
        let reports: Vec<_> = shards.chars().map(report).collect();
        let pods: Vec<_> = candidates.chars().map(pod).map(Arc::new).collect();
        let mut nodes = Nodes::default();
        let renewal = Some(NodeRenewal { version: 1, period: Duration::from_secs(10) });
        for node in overdue.chars().map(String::from) {
            for now in [Instant::default(), Instant(Duration::from_secs(20))] {
                nodes.observe(&node, renewal, Some(now), now);
            }
        }
        let assigned = balance(&Vec::from_iter(&reports), &Vec::from_iter(&pods), &nodes);
        assigned.into_iter().map(|pod| pod.map_or("-", |pod| pod.name.as_str())).collect()
    }

    #[test]
    fn a_holder_in_doubt_keeps_its_shards_and_gets_no_more() {
        assert_eq!(balanced("aabbcc", "ab", ""), "aabbcc");
        assert_eq!(balanced("aabbcc", "abc", "c"), "aabbcc");
        assert_eq!(balanced("aabbC-", "abc", "c"), "aabbab");
        assert_eq!(balanced("aabb--", "abc", "abc"), "aabbcc");
        assert_eq!(balanced("a-", "", ""), "a-");
    }

    #[test]
    fn shards_return_to_their_pods_after_an_outage() {
        assert_eq!(balanced("CBACBA", "abc", ""), "cbacba");
    }
}
