//! When a slot next has something to do.

use std::time::Duration;

use super::{Moment, Slot};
use crate::engine::call::Waiter;
use crate::lock::{Claim, Instant};
use crate::store::{Feed, Pace};

const FASTEST_POLL: Duration = Duration::from_millis(1);
const NEXT_IN_LINE_POLL: Duration = Duration::from_millis(8);
const PROMPT_POLL: Duration = Duration::from_millis(125);
const RELAXED_POLL: Duration = Duration::from_secs(5);
const RELAXED_POLL_WITHOUT_HINTS: Duration = Duration::from_secs(2);
/// How long a free key is remembered, so that its streak goes on if it is taken again.
const LINGER: Duration = Duration::from_millis(100);
/// For a slot that is followed, and needs no timer.
const NEVER: Instant = Instant(Duration::MAX);

impl Slot {
    /// When to call `prepare` again. None when the slot can be dropped.
    pub fn next_wake(&mut self, moment: &Moment) -> Option<Instant> {
        if self.has_calls() {
            return Some(self.free_at());
        }
        let kept_until = self.kept_until(moment).filter(|until| moment.now < *until)?;
        self.view.monitor_heartbeats(moment);
        let at_once = self.view.is_doubted() || self.vanished.is_some();
        let own_work =
            [at_once.then_some(moment.now), self.chores_at(moment), self.poll_at(moment)];
        let own_work = own_work.into_iter().flatten().min().map(|at| at.max(self.free_at()));
        let waiters = self.waiters.iter().map(Waiter::due_at).filter(|_| self.vanished.is_none());
        waiters.chain(own_work).chain([kept_until]).min()
    }

    /// When it may take its next step. Nothing holds up a renewal.
    pub(super) fn free_at(&self) -> Instant {
        let break_ends = self.streak.break_ends().filter(|_| !self.has_renewal());
        let break_ends = break_ends.unwrap_or_default();
        if self.has_calls() { break_ends } else { break_ends.max(self.resting_until) }
    }

    fn kept_until(&self, moment: &Moment) -> Option<Instant> {
        let claims = &self.view.record().claims;
        // This process cleans up after its own claims, however long the backend is away.
        let own = |claim: &Claim| {
            claim.beat.writer == moment.beat.writer
                && claim.request.heartbeat.is_none()
                && claim.ending().is_none()
        };
        if self.is_awaited() || self.vanished.is_some() || claims.iter().any(own) {
            return Some(NEVER);
        }
        // Long enough to see any claim expire, so that callers who only try get in eventually.
        let unseen = self.asked_lease.or(Some(RELAXED_POLL)).filter(|_| self.view.is_doubted());
        let longest = claims.iter().map(|claim| claim.request.lease).chain(unseen).max();
        Some(self.used_at? + longest.map_or(LINGER, |longest| longest * 2))
    }

    /// When a claim expires or a waiter can be granted.
    pub(super) fn chores_at(&self, moment: &Moment) -> Option<Instant> {
        if self.used_at.is_none() && self.followers.is_empty() {
            return None;
        }
        let grant_at = || self.pause.map_or(moment.now, |pause| pause.check_at);
        let grant_at = self.view.record().can_grant().then(grant_at);
        self.view.expiries(moment).flatten().chain(grant_at).min()
    }

    /// When to look for a change that the store would not report.
    pub(super) fn poll_at(&self, moment: &Moment) -> Option<Instant> {
        let record = self.view.record();
        let prompt = self.followers.iter().any(|follower| follower.pace == Pace::Prompt);
        let relaxed = |longest: Duration| {
            let leases = record.claims.iter().map(|claim| claim.request.lease / 3);
            leases.fold(longest, Duration::min)
        };
        let is_own = |claim: &Claim| claim.beat.writer == moment.beat.writer;
        let checked_at = self.view.checked_at();
        let interval = match moment.core.shape.feed {
            _ if !self.is_awaited() => return None,
            Feed::Complete => return None,
            Feed::None if record.waiters().iter().take(2).any(is_own) => {
                // A lock that has just changed hands is likely to do so again.
                let quiet_for = checked_at - self.view.changed_at();
                return Some(checked_at + (quiet_for / 4).clamp(FASTEST_POLL, NEXT_IN_LINE_POLL));
            }
            Feed::None if prompt || !record.waiters().is_empty() => {
                let quiet_for = checked_at - self.view.changed_at();
                if quiet_for < PROMPT_POLL {
                    return Some(checked_at + (quiet_for / 2).max(FASTEST_POLL * 2));
                }
                PROMPT_POLL
            }
            Feed::None => relaxed(RELAXED_POLL_WITHOUT_HINTS),
            Feed::Hints if prompt => PROMPT_POLL * 2,
            Feed::Hints if self.followers.is_empty() => return None,
            Feed::Hints => relaxed(RELAXED_POLL),
        };
        // On a common grid, the polls of many keys share a batch.
        let at = checked_at + interval;
        let past_grid = at.0.subsec_nanos() % PROMPT_POLL.subsec_nanos();
        Some(at - Duration::from_nanos(past_grid.into()))
    }
}
