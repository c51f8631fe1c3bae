//! What this process knows of the queue's order: who is out of turn, and who is to move them.

use std::time::Duration;

use super::BatchContext;
use crate::lock::{Instant, Token};

const SHORTEST_ROUND_TRIP: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct QueueOrder {
    /// Some waiter may be ahead of one that should be served before it.
    pub is_unchecked: bool,
    /// The check needs a read that includes the entries behind this process's own.
    pub needs_whole: bool,
    /// The last exchange read the whole key.
    pub has_whole_view: bool,
    /// How many whole reads in a row have missed since this process last took a position.
    pub(super) missed_reads: usize,
    /// The positions that must go to the back, in this order.
    pub(super) out_of_turn: Vec<Token>,
    /// When this process takes over moving those entries, unless another has made progress by then.
    pub(super) takeover_at: Option<Instant>,
    /// The positions that are flagged to go to the back, though they are not out of turn.
    pub(super) needlessly_flagged: Vec<Token>,
    /// The positions out of turn that this process owns, and has yet to flag.
    pub(super) own_unflagged: Vec<Token>,
    pub(super) is_restoring: bool,
    /// This process backs off from restoring the order until this time, because a write missed.
    pub(super) retry_at: Instant,
    /// How many rewrites this process has made since the queue was last in order.
    pub(super) rewrites: usize,
}

impl QueueOrder {
    pub fn is_fair(&self) -> bool {
        self.out_of_turn.is_empty() && self.needlessly_flagged.is_empty()
    }

    /// Whether the entry must not be granted yet, since it may be ahead of its turn.
    pub fn holds_back(&self, position: Token) -> bool {
        self.is_unchecked
            || !self.needlessly_flagged.is_empty()
            || self.out_of_turn.contains(&position)
    }

    /// Whether an entry at or ahead of `position` is yet to go to the back.
    pub fn is_unfair_to(&self, position: Token) -> bool {
        self.holds_back(position) || self.out_of_turn.iter().any(|late| *late <= position)
    }

    pub fn note_move(&mut self, position: Token) {
        self.out_of_turn.retain(|late| *late != position);
        // A waiter that joined meanwhile is now ahead of those that were moved.
        self.is_unchecked |= self.out_of_turn.is_empty();
    }

    /// Backs off for a random time of up to three round trips after a write has missed. Otherwise
    /// two processes that restore the order at once could undo each other's steps for ever.
    pub fn note_miss(&mut self, round_trip: Duration, context: &BatchContext) {
        let eighths = (context.random % 25) as u32;
        self.retry_at = context.now + round_trip.max(SHORTEST_ROUND_TRIP) * eighths / 8;
    }

    pub fn next_step_at(&self, now: Instant) -> Option<Instant> {
        let has_work = self.is_restoring && !self.is_fair() || !self.needlessly_flagged.is_empty();
        if !self.own_unflagged.is_empty() {
            return Some(now);
        }
        if has_work { Some(now.max(self.retry_at)) } else { self.takeover_at }
    }
}
