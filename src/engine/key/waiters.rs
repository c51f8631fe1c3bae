//! Answering waiters, and writing the grants of claims that use a heartbeat.

use std::cmp::Reverse;
use std::sync::Arc;

use super::calls::queue_is_full;
use super::{BatchContext, KeyPlan, KeyState};
use crate::engine::call::{ClaimOutcome, LONGEST_DELAY, Op, WaitingCall};
use crate::lock::{Error, Grant, MAX_CLAIMS, Token};
use crate::store::moved_away;

impl KeyState {
    /// Decides what to do with a waiting call: answer it, renew its claim, or hold it until
    /// something changes.
    pub(super) fn consider(
        &mut self,
        position: Token,
        mut waiter: WaitingCall,
        context: &BatchContext,
    ) {
        let Some(index) = self.queue.index_of(position) else {
            return self.call(Op::KeepWaiting(waiter));
        };
        if waiter.appended {
            let refusal = match &self.corruption {
                Some(error) => Some(Some(error.clone())),
                None if self.epoch().has_moved => Some(Some(moved_away())),
                None if self.queue.complete_up_to < position => {
                    self.reads.want_all();
                    return self.reconsider_later(position, waiter);
                }
                None if self.queue.find(&waiter.request.ticket.id) != Some(index) => Some(None),
                None => (index >= MAX_CLAIMS).then(|| Some(queue_is_full())),
            };
            waiter.appended = false;
            if let Some(error) = refusal {
                let answer = error.map(|error| Box::new(Err(error)));
                return self.call(Op::Withdraw(waiter, position, answer));
            }
        }
        if waiter.reply.is_closed() {
            return;
        }
        if self.epoch().has_moved {
            return waiter.answer(Err(moved_away()));
        }
        let entry = self.at(index);
        if let Some(error) = self.corruption.clone().or_else(|| entry.claim().check_live().err()) {
            return waiter.answer(Err(error));
        }
        // A claim that may have been granted before a failover must start again. Among the writes
        // that were lost, the claim may have ended and a higher token been given out.
        let is_outdated = match entry.admitted {
            // A claim with no written grant may be about to go to the back instead, which gives it
            // a new token.
            true => {
                entry.token() < self.epoch().start
                    && (entry.has_grant() || !self.order.holds_back(position))
            }
            false => entry.has_grant() && !self.reads.are_wanted(),
        };
        if is_outdated {
            let cause = "it may have been granted before the backend failed over";
            return waiter.answer(Err(Error::Lost(cause.into())));
        }
        if entry.admitted && entry.has_grant() || self.may_be_granted(index) {
            return self.grant(index, waiter, context);
        }
        self.wait_or_answer(index, waiter, context);
    }

    /// Whether the entry's owner may be told, for the first time, that it holds the lock.
    pub(super) fn may_be_granted(&self, index: usize) -> bool {
        self.has_its_turn(index) && !self.at(index).claim().lacks_slot()
    }

    /// Whether nothing but a slot may be missing for the entry's grant.
    pub(super) fn has_its_turn(&self, index: usize) -> bool {
        let (entry, epoch) = (self.at(index), self.epoch());
        entry.admitted
            && epoch.allows_grants()
            && entry.position() >= epoch.start
            && !entry.yields()
            && !self.order.holds_back(entry.position())
    }

    fn grant(&mut self, index: usize, waiter: WaitingCall, context: &BatchContext) {
        // A repeated join may have left a second entry. Renewals go to the first, so only that one
        // may be granted.
        let is_first = self.queue.find(&waiter.request.ticket.id) == Some(index);
        let (entry, lease) = (&mut self.queue.claims[index], waiter.lease);
        let is_ours = entry.written_here && entry.stored.owners_version.is_none();
        let is_safe = match entry.lives_by_heartbeat() {
            true => entry.has_grant(),
            false => (is_ours || entry.has_grant()) && context.now < waiter.renewed + lease / 2,
        };
        if !is_safe || !is_first {
            return self.call(Op::KeepWaiting(waiter));
        }
        entry.grant_unreported = false;
        entry.admitted_at.get_or_insert(context.wall);
        let valid_for = waiter.renewed - waiter.arrived + lease;
        let (token, slot) = (entry.token(), entry.claim().slot);
        waiter.answer(Ok(ClaimOutcome::Held(Grant { token, slot, valid_for, lease })));
    }

    fn wait_or_answer(&mut self, index: usize, mut waiter: WaitingCall, context: &BatchContext) {
        let (now, entry) = (context.now, self.at(index));
        let position = entry.position();
        let renew_at = (!waiter.lease.is_zero()).then(|| waiter.renewed + waiter.lease / 3);
        let mut wake_at = waiter.until;
        if waiter.until <= now {
            // Chasing a moved entry may have used up some of the delay already.
            let delayed_from = if waiter.was_displaced { waiter.until } else { now };
            wake_at = *waiter.answer_by.get_or_insert(delayed_from + LONGEST_DELAY);
            let may_change = self.reads.are_wanted()
                || !self.expired.is_empty()
                || self.order.is_unfair_to(position)
                || entry.claim().lacks_slot() && self.has_its_turn(index)
                || !entry.admitted && index < self.queue.admitted();
            if waiter.gives_up && entry.front_read_at.is_none_or(|at| at < waiter.until) {
                self.reads.want(0, position);
                wake_at = wake_at.max(now + LONGEST_DELAY);
            } else if !may_change || wake_at <= now {
                return self.end_wait(index, waiter, context);
            }
            self.undecided.push(position);
        }
        if renew_at.is_some_and(|renew_at| renew_at <= now) {
            self.used_at = Some(now);
            return self.call(Op::KeepWaiting(waiter));
        }
        self.timers.push(Reverse((renew_at.map_or(wake_at, |at| at.min(wake_at)), position)));
        self.waiters.entry(position).or_default().push(waiter);
    }

    fn end_wait(&mut self, index: usize, waiter: WaitingCall, context: &BatchContext) {
        let entry = self.at(index);
        if waiter.gives_up && !entry.may_lose_place() {
            return self.call(Op::KeepWaiting(waiter));
        }
        let mut record = self.record();
        // A waiter far back in a long queue may not have read the front for a long time. Holders
        // that may be out of date are left out of its answer.
        let is_recent = |read_at| context.now <= read_at + entry.request().lease / 2;
        if !self.at(0).front_read_at.is_some_and(is_recent) {
            Arc::make_mut(&mut record).claims.retain(|claim| claim.holding.is_none());
        }
        let (lease, paused_for) = (waiter.lease, self.epoch().paused_for);
        let claim_outcome = Ok(ClaimOutcome::NotHeld { record, lease, paused_for });
        match waiter.gives_up {
            true => {
                self.call(Op::Withdraw(waiter, entry.position(), Some(Box::new(claim_outcome))))
            }
            false => waiter.answer(claim_outcome),
        }
    }

    /// Holds a waiting call until the end of the current exchange, or else of the next one.
    pub(super) fn reconsider_later(&mut self, position: Token, waiter: WaitingCall) {
        self.waiters.entry(position).or_default().push(waiter);
        self.undecided.push(position);
    }

    /// Considers the calls that were held until the end of an exchange.
    pub(super) fn reconsider(&mut self, context: &BatchContext) {
        if self.corruption.is_some() {
            self.undecided.extend(self.waiters.keys());
        }
        let mut positions = std::mem::take(&mut self.undecided);
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().for_each(|position| self.reconsider_at(position, context));
    }

    pub(super) fn reconsider_at(&mut self, position: Token, context: &BatchContext) {
        for waiter in self.waiters.remove(&position).into_iter().flatten() {
            self.consider(position, waiter, context);
        }
    }

    /// The entry at `position` was removed or moved, so its waiting calls must look for their claim
    /// again.
    pub(super) fn look_up_waiters(&mut self, position: Token) {
        for mut waiter in self.waiters.remove(&position).into_iter().flatten() {
            waiter.appended = false;
            self.note_displaced(&mut waiter);
            self.call(Op::KeepWaiting(waiter));
        }
    }

    /// The index of this process's first waiter.
    pub(super) fn first_waiter(&self) -> Option<usize> {
        self.queue.index_of(*self.waiters.first_key_value()?.0)
    }

    /// Serves the waiters that are admitted, and asks for a read to confirm those that only seem to
    /// be. Then notes which entries block this process's first waiter.
    pub(super) fn review(&mut self, context: &BatchContext) {
        self.blockers = None;
        if !self.is_awaited() {
            return;
        }
        let admitted = self.queue.admitted();
        for index in 0..admitted {
            let entry = self.at(index);
            let (position, is_awaited) = (entry.position(), self.is_awaited_at(index, context));
            if is_awaited && !entry.admitted {
                self.reads.want(0, position);
            } else if is_awaited && (self.may_be_granted(index) || position < self.epoch().start) {
                self.reconsider_at(position, context);
            }
        }
        let Some(index) = self.first_waiter().filter(|index| *index >= admitted) else { return };
        let in_the_way = if index == admitted { 0..index } else { self.queue.in_the_way(index) };
        let (first, last) = (self.at(in_the_way.start), self.at(in_the_way.end - 1));
        self.blockers = Some(first.position()..=last.position());
    }

    /// Whether this process has something to do once the entry is admitted.
    pub(super) fn is_awaited_at(&self, index: usize, context: &BatchContext) -> bool {
        self.waiters.contains_key(&self.at(index).position())
            || self.writes_grant_of(index, context)
    }

    /// Whether this process should write the entry's grant: it follows the key, and renews the
    /// claim's heartbeat. No other process writes it, so a claim whose operator is gone never gets
    /// a grant that would outlast the heartbeat.
    fn writes_grant_of(&self, index: usize, context: &BatchContext) -> bool {
        let entry = self.at(index);
        let heartbeat = entry.request().heartbeat.as_ref();
        !self.followers.is_empty()
            && !entry.has_grant()
            && heartbeat.is_some_and(|heartbeat| context.heartbeats.is_renewed_here(heartbeat))
    }

    /// Whether this process will write a grant in the next exchange, or after the next read.
    pub(super) fn expects_to_grant(&self, context: &BatchContext) -> bool {
        let is_unconfirmed =
            |index| self.writes_grant_of(index, context) && !self.at(index).admitted;
        self.epoch().allows_grants() && (0..self.queue.admitted()).any(is_unconfirmed)
            || !self.grants_to_write(context).is_empty()
            || self.slot_due_at(context).is_some()
    }

    pub(super) fn grants_to_write(&self, context: &BatchContext) -> Vec<usize> {
        if self.followers.is_empty() || !self.epoch().allows_grants() {
            return Vec::new();
        }
        let is_due = |&index: &usize| {
            let entry = self.at(index);
            self.writes_grant_of(index, context)
                && entry.admitted
                && !entry.claim().lacks_slot()
                && !self.order.holds_back(entry.position())
                && self.queue.find(entry.claim().id()) == Some(index)
        };
        (0..self.queue.admitted()).filter(is_due).collect()
    }

    pub(super) fn plan_grants(&mut self, plan: &mut KeyPlan) {
        for index in self.grants_to_write(plan.context) {
            if plan.writes_left > 0 && !self.at(index).version_unknown {
                let claim = self.at(index).granted(plan.context.wall);
                self.write_as_owner(index, Some(claim), None, plan);
            }
        }
    }
}
