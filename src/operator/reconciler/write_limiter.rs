//! Limits how many requests the reconciler has at the API server at once, and their rate.
//!
//! When there is no room, the lock is queued and not the write. The lock is planned afresh when its
//! turn comes, so no write waits in a queue while the facts behind it grow stale. Namespaces take
//! turns, so that one with thousands of locks to mark does not delay the elections of another.

use std::collections::HashSet;
use std::time::Duration;

use compact_str::CompactString;

use super::location::LockId;
use crate::engine::fair_queue::FairQueue;
use crate::lock::Instant;

const IN_FLIGHT: usize = 32;
/// Status writes and Events together are limited to 100 a second, after a burst of 200.
const SPACING: Duration = Duration::from_millis(10);
const BURST: Duration = Duration::from_secs(2);

/// Each class of write has its own queue and limit, so that a flood of one delays no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteClass {
    Unmark,
    Mark,
    /// Status that a holder acts on. It counts towards the rate, but does not wait for it.
    Urgent,
    /// Other status, and Events.
    Routine,
}

#[derive(Default)]
pub struct WriteLimiter {
    queues: [WriteQueue; 4],
    /// When the writes so far would have ended, at the steady rate.
    paid_until: Instant,
}

#[derive(Default)]
struct WriteQueue {
    in_flight: usize,
    order: FairQueue<CompactString, LockId>,
    waiting: HashSet<LockId>,
}

impl WriteLimiter {
    pub const ALL: [WriteClass; 4] =
        [WriteClass::Unmark, WriteClass::Urgent, WriteClass::Mark, WriteClass::Routine];

    /// Lets one write through, or else queues its lock and returns false. `turn` is the class for
    /// which [`WriteLimiter::call_next`] has just returned this lock, if any.
    pub fn enter(
        &mut self,
        class: WriteClass,
        (namespace, id): (&str, LockId),
        turn: Option<WriteClass>,
        now: Instant,
    ) -> bool {
        let is_next = turn == Some(class) || self.queues[class as usize].order.is_empty();
        let enters = is_next && self.has_room(class, now);
        if enters {
            self.admit(class, now);
        } else if self.queues[class as usize].waiting.insert(id) {
            self.queues[class as usize].order.push(namespace.into(), id);
        }
        enters
    }

    /// Lets an Event through if there is room, and no routine status write is waiting.
    pub fn enter_last(&mut self, now: Instant) -> bool {
        let class = WriteClass::Routine;
        let enters = self.queues[class as usize].order.is_empty() && self.has_room(class, now);
        if enters {
            self.admit(class, now);
        }
        enters
    }

    pub fn leave(&mut self, class: WriteClass) {
        self.queues[class as usize].in_flight -= 1;
    }

    /// The lock whose turn it is, if there is room for it.
    pub fn call_next(&mut self, class: WriteClass, now: Instant) -> Option<LockId> {
        let has_room = self.has_room(class, now);
        let queue = &mut self.queues[class as usize];
        let id = has_room.then(|| queue.order.pop())??;
        queue.waiting.remove(&id);
        Some(id)
    }

    /// When the rate next lets a write through, if that is what stops one now.
    pub fn opens_at(&self, now: Instant) -> Option<Instant> {
        (self.paid_until > now + BURST).then(|| self.paid_until - BURST)
    }

    fn has_room(&self, class: WriteClass, now: Instant) -> bool {
        self.queues[class as usize].in_flight < IN_FLIGHT
            && (class != WriteClass::Routine || self.opens_at(now).is_none())
    }

    fn admit(&mut self, class: WriteClass, now: Instant) {
        self.queues[class as usize].in_flight += 1;
        if matches!(class, WriteClass::Urgent | WriteClass::Routine) {
            self.paid_until = (self.paid_until.max(now) + SPACING).min(now + BURST + SPACING);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routine_writes_keep_to_the_rate_and_urgent_ones_pass() {
        let (mut limiter, now) = (WriteLimiter::default(), Instant(Duration::from_secs(100)));
        let mut sent = 0;
        while limiter.enter(WriteClass::Routine, ("a", sent), None, now) {
            limiter.leave(WriteClass::Routine);
            sent += 1;
        }
        assert_eq!(sent, 201);
        assert!(limiter.enter(WriteClass::Urgent, ("a", 0), None, now));
        assert_eq!(limiter.call_next(WriteClass::Routine, now), None);
        let later = limiter.opens_at(now).unwrap();
        assert!(!limiter.enter_last(later));
        assert_eq!(limiter.call_next(WriteClass::Routine, later), Some(sent));
    }

    #[test]
    fn a_mark_waits_behind_one_of_another_namespace_and_not_behind_all() {
        let (mut limiter, now) = (WriteLimiter::default(), Instant::default());
        for id in 0..1000 {
            limiter.enter(WriteClass::Mark, ("busy", id), None, now);
        }
        assert!(!limiter.enter(WriteClass::Mark, ("quiet", 1000), None, now));
        limiter.leave(WriteClass::Mark);
        let called = [(); 2].map(|()| limiter.call_next(WriteClass::Mark, now));
        assert_eq!(called, [Some(IN_FLIGHT as LockId), Some(1000)]);
    }
}
