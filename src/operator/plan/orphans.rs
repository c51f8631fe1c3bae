//! Orphaned pods: those that may still act as the holder, but have no claim to keep others out.

use compact_str::CompactString;

use super::decisions::{Call, Plan};
use super::drain::Drain;
use super::facts::{LockFacts, ShownStatus};
use super::own_claim::OwnClaim;
use crate::lock::{Instant, Slot};
use crate::operator::cause::Cause;
use crate::operator::pods::{Marking, Pod, PodPresence, PodRef};
use crate::operator::spec::LockSpec;

/// A lock's orphaned pods. Each takes up a permit and its slot, until it is unmarked and has had time
/// to stop.
#[derive(Debug, Default)]
pub struct OrphanedPods {
    pods: Vec<OrphanedPod>,
    has_looked_back: bool,
    /// Until when a holder that this reconciler never saw may still be at work.
    unseen_until: Option<Instant>,
}

#[derive(Debug)]
struct OrphanedPod {
    pod: PodRef,
    was_holder: bool,
    /// The slot in which the pod may still be at work. `None` stands for any slot.
    slot: Option<Slot>,
    /// The id of the pod's vanished claim, while a write that marks the pod for it may be in
    /// flight.
    unfenced: Option<CompactString>,
    drain: Option<Drain>,
}

impl OrphanedPods {
    pub fn pods(&self) -> impl Iterator<Item = &PodRef> {
        self.pods.iter().map(|orphan| &orphan.pod)
    }

    /// Whether the lock is known to have no orphaned pods.
    pub fn are_ruled_out(&self) -> bool {
        self.has_looked_back && self.pods.is_empty() && !self.has_unseen()
    }

    /// Whether there may be one more orphaned pod, which no longer exists as an object.
    pub fn has_unseen(&self) -> bool {
        self.unseen_until.is_some()
    }

    /// Whether `pod` may be told that it has `slot`. No other pod may still be at work in that slot,
    /// and this one not in any other, since nothing would then wait for it to leave the other.
    pub fn leave_room_for(&self, pod: &PodRef, slot: Slot) -> bool {
        !self.has_unseen()
            && self
                .pods
                .iter()
                .all(|orphan| orphan.slot.is_some_and(|old| (old == slot) == (orphan.pod == *pod)))
    }

    /// Whether the pod lost its claim through no fault of its own.
    pub fn was_holder(&self, pod: &PodRef) -> bool {
        self.pods.iter().any(|orphan| orphan.was_holder && orphan.pod == *pod)
    }

    /// Makes an orphan of the pod whose grant has left the record, so that it is still unmarked and
    /// waited for.
    pub(super) fn outlive(&mut self, own: &OwnClaim) {
        let Some(pod) = PodRef::of(&own.claim.request) else { return };
        // If the pod was an orphan already, it may still be stopping its work for an earlier grant.
        // This claim's drain does not cover that, so the wait starts again.
        let earlier = self.pods.extract_if(.., |orphan| orphan.pod == pod).last();
        let slot = Some(own.claim.slot.unwrap_or(0));
        self.pods.push(OrphanedPod {
            pod,
            was_holder: matches!(own.cause, None | Some(Cause::NotRenewed)),
            slot: slot.filter(|_| earlier.as_ref().is_none_or(|earlier| earlier.slot == slot)),
            unfenced: own.drain.is_none().then(|| own.claim.id().into()),
            drain: own.drain.filter(|_| earlier.is_none()),
        });
    }

    /// Unmarks the pods that hold no claim, and forgets those that have had time to stop.
    pub fn clear(
        &mut self,
        facts: &LockFacts,
        holds: impl Fn(&PodRef) -> bool,
        keeps_marks: impl Fn(&PodRef) -> bool,
        plan: &mut Plan,
    ) {
        let name = &facts.spec.name;
        let is_entitled = |pod: &Pod| holds(&pod.id) || keeps_marks(&pod.id);
        for pod in facts.unmark_others(Cause::Lost, is_entitled, plan) {
            let mark = pod.mark(name);
            let slot = mark.and_then(|mark| mark.slot);
            self.remember(&pod.id, mark.is_some_and(|mark| mark.condition), slot);
        }
        if !std::mem::replace(&mut self.has_looked_back, true) {
            self.look_back(facts, &holds);
        }
        self.unseen_until.take_if(|until| plan.reached(*until, facts.now));
        // An orphan with a new grant is forgotten only once it is marked. If that grant ended
        // before the mark, it would be released with no wait, while the pod's earlier work went on.
        let is_marked =
            |id: &_| matches!(facts.pods.find(id), PodPresence::Here(p) if p.is_marked(name));
        let is_covered = |id: &PodRef| holds(id) && is_marked(id);
        self.pods.retain_mut(|orphan| !is_covered(&orphan.pod) && !orphan.has_stopped(facts, plan));
    }

    /// Finds the pods that may still be stopping, when the lock is first planned. An earlier
    /// reconciler may have quit while it waited for one, or before it began to wait.
    fn look_back(&mut self, facts: &LockFacts, holds: impl Fn(&PodRef) -> bool) {
        let LockSpec { namespace, name, lease, permits, .. } = facts.spec;
        let touched = || facts.pods.touched_by(namespace, name);
        // If marked holders fill all the permits, the reconciler that marked the last of them had
        // already waited for every other pod.
        if touched().filter(|pod| pod.is_marked(name) && holds(&pod.id)).count()
            >= *permits as usize
        {
            return;
        }
        let since = facts.now - *lease;
        let recent = touched().filter(|pod| since < pod.marks_seen || pod.grace_end.is_some());
        for pod in recent.chain(facts.pods.departed_from(namespace, name, since)) {
            self.remember(&pod.id, pod.mark(name).is_some_and(|mark| mark.was_lost), None);
        }
        // The status shows a holder, but no pod does. That pod may have been force-deleted while no
        // replica ran, and its claim may have run out.
        let is_shown = matches!(facts.shown, ShownStatus::Acquired(_));
        if is_shown && self.pods.is_empty() && !touched().any(|pod| pod.is_marked(name)) {
            self.unseen_until = Some(facts.now + *lease);
        }
    }

    fn remember(&mut self, pod: &PodRef, was_holder: bool, slot: Option<Slot>) {
        if !self.pods().any(|known| known == pod) {
            self.pods.push(OrphanedPod {
                pod: pod.clone(),
                was_holder,
                slot,
                unfenced: None,
                drain: None,
            });
        }
    }
}

impl OrphanedPod {
    fn has_stopped(&mut self, facts: &LockFacts, plan: &mut Plan) -> bool {
        let (name, presence) = (&facts.spec.name, facts.pods.find(&self.pod));
        if let PodPresence::Here(pod) = presence {
            let fence = pod.mark(name).and_then(|mark| mark.ended_claim.as_ref());
            // A marked pod needs no separate fence. Unmarking it changes its version, which is
            // enough to make a late mark fail.
            self.unfenced.take_if(|claim| pod.is_marked(name) || fence == Some(claim));
            // Wait for the marks to go only if they are ours. Another object that has taken the
            // lock's name may keep the pod marked for good.
            if pod.is_marked(name) && facts.owns_name {
                self.drain = None;
                return false;
            }
            if self.unfenced.is_some() {
                let cause = if self.was_holder { Cause::Lost } else { Cause::Released };
                let clear = Marking::Clear { claim: self.unfenced.clone(), cause };
                plan.calls.push(Call::Mark(pod.clone(), clear));
                return false;
            }
        }
        let drain = self.drain.get_or_insert(Drain::begin(facts.now, facts.spec.lease));
        plan.reached(drain.end(presence, facts.now), facts.now)
    }
}
