//! Giving each holder of a semaphore a number that no other holder has.
//!
//! Slots are given out in order of position. An admitted entry gets the lowest slot that no entry
//! ahead of it has, and only once all of those have theirs. A slot is written into its entry by a
//! conditional write, and stays while the entry keeps its position. So the process that chooses a
//! slot knows every slot that it could collide with, and a slot's next holder has a higher token.
//!
//! A waiter's process also writes the slots of the entries ahead of it, so that a dead or distant
//! waiter delays nobody.

use std::time::Duration;

use super::{BatchContext, KeyPlan, KeyState};
use crate::lock::{self, Instant};
use crate::store::{Lifetime, Value};

/// How long a process waits, for each entry ahead that lacks a slot, before it tries again to write
/// another process's slot. Otherwise a crowd would race for every one of those writes.
const TIME_PER_SLOT: Duration = Duration::from_millis(4);

/// The next slot to write.
struct NextSlot {
    /// The index of the first entry that lacks a slot.
    index: usize,
    /// The index of this process's waiter that needs it written, which may be the same.
    waiter: usize,
    due_at: Instant,
}

impl KeyState {
    fn next_slot(&self, context: &BatchContext) -> Option<NextSlot> {
        if !self.is_awaited() || self.corruption.is_some() {
            return None;
        }
        let admitted = (0..self.queue.claims.len()).take_while(|at| self.at(*at).admitted);
        let mut lacking = admitted.filter(|at| self.at(*at).claim().lacks_slot()).peekable();
        let index = *lacking.peek()?;
        let waiter = lacking.find(|at| self.is_awaited_at(*at, context) && self.needs_slot(*at))?;
        if self.at(index).version_unknown {
            return None;
        }
        let wrote_previous = index > 0 && self.at(index - 1).written_here;
        let goes_now = index == waiter || wrote_previous;
        let due_at = if goes_now { context.now } else { self.slot_help_at.max(context.now) };
        Some(NextSlot { index, waiter, due_at })
    }

    /// Whether the entry would be granted if it had a slot.
    fn needs_slot(&self, index: usize) -> bool {
        let entry = self.at(index);
        match entry.lives_by_heartbeat() {
            true => self.epoch().allows_grants() && !self.order.holds_back(entry.position()),
            false => self.has_its_turn(index),
        }
    }

    /// When this process next has a slot to write.
    pub(super) fn slot_due_at(&self, context: &BatchContext) -> Option<Instant> {
        Some(self.next_slot(context)?.due_at)
    }

    pub(super) fn plan_slot(&mut self, plan: &mut KeyPlan) {
        let BatchContext { now, random, .. } = *plan.context;
        let next = self.next_slot(plan.context);
        let Some(NextSlot { index, waiter, .. }) =
            next.filter(|next| next.due_at <= now && plan.writes_left > 0)
        else {
            return;
        };
        let mut stored = self.at(index).rewritten();
        let ahead = self.queue.claims.range(..index).map(|entry| entry.claim());
        stored.claim.slot = Some(lock::free_slot(ahead));
        if !self.is_awaited_at(index, plan.context) {
            // Other processes may be further along, and one read shows how far.
            self.reads.want(0, self.at(waiter).position());
            let between = (waiter - index - 1) as u32;
            self.slot_help_at = now + TIME_PER_SLOT * between * (4 + (random % 5) as u32) / 8;
        }
        let value = Value { lifetime: Lifetime::Unchanged, ..self.value(&stored) };
        self.write(index, Some((stored, value)), false, None, plan);
    }
}
