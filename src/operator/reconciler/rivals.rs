//! Ordering the holders of objects that share a key.
//!
//! A release does that, since it comes only once its holder was told and has stopped. A claim that
//! ran out, or that the backend lost, frees the key with no such wait.

use super::Id;
use super::entry::{Entry, version};
use super::term::Term;
use super::world::World;
use crate::lock::{Claim, Record};
use crate::operator::spec::Way;
use crate::operator::topics::Topic;

impl Term {
    /// Another object with this one's key, whose holder may be at work with no claim in `record`.
    pub(super) fn find_rival(&self, id: Id, record: &Record, world: &World) -> Option<Id> {
        let binding = world.entries[&id].binding.as_ref()?;
        let mut sharers = self.interested.get(Topic::key(&binding.key)).copied();
        sharers.find(|other| *other != id && self.holds_up(*other, id, record, world))
    }

    /// The locks that waited for a rival, and need do so no longer.
    pub(super) fn freed_by_rivals(&self, world: &World) -> Vec<Id> {
        let is_freed = |(id, rival): &(&Id, &Id)| {
            let record = self.work[id].record.as_deref();
            !record.is_some_and(|record| self.holds_up(**rival, **id, record, world))
        };
        self.held_up.iter().filter(is_freed).map(|(id, _)| *id).collect()
    }

    fn holds_up(&self, rival: Id, id: Id, record: &Record, world: &World) -> bool {
        let (Some(other), Some(work)) = (world.entries.get(&rival), self.work.get(&rival)) else {
            return false;
        };
        let (own, unread) = (&world.entries[&id], Record::default());
        let record = if other.binding == own.binding {
            record
        } else if may_share_storage(own, other) {
            work.record.as_deref().unwrap_or(&unread)
        } else {
            return false;
        };
        match (&other.spec.way, other.object()) {
            (Way::Named(_), Some(object)) => {
                let offered = work.offer.filter(|(on, _)| *on == version(object));
                let token = offered.map(|(_, token)| token).or(object.status.fencing_token);
                token.is_some() && record.find(&other.spec.uid).and_then(Claim::token) != token
            }
            (Way::Elected(_), _) => work.memory.may_outlast(record),
            _ => false,
        }
    }
}

/// Two backends can name one storage. That guess must not let one namespace delay another.
fn may_share_storage(a: &Entry, b: &Entry) -> bool {
    let [key_a, key_b] = [a, b].map(|entry| entry.binding.as_ref().map(|binding| &binding.key));
    key_a == key_b && a.spec.namespace == b.spec.namespace
}
