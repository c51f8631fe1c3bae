//! Telling callers where they stand.

use std::time::Duration;

use super::{Moment, Slot};
use crate::engine::call::{Asker, Call, Verdict, Waiter};
use crate::lock::{Claim, Decision, Error, Grant, Instant, Op, Result};
use crate::store::Written;

impl Slot {
    /// Answers from a decision that needs no write. Calls that no read has confirmed stay.
    pub(super) fn answer_confirmed(&mut self, decision: Decision, moment: &Moment) {
        for (call, answer) in std::mem::take(&mut self.calls).into_iter().zip(decision.answers) {
            if call.confirmed {
                self.answer(call, answer, None, moment.now);
            } else {
                self.calls.push(call);
            }
        }
        self.serve_waiters(moment.now);
    }

    /// Answers a call whose operation is in the view. `write` is when it was sent, and its receipt.
    pub(super) fn answer(
        &mut self,
        call: Call,
        answer: Result<()>,
        write: Option<(Instant, Written)>,
        now: Instant,
    ) {
        if let Err(error) = answer {
            return call.asker.fail(error);
        }
        match (call.asker, call.op) {
            (Asker::Waiter(waiter), op) => {
                let gave_up =
                    matches!(op, Op::Join { give_up: true, .. } | Op::Stay { give_up: true, .. });
                self.admit(waiter, gave_up, write, now);
            }
            (Asker::Holder(reply), Op::Renew { ticket, token, .. }) => {
                let claim = self.view.record().find(&ticket.id).ok_or_else(released);
                let _ = reply.send(claim.map(|claim| {
                    let lease = bought(claim, write);
                    Grant { token, valid_for: lease, lease }
                }));
            }
            (Asker::Other(reply), op) => {
                if let Op::Leave { ticket, .. } = op {
                    for waiter in self.waiters.extract_if(.., |w| w.request.ticket == ticket) {
                        let _ = waiter.reply.send(Err(released()));
                    }
                }
                let _ = reply.send(Ok(()));
            }
            (Asker::Holder(_), _) => unreachable!("holders only renew"),
        }
    }

    /// Files a waiter whose claim was just joined or renewed.
    fn admit(
        &mut self,
        mut waiter: Waiter,
        gave_up: bool,
        write: Option<(Instant, Written)>,
        now: Instant,
    ) {
        let Some(claim) = self.view.record().find(&waiter.request.ticket.id) else {
            let verdict = if gave_up { Ok(self.not_held(&waiter, now)) } else { Err(released()) };
            let _ = waiter.reply.send(verdict);
            return;
        };
        waiter.request = claim.request.clone();
        waiter.lease = bought(claim, write);
        if let Some((sent, written)) = write {
            waiter.least_token =
                if claim.holding.is_some() { written.epoch_start } else { written.version };
            // A prompt answer counts from the call's arrival, and so is valid for exactly a lease.
            if claim.request.heartbeat.is_none() && sent - waiter.arrived > waiter.lease / 10 {
                waiter.renewed = sent;
            }
        }
        self.waiters.push(waiter);
    }

    /// Answers the waiters that hold or have waited enough, and renews those that are due.
    pub(super) fn serve_waiters(&mut self, now: Instant) {
        if self.vanished.is_some() {
            return;
        }
        let record = self.view.record().clone();
        let holders = record.holders();
        let held = |w: &Waiter| holders.iter().find(|claim| claim.id() == w.request.ticket.id);
        let is_due = |w: &mut Waiter| w.due_at() <= now || held(w).is_some() || w.reply.is_closed();
        for waiter in self.waiters.extract_if(.., is_due).collect::<Vec<_>>() {
            let (lease, over) = (waiter.lease, waiter.until <= now);
            let fresh = waiter.request.heartbeat.is_some() || now < waiter.renewed + lease / 2;
            let verdict = match held(&waiter) {
                _ if waiter.reply.is_closed() => continue,
                Some(claim) if claim.token() < Some(waiter.least_token) => {
                    Err(Error::Lost("it was granted before the backend failed over".into()))
                }
                Some(claim) if fresh => claim.check_live().map(|()| {
                    let valid_for = waiter.renewed - waiter.arrived + lease;
                    Verdict::Held(Grant {
                        token: claim.token().unwrap_or_default(),
                        valid_for,
                        lease,
                    })
                }),
                None if over && !waiter.gives_up => match record.find(&waiter.request.ticket.id) {
                    Some(_) => Ok(self.not_held(&waiter, now)),
                    None => Err(released()),
                },
                _ => {
                    let ticket = waiter.request.ticket.clone();
                    let op = Op::Stay { ticket, give_up: over && waiter.gives_up };
                    self.calls.push(Call::new(op, Asker::Waiter(waiter)));
                    self.used_at = Some(now);
                    continue;
                }
            };
            let _ = waiter.reply.send(verdict);
        }
    }

    fn not_held(&self, waiter: &Waiter, now: Instant) -> Verdict {
        let pause = self.pause.filter(|pause| now < pause.ends);
        Verdict::NotHeld {
            record: self.view.record().clone(),
            lease: waiter.lease,
            paused_for: pause.map(|pause| pause.ends - now),
        }
    }
}

impl Waiter {
    /// When its wait ends or its claim needs renewing.
    pub(super) fn due_at(&self) -> Instant {
        match self.request.heartbeat {
            Some(_) => self.until,
            None => self.until.min(self.renewed + self.lease / 3),
        }
    }
}

/// The time that a write bought a claim. One that lives by a heartbeat buys none of its own.
fn bought(claim: &Claim, write: Option<(Instant, Written)>) -> Duration {
    match write.filter(|_| claim.request.heartbeat.is_none()) {
        // The pause after a failover covers no more than the backend's limit.
        Some((_, written)) => claim.request.lease.min(written.max_lease),
        None => Duration::ZERO,
    }
}

fn released() -> Error {
    Error::Lost("its claim expired or was released".into())
}
