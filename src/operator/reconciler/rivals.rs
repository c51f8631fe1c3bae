//! Ordering the holders of objects that share a key.
//!
//! A release does that, since it comes only once its holder was told and has stopped. A claim that
//! ran out, or that the backend lost, frees the key with no such wait.

use super::Id;
use super::entry::version;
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
        sharers.find(|other| self.holds_up(*other, id, record, world))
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
        let Some(other) = world.entries.get(&rival) else { return false };
        if rival == id || other.binding != world.entries[&id].binding {
            return false;
        }
        let work = &self.work[&rival];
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
