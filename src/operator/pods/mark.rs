//! The label, annotation and condition that tell a pod that it holds a lock.

use compact_str::CompactString;

use crate::lock::{Slot, Token, WallTime};
use crate::operator::cause::Cause;

pub(super) const HELD: &str = "held.dlock.dev/";
pub(super) const SLOT: &str = "slot.dlock.dev/";
pub(super) const TOKEN: &str = "token.dlock.dev/";
/// A ReplicaSet deletes the pod with the highest cost last, so that a rollout moves the lock once.
pub(super) const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
pub(super) const CLAIM: &str = "Claim ";

/// One lock's label, annotation and condition on one pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub lock: CompactString,
    /// Whether the label says `true`, if it is there.
    pub label: Option<bool>,
    /// The token in the annotation, if there is one. It is 0 if the annotation is not a number.
    pub token: Option<Token>,
    /// The slot in the slot label, if there is one. It is the highest slot if that is not a number.
    pub slot: Option<Slot>,
    pub condition: bool,
    /// The claim that the pod was last unmarked for. It is never marked for that claim again.
    pub ended_claim: Option<CompactString>,
    /// Whether it was unmarked through no fault of its own.
    pub was_lost: bool,
    /// When the pod was unmarked, by the writer's clock. This only serves to tell one unmarking
    /// apart from another.
    pub unmarked_at: WallTime,
}

impl Mark {
    /// Whether a label, the annotation or the condition says that the pod holds the lock.
    pub fn is_set(&self) -> bool {
        self.label.is_some() || self.slot.is_some() || self.token.is_some() || self.condition
    }

    /// Whether the labels, the annotation and the condition all say that the pod holds with this
    /// token and slot.
    pub fn shows(&self, token: Token, slot: Option<Slot>) -> bool {
        self.label == Some(true) && self.token == Some(token) && self.slot == slot && self.condition
    }

    pub(super) fn read_false_condition(&mut self, reason: &str, message: &str, at: WallTime) {
        let claim = message.strip_prefix(CLAIM).and_then(|rest| rest.split(' ').next());
        self.ended_claim = claim.map(Into::into);
        self.was_lost = Cause::OUTAGES.map(Cause::name).contains(&reason);
        self.unmarked_at = at;
    }
}
