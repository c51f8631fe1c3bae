//! Keeps the holders of different objects that share a key from working at the same time.
//!
//! Normally the queue does that, because a claim is released only after its holder was told and has
//! stopped. But a claim that expires, or that the backend loses, frees the key with no such wait.
//! The next object's grant must then be held back.

use super::cluster_state::ClusterState;
use super::location::LockId;
use super::term::Term;
use super::tracked_lock::{TrackedLock, version};
use crate::lock::{Claim, Record};
use crate::operator::spec::LockKind;
use crate::operator::topics::Topic;

impl Term {
    /// Finds another object with the same key, whose holder may still be at work although it has no
    /// grant in `record`.
    pub(super) fn find_conflict(
        &self,
        id: LockId,
        record: &Record,
        state: &ClusterState,
    ) -> Option<LockId> {
        let location = state.tracked_locks[&id].location.as_ref()?;
        let mut sharers = self.interested.get(Topic::key(&location.key)).copied();
        sharers.find(|other| *other != id && self.holds_up(*other, id, record, state))
    }

    /// The locks that were waiting for a conflicting lock, and can stop waiting.
    pub(super) fn freed_by_conflicts(&self, state: &ClusterState) -> Vec<LockId> {
        let is_freed = |(id, conflicting_lock): &(&LockId, &LockId)| {
            let record = self.work[id].record.as_deref();
            !record.is_some_and(|record| self.holds_up(**conflicting_lock, **id, record, state))
        };
        self.held_up.iter().filter(is_freed).map(|(id, _)| *id).collect()
    }

    fn holds_up(
        &self,
        conflicting_lock: LockId,
        id: LockId,
        record: &Record,
        state: &ClusterState,
    ) -> bool {
        let (Some(other), Some(work)) =
            (state.tracked_locks.get(&conflicting_lock), self.work.get(&conflicting_lock))
        else {
            return false;
        };
        let (own, unread) = (&state.tracked_locks[&id], Record::default());
        let record = if other.location == own.location {
            record
        } else if may_share_storage(own, other) {
            work.record.as_deref().unwrap_or(&unread)
        } else {
            return false;
        };
        match (&other.spec.kind, other.object()) {
            (LockKind::Named(_), Some(object)) => {
                let offered = work.offer.filter(|(on, _)| *on == version(object));
                let token = offered.map(|(_, token)| token).or(object.status.fencing_token);
                token.is_some() && record.find(&other.spec.uid).and_then(Claim::token) != token
            }
            (LockKind::Elected(_), _) => work.memory.may_outlast(record),
            _ => false,
        }
    }
}

/// Whether two locks on different backends may be the same lock, since two backends can name one
/// storage. This is only a guess, so it applies within a namespace, and cannot let one namespace
/// delay another.
fn may_share_storage(a: &TrackedLock, b: &TrackedLock) -> bool {
    let [key_a, key_b] =
        [a, b].map(|tracked| tracked.location.as_ref().map(|location| &location.key));
    key_a == key_b && a.spec.namespace == b.spec.namespace
}
