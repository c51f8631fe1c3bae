//! Expiry without a shared clock: a claim has expired once its entry was seen unchanged for a
//! lease.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::{BatchContext, KeyPlan, KeyState, SHORT_QUEUE};
use crate::lock::{Instant, Token};

impl KeyState {
    /// Watches for the expiry of the entries that a read has just shown. In a long queue each
    /// waiter watches only its neighbours. If one of those misses a renewal, the waiter watches
    /// everything ahead, since many claims may have died together.
    pub(super) fn watch_expiries(
        &mut self,
        after: Token,
        up_to: Token,
        is_head: bool,
        context: &BatchContext,
    ) {
        if self.used_at.is_none() && self.followers.is_empty() {
            return;
        }
        let read = self.queue.between(after, up_to);
        let mut watches_all = !self.is_long || !self.followers.is_empty();
        if !watches_all {
            let mut entries = self.queue.claims.range(read.clone());
            let any_overdue = !is_head && entries.any(|entry| entry.is_overdue(context.now));
            let is_own = |entry| self.is_own(entry);
            let are_neighbours =
                read.len() <= SHORT_QUEUE && self.queue.claims.range(read.clone()).any(is_own);
            if any_overdue && after > 0 && are_neighbours {
                self.reads.want(0, up_to);
            }
            watches_all = any_overdue || are_neighbours || std::mem::take(&mut self.reads.is_sweep);
        }
        for index in read {
            let entry = self.at(index);
            let is_due =
                entry.expiry(context.now, context.wall).is_some_and(|at| at <= context.now);
            if is_due && (watches_all || !is_head) {
                self.expired.push(entry.position());
            } else if watches_all || !entry.is_renewed() {
                self.watch_expiry(index, context);
            }
        }
    }

    /// Sets a timer for when the entry will have expired. An earlier timer is left as it is, since
    /// `check_expiry` sets the next one when it fires.
    pub(super) fn watch_expiry(&mut self, index: usize, context: &BatchContext) {
        let entry = &mut self.queue.claims[index];
        let request = &entry.stored.claim.request;
        if !entry.stored.claim.is_foreign() {
            self.longest_lease = self.longest_lease.max(request.lease);
        }
        if let Some(heartbeat) = request.heartbeat.as_ref().filter(|_| entry.monitor.is_none()) {
            entry.monitor = Some(context.heartbeats.monitor(heartbeat));
        }
        let expiry = entry.expiry(context.now, context.wall);
        if let Some(expiry) = expiry.filter(|at| entry.timer.is_none_or(|set| *at < set)) {
            entry.timer = Some(expiry);
            self.timers.push(Reverse((expiry, entry.position())));
        }
    }

    /// Checks an entry for expiry, if its timer is due.
    pub(super) fn check_expiry(&mut self, position: Token, context: &BatchContext) {
        let Some(index) = self.queue.index_of(position) else { return };
        let entry = &mut self.queue.claims[index];
        if entry.timer.take_if(|at| *at <= context.now).is_none() {
            return;
        }
        if entry.expiry(context.now, context.wall).is_none_or(|at| context.now < at) {
            return self.watch_expiry(index, context);
        }
        // An entry that blocks no waiter here has probably been renewed without this process seeing
        // it. So read it first, which costs less than a removal that misses.
        let is_blocker = self.blockers.as_ref().is_some_and(|range| range.contains(&position));
        if is_blocker || entry.lives_by_heartbeat() {
            self.expired.push(position);
        } else {
            self.reads.want(position - 1, position);
            self.reads.fresh = true;
        }
    }

    /// Sets expiry timers again. If a heartbeat has ended, the claims that used it have an expiry.
    pub fn review_heartbeats(&mut self, context: &BatchContext) {
        for index in 0..self.queue.claims.len() {
            if self.at(index).monitor.is_some() {
                self.watch_expiry(index, context);
            }
        }
    }

    /// Restarts a heartbeat's lease after the store was unreachable. The operator could not renew
    /// the heartbeat during the outage, so it gets a whole lease to do so and save the claims that
    /// use the heartbeat.
    pub(super) fn extend_heartbeat_after_outage(&mut self, now: Instant) {
        if self.key.is_heartbeat() {
            self.queue.claims.iter_mut().for_each(|entry| entry.first_seen = now);
        }
    }

    /// Removes the duplicate entries that repeated joins have left. This is needed only for claims
    /// with a heartbeat, whose duplicates would never expire.
    pub(super) fn remove_copies(&mut self) {
        let mut ids = HashSet::new();
        for entry in self.queue.claims.iter().filter(|entry| entry.lives_by_heartbeat()) {
            if !ids.insert(entry.claim().id()) && !entry.has_grant() {
                self.expired.push(entry.position());
            }
        }
    }

    pub(super) fn plan_removals(&mut self, plan: &mut KeyPlan) {
        let BatchContext { now, wall, .. } = *plan.context;
        while plan.writes_left > 0
            && let Some(position) = self.expired.pop()
        {
            let Some(index) = self.queue.index_of(position) else { continue };
            let entry = self.at(index);
            let is_copy = entry.lives_by_heartbeat()
                && !entry.has_grant()
                && self.queue.find(entry.claim().id()) != Some(index);
            if !entry.version_unknown
                && (is_copy || entry.expiry(now, wall).is_some_and(|at| at <= now))
            {
                self.write(index, None, false, None, plan);
            } else {
                self.watch_expiry(index, plan.context);
            }
        }
    }
}
