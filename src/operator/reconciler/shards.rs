//! Ties the shards of one object together.
//!
//! Each shard is a tracked lock of its own, which is planned as an election. The object's own
//! tracked lock is their group: it balances them, and speaks for them in its status and Events.

use std::sync::Arc;
use std::time::Duration;

use compact_str::format_compact;
use itertools::Itertools;

use super::cluster_state::ClusterState;
use super::location::LockId;
use super::term::Term;
use super::tracked_lock::{GroupWork, LockWork, TrackedLock};
use crate::catalog::LockName;
use crate::lock::Instant;
use crate::operator::plan::{self, AcquiredState, Assignment, HolderChange, Plan, Spread};
use crate::operator::spec::LockKind;
use crate::operator::status::Failure;

/// How often a group looks whether an overdue node is back, since a renewal wakes no lock.
const NODE_CHECK: Duration = Duration::from_secs(2);

impl Term {
    /// Passes what a shard's step found on to its group.
    pub(super) fn report_to_group(
        &mut self,
        shard: &TrackedLock,
        notes: &mut Vec<HolderChange>,
        state: &ClusterState,
    ) {
        let name = LockName::new(&shard.spec.namespace, shard.spec.object_name());
        let Some((number, id)) = shard.spec.shard().zip(state.open.get(&name)) else { return };
        let group = state.tracked_locks.get(id).filter(|group| group.spec.uid == shard.spec.uid);
        let Some((group, work)) = group.zip(self.work.get_mut(id)) else { return };
        self.unbalanced.insert(*id);
        let backend = shard.location.as_ref().map_or("", |location| &location.name);
        for mut note in notes.drain(..) {
            work.reporting.transitions += u64::from(matches!(note, HolderChange::Granted { .. }));
            let (HolderChange::Granted { holder, .. } | HolderChange::Ended { holder, .. }) =
                &mut note;
            *holder = format_compact!("{holder} (shard {number})");
            work.reporting.note(note, &group.spec, backend);
            self.stale.insert(*id);
        }
    }

    /// Balances the groups in which something was planned. This follows all the steps of a round,
    /// so that a pod that replaces a dead one gets that pod's shards, and not those of healthy pods.
    pub(super) fn balance_groups(&mut self, state: &ClusterState) {
        for id in std::mem::take(&mut self.unbalanced) {
            let tracked = state.tracked_locks.get(&id);
            let Some((group, assignments)) = tracked.and_then(|group| self.balance(group, state))
            else {
                continue;
            };
            for (shard, assignment) in assignments {
                if let Some(work) = self.work.get_mut(&shard).and_then(|work| work.shard.as_mut()) {
                    work.assignment = assignment;
                    self.stale.insert(shard);
                }
            }
            if let Some(work) = self.work.get_mut(&id)
                && work.group.as_deref() != Some(&group)
            {
                work.group = Some(group.into());
                self.stale.insert(id);
            }
        }
    }

    /// Returns the group's new state, and the assignments that have changed. Returns `None` until
    /// every shard has reported, since a guess about one shard could stop the holder of another.
    fn balance(
        &self,
        group: &TrackedLock,
        state: &ClusterState,
    ) -> Option<(GroupWork, Vec<(LockId, Assignment)>)> {
        let LockKind::Elected(election) = &group.spec.kind else { return None };
        group.object().filter(|_| group.spec.has_shards())?;
        let shards = group.shards.iter().map(|id| self.work.get(id)?.shard.as_deref());
        let shards: Vec<_> = shards.collect::<Option<_>>()?;
        let reports: Vec<_> =
            shards.iter().map(|work| work.report.as_ref()).collect::<Option<_>>()?;
        let pods: Vec<_> =
            state.pods.candidates(&group.spec.namespace, &election.selector).collect();

        // While the list stays the same it is shared, so the shards can be compared by its address.
        let earlier = shards.first().map(|work| &work.assignment.candidates);
        let same = earlier.filter(|earlier| earlier.iter().eq(pods.iter().map(|pod| &pod.id)));
        let candidates =
            same.cloned().unwrap_or_else(|| pods.iter().map(|pod| pod.id.clone()).collect());
        let mut assignments = Vec::new();
        for (shard, pod) in plan::balance(&reports, &pods, &self.nodes).into_iter().enumerate() {
            let leaving = reports[shard].holder.as_ref().filter(|(holder, _)| Some(holder) != pod);
            let (old, ends) = (&shards[shard].assignment, leaving.map(|(_, token)| *token));
            if (old.pod.as_ref(), old.ends) != (pod, ends)
                || !Arc::ptr_eq(&old.candidates, &candidates)
            {
                let new = Assignment { pod: pod.cloned(), ends, candidates: candidates.clone() };
                assignments.push((group.shards[shard], new));
            }
        }

        let failure = shards.iter().enumerate().find_map(|(shard, work)| {
            let Failure { reason, message } = work.failure.clone()?;
            Some(Failure { reason, message: format!("shard {shard}: {message}") })
        });
        let overdue = pods.iter().filter_map(|pod| plan::overdue_node(pod, &self.nodes));
        let group = GroupWork {
            spread: Spread::of(&reports, !pods.is_empty()),
            failure,
            overdue_nodes: overdue.cloned().sorted().dedup().collect(),
        };
        Some((group, assignments))
    }
}

impl LockWork {
    /// Makes a group's own plan stand for its shards. Returns when to plan the group again.
    pub(super) fn speak_for_shards(&self, plan: &mut Plan, now: Instant) -> Option<Instant> {
        if plan.acquired_state != AcquiredState::Unavailable {
            let state = self.group.as_ref().map(|group| group.spread.acquired_state.clone());
            plan.acquired_state = state.unwrap_or_default();
        }
        // A node that nobody follows is forgotten. Its pods would then look healthy, and be given
        // back the shards that they lost for its silence.
        plan.nodes = self.group.as_ref()?.overdue_nodes.clone();
        (!plan.nodes.is_empty()).then(|| now + NODE_CHECK)
    }
}
