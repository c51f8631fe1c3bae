//! Limits on what is asked of the API server at once.
//!
//! A lock that finds its gate shut is planned afresh when there is room, so no write waits in a
//! queue while the facts behind it grow stale.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::Id;
use crate::lock::Instant;

const IN_FLIGHT: usize = 32;
/// Status and Events together: 100 a second, after a burst of 200.
const SPACING: Duration = Duration::from_millis(10);
const BURST: Duration = Duration::from_secs(2);

/// Each kind of write has its own, so that a flood of one delays no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Unmark,
    Mark,
    /// Status that a holder acts on. It counts towards the rate, but does not wait for it.
    Urgent,
    /// Other status, and Events.
    Routine,
}

#[derive(Default)]
pub struct Gates {
    queues: [Queue; 4],
    /// When the writes so far would have ended, at the steady rate.
    paid_until: Instant,
}

#[derive(Default)]
struct Queue {
    in_flight: usize,
    order: VecDeque<Id>,
    waiting: HashSet<Id>,
}

impl Gates {
    pub const ALL: [Gate; 4] = [Gate::Unmark, Gate::Urgent, Gate::Mark, Gate::Routine];

    /// Lets one write through, or puts its lock in the queue. `turn` is the gate that has just
    /// called that lock.
    pub fn enter(&mut self, gate: Gate, id: Id, turn: Option<Gate>, now: Instant) -> bool {
        let is_next = turn == Some(gate) || self.queues[gate as usize].order.is_empty();
        let enters = is_next && self.has_room(gate, now);
        if enters {
            self.admit(gate, now);
        } else if self.queues[gate as usize].waiting.insert(id) {
            self.queues[gate as usize].order.push_back(id);
        }
        enters
    }

    /// Lets an Event through, if no status is waiting.
    pub fn enter_last(&mut self, now: Instant) -> bool {
        let gate = Gate::Routine;
        let enters = self.queues[gate as usize].order.is_empty() && self.has_room(gate, now);
        if enters {
            self.admit(gate, now);
        }
        enters
    }

    pub fn leave(&mut self, gate: Gate) {
        self.queues[gate as usize].in_flight -= 1;
    }

    /// The lock whose turn it is, if there is room for it.
    pub fn call_next(&mut self, gate: Gate, now: Instant) -> Option<Id> {
        let has_room = self.has_room(gate, now);
        let queue = &mut self.queues[gate as usize];
        let id = queue.order.pop_front_if(|_| has_room)?;
        queue.waiting.remove(&id);
        Some(id)
    }

    /// When the rate next lets a write through, if that is what stops one now.
    pub fn opens_at(&self, now: Instant) -> Option<Instant> {
        (self.paid_until > now + BURST).then(|| self.paid_until - BURST)
    }

    fn has_room(&self, gate: Gate, now: Instant) -> bool {
        self.queues[gate as usize].in_flight < IN_FLIGHT
            && (gate != Gate::Routine || self.opens_at(now).is_none())
    }

    fn admit(&mut self, gate: Gate, now: Instant) {
        self.queues[gate as usize].in_flight += 1;
        if matches!(gate, Gate::Urgent | Gate::Routine) {
            self.paid_until = (self.paid_until.max(now) + SPACING).min(now + BURST + SPACING);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routine_writes_keep_to_the_rate_and_urgent_ones_pass() {
        let (mut gates, now) = (Gates::default(), Instant(Duration::from_secs(100)));
        let mut sent = 0;
        while gates.enter(Gate::Routine, sent, None, now) {
            gates.leave(Gate::Routine);
            sent += 1;
        }
        assert_eq!(sent, 201);
        assert!(gates.enter(Gate::Urgent, 0, None, now));
        assert_eq!(gates.call_next(Gate::Routine, now), None);
        let later = gates.opens_at(now).unwrap();
        assert!(!gates.enter_last(later));
        assert_eq!(gates.call_next(Gate::Routine, later), Some(sent));
    }
}
