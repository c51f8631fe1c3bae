//! Sending waiters to the back: behind a higher priority, and out of an earlier epoch.
//!
//! A waiter's position is its token, so one that is passed needs a new position. Whoever sends it
//! back first rewrites its entry unchanged, and moves it only if a read then shows it still waiting.

use std::time::Duration;

use super::queue::TrackedClaim;
use super::{KeyState, Moment, Plan};
use crate::lock::{self, Instant, StoredClaim, Token};
use crate::store::{Lifetime, Value};

/// How long the process that should restore the order may make no progress before another does it.
const TAKEOVER_DELAY: Duration = Duration::from_secs(1);
/// After this many tries to move all waiters together, they are moved as they become ready.
const TRIES_TOGETHER: usize = 3;

#[derive(Default)]
pub struct Order {
    /// Some waiter may be ahead of its turn.
    pub is_unchecked: bool,
    /// Checking needs the entries behind this process's own too.
    pub needs_whole: bool,
    /// The last exchange read the whole key.
    pub has_whole_view: bool,
    /// The positions that must go to the back, in this order.
    out_of_turn: Vec<Token>,
    /// When this process sends them there, unless another has made progress by then.
    takeover_at: Option<Instant>,
    is_restoring: bool,
    /// How many rewrites this process has made since it last moved a waiter.
    rewrites: usize,
}

impl Order {
    pub fn is_fair(&self) -> bool {
        self.out_of_turn.is_empty()
    }

    /// Whether the entry must not be granted yet, since it may be ahead of its turn.
    pub fn holds_back(&self, position: Token) -> bool {
        self.is_unchecked || self.out_of_turn.contains(&position)
    }

    /// Whether an entry at or ahead of `position` is yet to go to the back.
    pub fn is_unfair_to(&self, position: Token) -> bool {
        self.is_unchecked || self.out_of_turn.iter().any(|late| *late <= position)
    }

    pub fn note_move(&mut self, position: Token) {
        self.out_of_turn.retain(|late| *late != position);
        // A waiter that joined meanwhile is now ahead of those that were moved.
        self.is_unchecked |= self.out_of_turn.is_empty();
    }

    pub fn next_step_at(&self, now: Instant) -> Option<Instant> {
        if self.is_restoring && !self.is_fair() { Some(now) } else { self.takeover_at }
    }
}

impl KeyState {
    /// Works out who is out of turn, if that may have changed and the whole queue was just read.
    pub(super) fn check_order(&mut self, moment: &Moment) {
        let has_whole_view = std::mem::take(&mut self.order.has_whole_view);
        if !self.order.is_unchecked {
            return;
        }
        // A process that only looks leaves the queue as it is.
        if self.used_at.is_none() && self.followers.is_empty() {
            self.order = Order::default();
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
        // A reader that has yet to go to the back must not hold just because one behind it may.
        let early = (0..first.min(admitted)).filter(|&index| claims[index].is_surely_waiting());
        let waiting: Vec<_> = early.chain(first..claims.len()).collect();
        let ranks: Vec<_> = waiting.iter().map(|&index| claims[index].rank()).collect();
        let first_current = self.queue.index_from(self.epoch().start);
        let outdated = waiting.partition_point(|&index| index < first_current);
        let late = lock::out_of_turn(&ranks, outdated);
        // One process restores the order: that of the first waiter that is wronged, or that of a
        // waiter that would be granted out of turn.
        let wronged = (1..ranks.len()).find(|&index| ranks[index] < ranks[index - 1]);
        let wronged = if outdated > 0 { Some(0) } else { wronged };
        let yielding = late.iter().copied().filter(|&index| waiting[index] < admitted);
        let is_ours = wronged.into_iter().chain(yielding).any(|index| {
            let entry = &claims[waiting[index]];
            entry.written_here || self.waiters.contains_key(&entry.position())
        });
        let late: Vec<_> = late.iter().map(|&index| claims[waiting[index]].position()).collect();
        let order = &mut self.order;
        if late.is_empty() {
            *order = Order::default();
            return;
        }
        let is_stuck = late.first() == order.out_of_turn.first();
        let is_due = order.takeover_at.is_some_and(|at| at <= moment.now);
        order.is_restoring |= is_ours || is_stuck && is_due;
        if !is_stuck || is_due {
            // The more processes wait, the more their takeovers are spread out.
            let spread = 1024 + 32 * late.len() as u64;
            let jitter = TAKEOVER_DELAY / 1024 * (moment.core.host.random() % spread) as u32;
            order.takeover_at = Some(moment.now + TAKEOVER_DELAY + jitter);
        }
        (order.is_unchecked, order.out_of_turn) = (false, late);
    }

    pub(super) fn plan_moves(&mut self, plan: &mut Plan) {
        if self.order.is_fair() {
            return;
        }
        if !self.order.is_restoring || self.order.is_unchecked {
            if self.order.takeover_at.is_some_and(|at| at <= plan.moment.now) {
                self.reads.want_all();
            }
            return;
        }
        let found = self.order.out_of_turn.iter().map(|position| self.queue.index_of(*position));
        let late: Vec<_> = found.flatten().collect();
        let is_ready = |entry: &TrackedClaim| entry.may_lose_place() && !entry.in_doubt;
        let ready = late.iter().take_while(|index| is_ready(self.at(**index))).count();
        // Once all were rewritten, each owner knows to look behind it before it takes the lock.
        let may_start = ready == late.len() || self.order.rewrites >= TRIES_TOGETHER * late.len();
        let moves =
            if may_start { ready.min(plan.positions_left).min(plan.writes_left) } else { 0 };
        for &index in &late[..moves] {
            self.rewrite(index, true, plan);
        }
        for &index in &late[ready..] {
            let entry = self.at(index);
            let is_needed = !entry.written_here && !entry.may_lose_place() && !entry.in_doubt;
            if is_needed && plan.writes_left > 0 {
                self.rewrite(index, false, plan);
            }
        }
        if ready < late.len() || moves == late.len() {
            self.order.rewrites += late.len() - ready;
            self.reads.want_all();
        }
    }

    fn rewrite(&mut self, index: usize, moves: bool, plan: &mut Plan) {
        let entry = self.at(index);
        let is_owner = entry.written_here && entry.stored.owners_version.is_none();
        let owners_version = entry.stored.owners_version.unwrap_or(entry.id.version);
        let stored = StoredClaim {
            claim: entry.claim().clone(),
            arrival: Some(entry.rank().arrival),
            owners_version: (!is_owner).then_some(owners_version),
        };
        let value = Value { lifetime: Lifetime::Unchanged, ..self.value(&stored) };
        self.write(index, Some((stored, value)), moves, None, plan);
    }
}
