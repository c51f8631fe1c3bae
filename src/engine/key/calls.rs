//! Turning each call into a write, or into an answer that needs none.

use std::sync::Arc;
use std::time::Duration;

use super::{KeyPlan, KeyState, PendingOp, StepPurpose};
use crate::engine::call::{ClaimOutcome, LONGEST_DELAY, Op, WaitingCall, claim_is_gone};
use crate::lock::{
    Claim, Ending, Error, Instant, MAX_CLAIMS, Result, StoredClaim, Ticket, Token, WallTime,
    printable,
};
use crate::store::{Action, Lifetime, Notify, Step, Value};

/// What a call needs next.
enum Next {
    /// Write this claim to the entry at this index, or remove the entry if there is no claim.
    Write(usize, Option<Claim>),
    Append,
    /// Answer without a write, once a fresh read of the whole key confirms this result. `Ok` means
    /// that there is nothing to do.
    Answer(Result<()>),
}

impl KeyState {
    /// Plans the calls on entries that exist, and returns the waiters that need a new one.
    pub(super) fn plan_calls(&mut self, plan: &mut KeyPlan) -> Vec<WaitingCall> {
        let (mut calls, mut joins) = (std::mem::take(&mut self.calls), Vec::new());
        if calls.len() > plan.writes_left {
            calls.sort_by_key(|call| !call.op.is_renewal());
        }
        for call in calls.drain(..).filter(|call| !call.op.is_abandoned()) {
            match call.op {
                _ if plan.writes_left == 0 => self.calls.push(call),
                Op::Join(waiter) | Op::KeepWaiting(waiter) | Op::Withdraw(waiter, _, None)
                    if is_overdue_from_moves(&waiter, plan.context.now) =>
                {
                    self.answer_unrenewed(waiter);
                }
                Op::Withdraw(..) => self.plan_withdrawal(call, plan),
                _ if self.corruption.is_some() => self.confirm(call),
                Op::Revoke { .. } | Op::Inspect(_) if !call.confirmed => self.confirm(call),
                Op::Revoke { .. } => self.plan_revocation(call, plan),
                Op::Inspect(reply) => drop(reply.send(Ok(self.record()))),
                _ => joins.extend(self.plan_call(call, plan)),
            }
        }
        if self.calls.is_empty() {
            self.calls = calls;
        }
        joins
    }

    /// Holds a call back until the whole key has been read afresh.
    fn confirm(&mut self, call: PendingOp) {
        self.reads.want_all();
        self.reads.fresh = true;
        self.calls.push(call);
    }

    fn plan_call(&mut self, call: PendingOp, plan: &mut KeyPlan) -> Option<WaitingCall> {
        let next = self.next(&call, plan.context.wall).unwrap_or_else(|e| Next::Answer(Err(e)));
        match (next, call.op) {
            (Next::Append, Op::Join(waiter)) => return Some(waiter),
            (Next::Write(index, claim), op) if !self.at(index).version_unknown => {
                if let Op::Join(waiter) | Op::KeepWaiting(waiter) = &op {
                    self.want_read_for_waiter(index, waiter, plan.context);
                }
                self.write_as_owner(index, claim, Some(op), plan);
            }
            (Next::Answer(_), mut op) if !call.confirmed => {
                if let Op::Join(waiter) = &mut op {
                    waiter.was_displaced |= self.is_displaced(&waiter.request.ticket);
                }
                self.confirm(PendingOp { op, ..call });
            }
            (Next::Answer(Err(error)), op) => op.fail(error),
            (Next::Answer(Ok(())), Op::Leave { reply, .. }) => drop(reply.send(Ok(()))),
            (_, op) => self.call(op),
        }
        None
    }

    fn next(&self, call: &PendingOp, wall: WallTime) -> Result<Next> {
        let op = &call.op;
        match op {
            Op::Join(waiter) | Op::KeepWaiting(waiter) => {
                match self.find(&waiter.request.ticket)? {
                    Some(index) => {
                        let mut claim = self.renewed(index, self.may_be_granted(index), wall)?;
                        if waiter.request.hold_for > claim.request.hold_for {
                            Arc::make_mut(&mut claim.request).hold_for = waiter.request.hold_for;
                        }
                        Ok(Next::Write(index, Some(claim)))
                    }
                    None if matches!(op, Op::KeepWaiting(_)) => Err(claim_is_gone()),
                    None if !call.confirmed && self.is_displaced(&waiter.request.ticket) => {
                        Ok(Next::Answer(Ok(())))
                    }
                    None if self.queue.claims.len() >= MAX_CLAIMS => Err(queue_is_full()),
                    None => Ok(Next::Append),
                }
            }
            Op::Renew { ticket, token, ready, .. } => {
                let index = self.find(ticket)?.ok_or_else(claim_is_gone)?;
                if !self.holds(index) || self.at(index).token() != *token {
                    return Err(Error::Lost(format!("the grant with token {token} has ended")));
                }
                let mut claim = self.renewed(index, true, wall)?;
                claim.holding.iter_mut().for_each(|holding| holding.ready = *ready);
                Ok(Next::Write(index, Some(claim)))
            }
            Op::Leave { ticket, keep_for, .. } => match self.find(ticket)? {
                Some(index) => Ok(self.leave(index, *keep_for, wall, call.confirmed)),
                None => Ok(Next::Answer(Ok(()))),
            },
            Op::Adopt { ticket, heartbeat, .. } => {
                let index = self.find(ticket)?.ok_or_else(claim_is_gone)?;
                let mut claim = self.renewed(index, false, wall)?;
                let request = Arc::make_mut(&mut claim.request);
                (request.lease, request.heartbeat) = (heartbeat.lease, Some(heartbeat.clone()));
                Ok(Next::Write(index, Some(claim)))
            }
            Op::Withdraw(..) | Op::Revoke { .. } | Op::Inspect(_) => {
                unreachable!("these calls name no claim by its ticket")
            }
        }
    }

    fn find(&self, ticket: &Ticket) -> Result<Option<usize>> {
        match self.queue.find(&ticket.id).filter(|_| !ticket.id.is_empty()) {
            Some(index) if self.at(index).request().ticket.owner != ticket.owner => {
                Err(Error::NotOwner)
            }
            found => Ok(found),
        }
    }

    fn is_displaced(&self, ticket: &Ticket) -> bool {
        self.displaced.iter().any(|request| request.ticket.id == ticket.id)
    }

    /// Tells a waiter that it still waits, which silence would pass off as an outage. The claim
    /// needs no renewal yet, since each move gives it a whole lease.
    fn answer_unrenewed(&self, waiter: WaitingCall) {
        let (lease, paused_for) = (self.lease_bought(&waiter.request), self.epoch().paused_for);
        waiter.answer(Ok(ClaimOutcome::NotHeld { record: self.record(), lease, paused_for }));
    }

    pub(super) fn note_displaced(&mut self, waiter: &mut WaitingCall) {
        waiter.was_displaced = true;
        if !self.is_displaced(&waiter.request.ticket) {
            self.displaced.push(waiter.request.clone());
        }
    }

    /// Whether the entry counts as a holder.
    fn holds(&self, index: usize) -> bool {
        let entry = self.at(index);
        entry.holds_if_admitted(&self.epoch()) && (entry.admitted || index < self.queue.admitted())
    }

    /// The claim that the owner writes to renew the entry. With `holds`, it includes the grant.
    pub(super) fn renewed(&self, index: usize, holds: bool, wall: WallTime) -> Result<Claim> {
        let entry = self.at(index);
        entry.claim().check_live()?;
        let mut claim = if holds { entry.granted(wall) } else { entry.claim().clone() };
        claim.renewed_at = WallTime(wall.0 + u64::from(wall == claim.renewed_at));
        Ok(claim)
    }

    fn leave(
        &self,
        index: usize,
        keep_for: Option<Duration>,
        wall: WallTime,
        confirmed: bool,
    ) -> Next {
        let entry = self.at(index);
        match (entry.claim().ending(), keep_for) {
            // A repeated release must not undo the first.
            (Some(Ending::KeptUntil(_)), _) => Next::Answer(Ok(())),
            (None, Some(keep_for)) if self.holds(index) => {
                let mut claim = Claim { renewed_at: wall, ..entry.granted(wall) };
                let holding = claim.holding.as_mut().expect("it was just granted");
                // The grant may have been dated by another machine, whose clock is far ahead.
                let until = holding.since.min(wall) + keep_for;
                holding.ending = Some(Ending::KeptUntil(until));
                Next::Write(index, Some(claim).filter(|_| until > wall))
            }
            // The claim may have been granted through another process since this one last read the
            // key. So read again before removing it, or `keep_for` would be ignored.
            (None, Some(_)) if !confirmed => Next::Answer(Ok(())),
            _ => Next::Write(index, None),
        }
    }

    pub(super) fn write_as_owner(
        &mut self,
        index: usize,
        claim: Option<Claim>,
        op: Option<Op>,
        plan: &mut KeyPlan,
    ) {
        let new = claim.map(|claim| {
            self.last_lease = Some(claim.request.lease);
            let (arrival, yields) = (self.at(index).stored.arrival, self.at(index).yields());
            let yields = yields && claim.holding.is_none();
            let stored = StoredClaim { claim, arrival, owners_version: None, yields };
            let value = self.value(&stored);
            (stored, value)
        });
        self.write(index, new, false, op, plan);
    }

    fn plan_withdrawal(&mut self, call: PendingOp, plan: &mut KeyPlan) {
        let Op::Withdraw(waiter, position, answer) = call.op else { return };
        let mut found = self.queue.index_of(position).filter(|at| self.at(*at).may_lose_place());
        // Another process may have moved a repeated join's second entry. If that entry stayed, it
        // would block the key for a lease after the claim's release.
        if found.is_none() && answer.is_none() && self.corruption.is_none() {
            if !call.confirmed {
                return self
                    .confirm(PendingOp { op: Op::Withdraw(waiter, position, None), ..call });
            }
            found = self.moved_duplicate(&waiter.request.ticket);
        }
        match found.filter(|index| !self.at(*index).version_unknown) {
            Some(index) => {
                let op = Op::Withdraw(waiter, self.at(index).position(), answer);
                self.write(index, None, false, Some(op), plan);
            }
            None => self.call(Op::KeepWaiting(waiter)),
        }
    }

    /// The later of this claim's two entries to arrive, if another process has flagged or moved it.
    /// Such an entry is not granted without a write, so it is safe to remove at its current version.
    fn moved_duplicate(&self, ticket: &Ticket) -> Option<usize> {
        let first = self.queue.find(&ticket.id)?;
        (first + 1..self.queue.claims.len()).find(|index| {
            let entry = self.at(*index);
            entry.request().ticket == *ticket
                && entry.rank().arrival > self.at(first).rank().arrival
                && entry.stored.owners_version.is_some()
                && !entry.has_grant()
        })
    }

    /// Plans a write for each named holder that is not yet revoked, and answers when none is left.
    fn plan_revocation(&mut self, mut call: PendingOp, plan: &mut KeyPlan) {
        let Op::Revoke { holder, reason, positions, .. } = &mut call.op else { return };
        let positions = match positions {
            Some(positions) => positions,
            None => match self.holders_named(holder) {
                Ok(found) => positions.insert(found),
                Err(error) => return call.op.fail(error),
            },
        };
        let is_left =
            |index: &usize| !matches!(self.at(*index).claim().ending(), Some(Ending::Revoked(_)));
        let left: Vec<_> =
            positions.iter().filter_map(|at| self.queue.index_of(*at)).filter(is_left).collect();
        for &index in &left {
            let entry = self.at(index);
            if entry.version_unknown || plan.writes_left == 0 {
                continue;
            }
            // A holder that has already finished has no work to stop, so its entry is removed.
            let new = entry.claim().ending().is_none().then(|| {
                let mut claim = entry.granted(entry.claim().renewed_at);
                claim.holding.iter_mut().for_each(|holding| {
                    holding.ending = Some(Ending::Revoked(reason.clone()));
                });
                let stored = StoredClaim { claim, owners_version: None, ..entry.stored.clone() };
                let value = Value { lifetime: Lifetime::Unchanged, ..self.value(&stored) };
                (stored, value)
            });
            self.write(index, new, false, None, plan);
        }
        match call.op {
            Op::Revoke { reply, .. } if left.is_empty() => drop(reply.send(Ok(()))),
            _ => self.calls.push(call),
        }
    }

    fn holders_named(&self, holder: &str) -> Result<Vec<Token>> {
        let refusal = |why| Err(Error::Invalid(format!("\"{}\" {why}", printable(holder))));
        let admitted = self.queue.claims.range(..self.queue.admitted());
        let named: Vec<_> = admitted
            .filter(|entry| entry.holds_if_admitted(&self.epoch()))
            .filter(|entry| entry.request().holder == holder)
            .collect();
        if named.is_empty() {
            return refusal("does not hold this lock");
        }
        if named.iter().any(|entry| entry.claim().is_foreign()) {
            return refusal("is another program's lock, which dlock never breaks");
        }
        Ok(named.iter().map(|entry| entry.position()).collect())
    }

    /// Appends new claims without reading first, which saves a round trip. If a claim turns out to
    /// have an entry already, the new entry is withdrawn.
    pub(super) fn plan_appends(&mut self, mut joins: Vec<WaitingCall>, plan: &mut KeyPlan) {
        let count = joins.len().min(plan.writes_left).min(plan.positions_left);
        joins.drain(count..).for_each(|waiter| self.call(Op::Join(waiter)));
        // While this process has waiters, their reads keep the front of a long queue up to date.
        // The append then needs to read only the entries that are not known yet.
        let knows_front = self.is_long && !self.waiters.is_empty();
        let after = if knows_front { self.queue.complete_up_to } else { 0 };
        for (index, waiter) in joins.into_iter().enumerate() {
            let request = waiter.request.clone();
            self.last_lease = Some(request.lease);
            let is_followed = request.heartbeat.is_some() || self.others_show(true, plan.context);
            let notify = if is_followed { Notify::Always } else { Notify::No };
            let stored = Claim::new(request, plan.context.wall).into();
            let ahead_after = (index + 1 == count).then_some(after);
            let action = Action::Append { value: self.value(&stored), ahead_after };
            plan.batch.steps.push(Step { key: self.key.clone(), action, notify });
            plan.batch.purposes.push(StepPurpose::Append(stored, waiter, ahead_after));
        }
    }
}

/// Whether the waiter's answer is overdue because its entry keeps changing. A distant process cannot
/// write an entry that a near one moves more than once in each of its round trips.
fn is_overdue_from_moves(waiter: &WaitingCall, now: Instant) -> bool {
    waiter.was_displaced && !waiter.gives_up && now >= waiter.until + LONGEST_DELAY
}

pub(super) fn queue_is_full() -> Error {
    Error::Full(format!("the queue is full: the limit is {MAX_CLAIMS} claims on one key"))
}
