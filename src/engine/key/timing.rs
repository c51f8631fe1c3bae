//! When a key next has something to do.

use std::cmp::Reverse;
use std::time::Duration;

use super::{BatchContext, KeyState, SHORT_QUEUE};
use crate::lock::Instant;
use crate::store::{ChangeFeed, Pace};

const FASTEST_POLL: Duration = Duration::from_millis(1);
const NEXT_IN_LINE_POLL: Duration = Duration::from_millis(8);
/// The longest interval between a waiter's polls is this, times the number of waiters ahead of it.
const POLL_PER_PLACE: Duration = Duration::from_millis(16);
const PROMPT_POLL: Duration = Duration::from_millis(125);
const RELAXED_POLL: Duration = Duration::from_secs(5);
const RELAXED_POLL_WITHOUT_HINTS: Duration = Duration::from_secs(2);
/// How often to check whether a pause has ended early, as it does after `dlock init`.
const PAUSE_CHECK: Duration = Duration::from_secs(1);
/// How long a free key's state is kept, since a busy key is about to be taken again.
const LINGER: Duration = Duration::from_millis(100);
/// The wake-up time of a key that has waiters or followers, but needs no timer.
const NEVER: Instant = Instant(Duration::MAX);

impl KeyState {
    /// When to call `prepare` again. None when the key can be forgotten.
    pub fn next_wake(&mut self, context: &BatchContext) -> Option<Instant> {
        let now = context.now;
        if self.has_calls() {
            return Some(now);
        }
        let kept_until = self.kept_until().filter(|until| now < *until)?;
        if self.timers.len() > 4 * self.queue.claims.len() {
            self.timers.retain(|Reverse((_, position))| self.queue.index_of(*position).is_some());
        }
        let timer = self.timers.peek().map(|Reverse((at, _))| *at);
        let has_writes = self.corruption.is_none()
            && (!self.expired.is_empty() || !self.grants_to_write(context).is_empty());
        let chores = [
            (has_writes || self.reads.are_wanted()).then_some(now),
            self.order.next_step_at(now).filter(|_| self.corruption.is_none()),
            self.slot_due_at(context),
            self.preemption_due_at(context),
            self.waiters_poll_at(context),
            self.followers_poll_at(context),
        ];
        let chores = chores.into_iter().flatten().min().map(|at| at.max(self.retry_at));
        timer.into_iter().chain(chores).chain([kept_until]).min()
    }

    fn kept_until(&self) -> Option<Instant> {
        if self.is_awaited() {
            return Some(NEVER);
        }
        // Keep the state long enough to see any claim expire. Otherwise callers that try without
        // waiting could never get past a dead holder.
        let is_free = self.queue.claims.is_empty() && !self.reads.are_wanted();
        let longest = self.longest_lease.max(self.last_lease.unwrap_or(RELAXED_POLL));
        Some(self.used_at? + if is_free { LINGER } else { longest * 2 })
    }

    pub(super) fn fire_timers(&mut self, context: &BatchContext) {
        while let Some(&Reverse((at, position))) = self.timers.peek()
            && at <= context.now
        {
            self.timers.pop();
            self.check_expiry(position, context);
            self.reconsider_at(position, context);
        }
    }

    /// Asks for a read if it is time to look for a change that the store would not report.
    pub(super) fn poll(&mut self, context: &BatchContext) {
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= context.now);
        if is_due(self.followers_poll_at(context)) {
            self.reads.want_all();
        }
        if let Some(index) = self.first_waiter().filter(|_| is_due(self.waiters_poll_at(context))) {
            self.want_neighbours(index, context);
        }
    }

    fn pause_check(&self) -> Option<Duration> {
        self.epoch?.paused_for.map(|left| left.clamp(NEXT_IN_LINE_POLL, PAUSE_CHECK))
    }

    fn waiters_poll_at(&self, context: &BatchContext) -> Option<Instant> {
        let (index, reads) = (self.first_waiter()?, &self.reads);
        let interval = match index.checked_sub(self.queue.admitted()) {
            None => self.pause_check()?,
            // A waiter's renewals are not reported. If the waiter ahead died just as its turn came,
            // one read soon after the handover starts the clock on its last renewal, so that it is
            // replaced within about a lease.
            Some(0) if context.capabilities.feed == ChangeFeed::Hints => {
                let lease = self.at(index).request().lease;
                return (reads.any_at < reads.progress_at).then(|| reads.progress_at + lease / 16);
            }
            Some(_) if context.capabilities.feed != ChangeFeed::None => return None,
            // A lock that has just changed hands is likely to do so again.
            Some(0) => {
                ((reads.any_at - reads.progress_at) / 4).clamp(FASTEST_POLL, NEXT_IN_LINE_POLL)
            }
            // Poll again when about half of the waiters ahead should have had their turn.
            Some(ahead) => {
                let per_place = reads.time_per_entry.max(reads.any_at - reads.progress_at) / 2;
                per_place.clamp(FASTEST_POLL, POLL_PER_PLACE) * ahead as u32
            }
        };
        Some(reads.any_at + interval)
    }

    fn followers_poll_at(&self, context: &BatchContext) -> Option<Instant> {
        let checked_at = self.reads.whole_at.filter(|_| !self.followers.is_empty())?;
        let claims = &self.queue.claims;
        let prompt = self.followers.iter().any(|follower| follower.pace == Pace::Prompt);
        let relaxed = |longest: Duration| {
            let leases = claims.iter().take(SHORT_QUEUE).map(|claim| claim.request().lease / 3);
            leases.fold(longest, Duration::min)
        };
        // The longer the queue, the more a read of all of it costs.
        let cost = 1 + (claims.len() / SHORT_QUEUE) as u32;
        let interval = match context.capabilities.feed {
            ChangeFeed::Complete => None,
            ChangeFeed::None if prompt || claims.len() > self.queue.admitted() => {
                let quiet_for = checked_at - self.reads.progress_at;
                if quiet_for < PROMPT_POLL {
                    return Some(checked_at + (quiet_for / 2).max(FASTEST_POLL * 2) * cost);
                }
                Some(PROMPT_POLL * cost)
            }
            ChangeFeed::None => Some(relaxed(RELAXED_POLL_WITHOUT_HINTS)),
            ChangeFeed::Hints if prompt => Some(PROMPT_POLL * 2 * cost),
            ChangeFeed::Hints => Some(relaxed(RELAXED_POLL)),
        };
        let pause_check = self.pause_check().filter(|_| !claims.is_empty());
        // Rounding to a common grid lets the polls of many keys share a batch.
        let on_grid = interval.map(|interval| {
            let at = checked_at + interval;
            at - Duration::from_nanos((at.0.subsec_nanos() % PROMPT_POLL.subsec_nanos()).into())
        });
        on_grid.into_iter().chain(pause_check.map(|left| checked_at + left)).min()
    }
}
