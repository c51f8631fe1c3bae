//! Sending waiters to the back: behind a higher priority, or out of an earlier epoch.
//!
//! A waiter's position is its fencing token, so a waiter that is overtaken needs a new position.
//! The process that restores the order takes three steps, and reads the queue after each of the
//! first two:
//!
//! 1. It rewrites the entry unchanged, unless it was the last to write it. The read that follows
//!    shows whether the claim is still waiting.
//! 2. It flags the entry to go to the back. Every process then knows that the claim is waiting,
//!    and that the entry may be about to move.
//! 3. Once all the waiters that are out of turn are flagged, it moves them.
//!
//! If the owner is close to the store and the restoring process is far from it, the owner's
//! renewals can land between the first two steps again and again. So an owner that learns that its
//! waiter is out of turn flags the entry itself.
//!
//! No grant is made while an entry is flagged but does not appear to be out of turn, because a move
//! of that entry may still be in flight. The flag is cleared first, which changes the entry's
//! version and makes such a move miss. So nobody gets ahead of a waiter that is being moved.

use std::collections::HashSet;
use std::mem::take;
use std::time::Duration;

use super::queue::TrackedClaim;
use super::queue_order::QueueOrder;
use super::{BatchContext, KeyPlan, KeyState};
use crate::lock::{self, Rank};
use crate::store::{Lifetime, Value};

/// How long the process that should restore the order may make no progress before another takes
/// over. The delay is shorter on a key with short leases.
const TAKEOVER_DELAY: Duration = Duration::from_secs(1);
/// After this many tries to move all waiters together, they are moved as they become ready.
const TRIES_TOGETHER: usize = 6;
/// After this many whole reads in a row have missed, a process relies on others to check the order.
const MOST_MISSED_READS: usize = 3;

/// What a rewrite does to an entry: clear its flag, flag it, or move it to the back, which
/// gives up its slot. The claim does not change otherwise.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rewrite {
    Unflagged,
    Flagged,
    Moved,
}

impl KeyState {
    /// Works out who is out of turn, if that may have changed and the whole queue was just read.
    pub(super) fn check_order(&mut self, context: &BatchContext) {
        let has_whole_view = take(&mut self.order.has_whole_view);
        if self.is_left_in_place() {
            self.order = QueueOrder::default();
        }
        if !self.order.is_unchecked {
            return;
        }
        // A process that has only inspected the key must not write to it.
        if self.used_at.is_none() && self.followers.is_empty() {
            self.order = QueueOrder::default();
            return;
        }
        if !has_whole_view || self.order.needs_whole {
            return self.reads.want_all();
        }
        let (claims, admitted) = (&self.queue.claims, self.queue.admitted());
        let keeps_place = |(index, entry): (usize, &TrackedClaim)| {
            entry.has_grant() || index < admitted && !entry.is_surely_waiting()
        };
        let first = claims.iter().enumerate().rposition(keeps_place).map_or(0, |last| last + 1);
        let early = (0..first).filter(|&index| {
            let behind = (index + 1..claims.len()).map(|at| (at, &claims[at]));
            let behind = behind.map(|(at, entry)| (entry.rank(), keeps_place((at, entry))));
            claims[index].is_surely_waiting() && still_yields(claims[index].rank(), behind)
        });
        let waiting: Vec<_> = early.chain(first..claims.len()).collect();
        let ranks: Vec<_> = waiting.iter().map(|&index| claims[index].rank()).collect();
        let first_current = self.queue.index_from(self.epoch().start);
        let outdated = waiting.partition_point(|&index| index < first_current);
        let late = lock::out_of_turn(&ranks, outdated);
        // To avoid conflicts, not every process restores the order. The work falls to the process
        // of the first waiter that is stuck behind one that it outranks, or of a waiter that would
        // be granted out of turn.
        let wronged = (1..ranks.len()).find(|&index| ranks[index] < ranks[index - 1]);
        let wronged = if outdated > 0 { Some(0) } else { wronged };
        let yielding = late.iter().copied().filter(|&index| waiting[index] < admitted);
        let is_own = |index: usize| self.is_own(&claims[waiting[index]]);
        let is_ours = wronged.into_iter().chain(yielding).any(is_own);
        let delay = self.lease().map_or(TAKEOVER_DELAY, |lease| TAKEOVER_DELAY.min(lease / 8));
        let own_unflagged = late.iter().map(|&index| &claims[waiting[index]]);
        let own_unflagged = own_unflagged.filter(|entry| entry.is_own_to_flag());
        let own_unflagged = own_unflagged.map(TrackedClaim::position).collect();
        let late: Vec<_> = late.iter().map(|&index| claims[waiting[index]].position()).collect();
        let flagged = claims.iter().filter(|entry| entry.yields()).map(TrackedClaim::position);
        let late_set: HashSet<_> = late.iter().copied().collect();
        let needlessly_flagged = flagged.filter(|position| !late_set.contains(position)).collect();
        let order = &mut self.order;
        order.needlessly_flagged = needlessly_flagged;
        if late.is_empty() {
            *order = QueueOrder {
                needlessly_flagged: take(&mut order.needlessly_flagged),
                ..QueueOrder::default()
            };
            return;
        }
        let is_stuck = late.first() == order.out_of_turn.first();
        let is_due = order.takeover_at.is_some_and(|at| at <= context.now);
        order.is_restoring |= is_ours || is_stuck && is_due;
        if !is_stuck || is_due {
            // The more processes wait, the more their takeovers are spread out.
            let spread = 1024 + 32 * late.len() as u64;
            let jitter = delay / 1024 * (context.random % spread) as u32;
            order.takeover_at = Some(context.now + delay + jitter);
        }
        (order.is_unchecked, order.out_of_turn, order.own_unflagged) = (false, late, own_unflagged);
    }

    /// Whether others keep reordering the queue, and yet leave this process's admitted waiter where
    /// it is. This process may then never get a whole read. But each of those others has checked the
    /// order itself, and would have flagged the waiter if it were out of turn.
    fn is_left_in_place(&self) -> bool {
        let mut admitted = self.queue.claims.iter().take_while(|entry| entry.admitted);
        self.order.missed_reads >= MOST_MISSED_READS
            && !admitted.clone().any(TrackedClaim::yields)
            && admitted.any(|entry| self.is_own(entry) && !entry.has_grant())
    }

    pub(super) fn plan_moves(&mut self, plan: &mut KeyPlan) {
        let own_unflagged = take(&mut self.order.own_unflagged);
        if !self.order.is_unchecked {
            for position in own_unflagged {
                let found =
                    self.queue.index_of(position).filter(|at| self.at(*at).is_own_to_flag());
                if let Some(index) = found.filter(|_| plan.writes_left > 0) {
                    self.rewrite(index, Rewrite::Flagged, plan);
                }
            }
        }
        if self.order.is_fair() || plan.context.now < self.order.retry_at {
            return;
        }
        if !self.order.needlessly_flagged.is_empty() && !self.order.is_unchecked {
            for position in self.order.needlessly_flagged.clone() {
                let found =
                    self.queue.index_of(position).filter(|at| !self.at(*at).version_unknown);
                if let Some(index) = found.filter(|_| plan.writes_left > 0) {
                    self.rewrite(index, Rewrite::Unflagged, plan);
                }
            }
            return self.reads.want_all();
        }
        if !self.order.is_restoring || self.order.is_unchecked {
            if self.order.takeover_at.is_some_and(|at| at <= plan.context.now) {
                self.reads.want_all();
            }
            return;
        }
        let found = self.order.out_of_turn.iter().map(|position| self.queue.index_of(*position));
        let late: Vec<_> = found.flatten().collect();
        let is_ready = |entry: &TrackedClaim| entry.yields() && !entry.version_unknown;
        let ready = late.iter().take_while(|index| is_ready(self.at(**index))).count();
        // Moves wait until all these waiters are flagged. Each owner then knows to check the
        // entries behind its own before it takes the lock.
        let may_start = ready == late.len() || self.order.rewrites >= TRIES_TOGETHER * late.len();
        let moves =
            if may_start { ready.min(plan.positions_left).min(plan.writes_left) } else { 0 };
        for &index in &late[..moves] {
            self.rewrite(index, Rewrite::Moved, plan);
        }
        for &index in &late[ready..] {
            let entry = self.at(index);
            if entry.yields() || entry.version_unknown || plan.writes_left == 0 {
                continue;
            }
            if entry.may_lose_place() {
                self.rewrite(index, Rewrite::Flagged, plan);
            } else if !entry.written_here {
                self.rewrite(index, Rewrite::Unflagged, plan);
            }
        }
        if ready < late.len() || moves == late.len() {
            self.order.rewrites += late.len() - ready;
            self.reads.want_all();
        }
    }

    fn rewrite(&mut self, index: usize, how: Rewrite, plan: &mut KeyPlan) {
        let entry = self.at(index);
        let mut stored = entry.rewritten();
        (stored.arrival, stored.yields) = (Some(entry.rank().arrival), how == Rewrite::Flagged);
        if how == Rewrite::Moved {
            stored.claim.slot = None;
        }
        let value = Value { lifetime: Lifetime::Unchanged, ..self.value(&stored) };
        self.write(index, Some((stored, value)), how == Rewrite::Moved, None, plan);
    }
}

/// Whether a waiter that is admitted may still be sent to the back. `behind` gives the rank of
/// each later entry, and whether that one may already hold.
///
/// The waiter stays if a claim that it outranks may already have been granted, since moving would
/// let that claim overtake it. But it goes in any case if an earlier arrival that outranks it has
/// already gone to the back, since staying would overtake that one.
fn still_yields(own: Rank, mut behind: impl Iterator<Item = (Rank, bool)> + Clone) -> bool {
    behind.clone().any(|(rank, _)| rank.arrival < own.arrival && rank < own)
        || !behind.any(|(rank, may_hold)| may_hold && own < rank)
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn a_flagged_waiter_stays_only_where_going_back_would_let_a_later_arrival_pass_it() {
        let rank = |priority, arrival| Rank { priority: Reverse(priority), arrival };
        let (later, urgent, moved) = (rank(0, 6), rank(1, 7), rank(0, 4));
        for (behind, yields) in [
            (vec![(later, true), (urgent, false)], false),
            (vec![(later, false), (urgent, true)], true),
            (vec![(later, true), (urgent, true), (moved, false)], true),
        ] {
            assert_eq!(still_yields(rank(0, 5), behind.iter().copied()), yields, "{behind:?}");
        }
    }
}
