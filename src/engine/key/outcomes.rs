//! Applying the outcomes of a key's steps.

use std::time::Duration;

use super::queue::TrackedClaim;
use super::{BatchContext, KeyState, StepPurpose};
use crate::engine::call::{Op, WaitingCall, claim_is_gone};
use crate::lock::{Claim, Error, Grant, Instant, Request, Result, StoredClaim, Token};
use crate::store::{Action, EntryId, Epoch, Outcome, Read, Step, moved_away};

/// How long background work backs off after a failure: briefly if the store was unreachable, and
/// longer after any other error.
const SHORT_BACK_OFF: Duration = Duration::from_millis(250);
const LONG_BACK_OFF: Duration = Duration::from_secs(5);

impl KeyState {
    /// Applies the outcomes of the steps that `prepare` added, which were sent at `sent`.
    pub fn complete(
        &mut self,
        steps: impl Iterator<Item = (Step, StepPurpose, Result<Outcome>)>,
        epoch: Option<Epoch>,
        sent: Instant,
        context: &BatchContext,
    ) {
        if let Some(epoch) = epoch
            && self.epoch.replace(epoch).is_some_and(|old| old.start != epoch.start)
        {
            self.begin_epoch();
        }
        // Waiters are considered last, after the reads that follow their writes have been applied.
        let (mut written, mut failure) = (None, None);
        for (step, purpose, outcome) in steps {
            match self.take_outcome(step.action, purpose, outcome, sent, context) {
                Ok(None) => {}
                Ok(Some(next)) => {
                    if let Some((position, earlier)) = written.replace(next) {
                        self.reconsider_later(position, earlier);
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = &failure {
            self.fail(error, context);
        }
        self.check_order(context);
        if let Some((position, waiter)) = written {
            self.consider(position, waiter, context);
        }
        self.reconsider(context);
        self.review(context);
        if failure.is_none() {
            self.notify_followers(context);
        }
    }

    /// Applies one step's outcome. If the step wrote a waiter's entry, returns the entry's position
    /// and the waiting call.
    fn take_outcome(
        &mut self,
        action: Action,
        purpose: StepPurpose,
        outcome: Result<Outcome>,
        sent: Instant,
        context: &BatchContext,
    ) -> Result<Option<(Token, WaitingCall)>> {
        let unexpected = || Error::Corrupt("the store's answer does not fit the request".into());
        match (purpose, outcome, action) {
            (StepPurpose::Read, Ok(Outcome::Read(entries)), Action::Read(read)) => {
                self.take_read(&read, entries, None, sent, context).map(|()| None)
            }
            (StepPurpose::Read, Ok(Outcome::Missed), Action::Read(read)) => {
                self.reads.want_all();
                self.reads.fresh |= read.fresh;
                self.reads.has_missed = true;
                self.order.missed_reads += 1;
                Ok(None)
            }
            (StepPurpose::Read, outcome, action) => {
                if let Action::Read(read) = action {
                    self.reads.want(read.after, read.up_to);
                }
                let error = outcome.err().unwrap_or_else(unexpected);
                if !matches!(error, Error::Unreachable(_)) {
                    self.corruption = Some(error.clone());
                }
                Err(error)
            }
            (
                StepPurpose::Append(stored, mut waiter, after),
                Ok(Outcome::Written(id, ahead)),
                _,
            ) => {
                let position = id.position;
                self.bought(&mut waiter, &stored.claim, sent);
                waiter.appended = true;
                self.add_own(TrackedClaim::new(id, stored, context.now), context);
                match (after, ahead) {
                    (Some(after), Some(ahead)) => {
                        let read = Read { after, up_to: position - 1, fresh: false, ..Read::ALL };
                        if let Err(error) =
                            self.take_read(&read, ahead, Some(position), sent, context)
                        {
                            self.fail(&error, context);
                        }
                    }
                    (Some(_), None) => self.reads.want_all(),
                    (None, _) => {}
                }
                Ok(Some((position, waiter)))
            }
            (StepPurpose::Append(_, waiter, _), outcome, _) => {
                let error = outcome.err().unwrap_or_else(unexpected);
                waiter.answer(Err(error.clone()));
                // The append may have succeeded all the same. A read finds the entry, so that it is
                // not left in the queue for good.
                if matches!(error, Error::Unreachable(_)) {
                    self.reads.want(self.queue.complete_up_to, Read::END);
                    self.back_off(&error, context);
                }
                Ok(None)
            }
            (StepPurpose::Write(position, Some(stored), op), Ok(Outcome::Written(id, _)), _) => {
                Ok(self.take_write(position, id, stored, op, sent, context))
            }
            (StepPurpose::Write(position, None, op), Ok(Outcome::Removed), _) => {
                self.take_removal(position, op, context);
                Ok(None)
            }
            (StepPurpose::Write(position, _, mut op), outcome, _) => {
                self.reads.want(position - 1, position);
                self.reads.fresh = true;
                if let Some(Op::Join(waiter) | Op::KeepWaiting(waiter) | Op::Withdraw(waiter, ..)) =
                    &mut op
                {
                    self.note_displaced(waiter);
                }
                match (outcome, op) {
                    (Ok(Outcome::Missed), Some(Op::Withdraw(waiter, _, Some(_)))) => {
                        self.call(Op::KeepWaiting(waiter));
                    }
                    (Ok(Outcome::Missed), None) => {
                        self.order.note_miss(context.now - sent, context)
                    }
                    (Ok(Outcome::Missed), op) => op.into_iter().for_each(|op| self.call(op)),
                    (outcome, op) => {
                        let error = outcome.err().unwrap_or_else(unexpected);
                        // The next write need not wait for the read: at worst it misses.
                        if let Some(index) = self.queue.index_of(position) {
                            self.queue.claims[index].version_unknown = false;
                        }
                        op.into_iter().for_each(|op| op.fail(error.clone()));
                        return Err(error);
                    }
                }
                Ok(None)
            }
        }
    }

    /// Adds an entry that this process has just appended or sent to the back.
    fn add_own(&mut self, mut entry: TrackedClaim, context: &BatchContext) {
        (entry.written_here, entry.grant_unreported) = (true, true);
        let position = entry.position();
        self.order.missed_reads = 0;
        self.order.is_unchecked |= self.queue.insert(entry);
        self.is_long |= self.queue.claims.len() > super::SHORT_QUEUE;
        self.watch_expiry(self.queue.index_from(position), context);
    }

    fn take_write(
        &mut self,
        position: Token,
        id: EntryId,
        stored: StoredClaim,
        op: Option<Op>,
        sent: Instant,
        context: &BatchContext,
    ) -> Option<(Token, WaitingCall)> {
        let (lease, moved_to) = (self.lease_bought(&stored.claim.request), id.position);
        // If this process had only inspected the key, it has ignored the entry's flag so far, and
        // must check the order of the queue.
        if stored.yields && self.order.is_fair() {
            (self.order.is_unchecked, self.order.needs_whole) = (true, true);
        }
        let mut waiting = None;
        match op {
            Some(Op::Join(mut waiter) | Op::KeepWaiting(mut waiter)) => {
                self.bought(&mut waiter, &stored.claim, sent);
                waiting = Some((position, waiter));
            }
            Some(op @ (Op::Renew { .. } | Op::Adopt { .. })) if self.epoch().has_moved => {
                op.fail(moved_away());
            }
            Some(Op::Renew { token, reply, .. }) => {
                let slot = stored.claim.slot;
                let _ = reply.send(Ok(Grant { token, slot, valid_for: lease, lease }));
            }
            Some(Op::Leave { reply, .. } | Op::Adopt { reply, .. }) => drop(reply.send(Ok(()))),
            _ => {}
        }
        if moved_to != position {
            self.queue.remove(position);
            self.add_own(TrackedClaim::new(id, stored, context.now), context);
            self.order.note_move(position);
            for waiter in self.waiters.remove(&position).into_iter().flatten() {
                self.reconsider_later(moved_to, waiter);
            }
        } else if let Some(index) = self.queue.index_of(position) {
            self.queue.claims[index].replace(id, stored, true, context.now);
            self.watch_expiry(index, context);
        }
        waiting
    }

    fn take_removal(&mut self, position: Token, op: Option<Op>, context: &BatchContext) {
        self.queue.remove(position);
        self.reads.note_progress(1, context.now);
        match op {
            Some(Op::Leave { ticket, keep_for, reply }) => {
                for waiter in self.waiters.remove(&position).into_iter().flatten() {
                    waiter.answer(Err(claim_is_gone()));
                }
                match self.queue.find(&ticket.id) {
                    // A repeated join has left a second entry, which never held.
                    Some(_) if keep_for.is_none() => {
                        self.call(Op::Leave { ticket, keep_for, reply })
                    }
                    _ => drop(reply.send(Ok(()))),
                }
            }
            Some(Op::Withdraw(waiter, _, Some(answer))) => waiter.answer(*answer),
            Some(Op::Withdraw(waiter, _, None)) => self.call(Op::Join(waiter)),
            _ => {}
        }
        self.look_up_waiters(position);
    }

    /// The lease that a write gave the claim. A claim with a heartbeat gets no lease of its own.
    pub(super) fn lease_bought(&self, request: &Request) -> Duration {
        match request.heartbeat {
            Some(_) => Duration::ZERO,
            // The pause after a failover outlasts only leases that are within the backend's limit.
            None => request.lease.min(self.epoch().max_lease),
        }
    }

    fn bought(&self, waiter: &mut WaitingCall, claim: &Claim, sent: Instant) {
        waiter.lease = self.lease_bought(&claim.request);
        // If the write was sent promptly, its lease counts from the call's arrival. The grant is
        // then valid for exactly one lease.
        if !waiter.lease.is_zero() && sent - waiter.arrived > waiter.lease / 10 {
            waiter.renewed = sent;
        }
    }

    /// Starts over with a read of the whole key. The server may have lost writes, so removed
    /// entries may have come back ahead of those that this process knows.
    fn begin_epoch(&mut self) {
        for entry in &mut self.queue.claims {
            (entry.admitted, entry.grant_unreported) = (false, false);
        }
        self.queue.complete_up_to = 0;
        self.reads.forget_whole();
        self.reads.want_all();
    }

    /// Fails the pending calls, and notifies followers of the error. Calls that are already waiting
    /// in the queue go on waiting.
    pub fn fail(&mut self, error: &Error, context: &BatchContext) {
        // A withdrawal does not need the key to be readable, and must not leave its entry behind.
        let passes = matches!(error, Error::Unreachable(_));
        let fails = |call: &mut super::PendingOp| passes || !matches!(call.op, Op::Withdraw(..));
        self.calls.extract_if(.., fails).for_each(|call| call.op.fail(error.clone()));
        self.publish(Err(error.clone()));
        if !self.followers.is_empty() {
            self.reads.want_all();
        }
        self.back_off(error, context);
    }

    fn back_off(&mut self, error: &Error, context: &BatchContext) {
        let passes = matches!(error, Error::Unreachable(_));
        self.retry_at = context.now + if passes { SHORT_BACK_OFF } else { LONG_BACK_OFF };
        if passes {
            self.extend_heartbeat_after_outage(context.now);
            // Keep the key's state for as long as the backend is unreachable, so that this process
            // can clean up its own claims afterwards.
            if self.last_lease.is_some() && !self.queue.claims.is_empty() {
                self.used_at = Some(context.now);
            }
        }
    }

    fn notify_followers(&mut self, context: &BatchContext) {
        let is_whole = self.reads.has_read_whole()
            && self.queue.complete_up_to >= self.queue.last_position()
            && self.corruption.is_none();
        // If a grant is about to be written, wait for it, so that followers see the release and the
        // grant as one change.
        if !self.followers.is_empty() && is_whole && !self.expects_to_grant(context) {
            self.publish(Ok(self.record()));
        }
    }
}
