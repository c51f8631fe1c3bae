//! The one function that changes a record.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Beat, Claim, Ending, Error, HeartbeatRef, Holding, Mode, Occupancy, Record, Request, Result,
    Ticket, Token, WallTime,
};

/// The most claims, holders and waiters together, on one key.
pub const MAX_CLAIMS: usize = 4096;

/// Something asked of a lock.
#[derive(Clone, Debug)]
pub enum Op {
    /// Joins the queue, or renews a claim that is in it.
    Join {
        /// What the claim asks for.
        request: Arc<Request>,
        /// Leave again unless it is granted.
        give_up: bool,
    },
    /// Renews a claim that may be waiting. It never creates one.
    Stay {
        /// The claim.
        ticket: Ticket,
        /// Leave unless it is granted.
        give_up: bool,
    },
    /// Renews one grant. It never creates one.
    Renew {
        /// The claim.
        ticket: Ticket,
        /// The grant's token.
        token: Token,
        /// Whether the holder serves.
        ready: bool,
    },
    /// Releases, or leaves the queue. It is safe to repeat.
    Leave {
        /// The claim.
        ticket: Ticket,
        /// Keep the lock taken until this long after the grant.
        keep_for: Option<Duration>,
    },
    /// Refuses further renewals to the holders with this name.
    Revoke {
        /// The holder's name.
        holder: String,
        /// What it is told.
        reason: String,
    },
    /// Moves a claim to another heartbeat. It never creates one.
    Adopt {
        /// The claim.
        ticket: Ticket,
        /// Its new heartbeat.
        heartbeat: HeartbeatRef,
    },
}

/// What is known apart from the record.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// The wall clock.
    pub now: WallTime,
    /// A beat that was never written before.
    pub beat: Beat,
    /// For each claim in turn, whether it was seen to expire. Missing entries are false.
    pub expired: &'a [bool],
    /// An earlier record of this key that was deleted by hand, with its claims in it.
    pub vanished: Option<&'a Record>,
    /// Whether new grants are paused.
    pub paused: bool,
    /// How many more bytes the store has room for.
    pub room: usize,
}

/// What follows from some operations. It counts only if the record is still the stored one.
#[derive(Debug)]
pub struct Decision {
    /// The record afterwards.
    pub record: Record,
    /// For each operation in turn, whether it took effect.
    pub answers: Vec<Result<()>>,
    /// Whether the record has a new grant.
    pub grants: bool,
}

/// Removes expired claims, applies the operations in order, and grants what can be granted.
pub fn decide<'a>(
    record: &Record,
    ops: impl IntoIterator<Item = &'a Op>,
    context: &Context,
) -> Decision {
    let expired = |index: usize| context.expired.get(index) == Some(&true);
    let live = record.claims.iter().enumerate().filter(|(index, _)| !expired(*index));
    let mut claims = Vec::with_capacity(record.claims.len() + 1);
    claims.extend(live.map(|(_, claim)| claim.clone()));
    let mut draft =
        Draft { record: Record { claims }, context, room: context.room, giving_up: Vec::new() };
    if let Some(vanished) = context.vanished {
        draft.honour(vanished);
    }
    let answers = ops.into_iter().map(|op| draft.apply(op)).collect();
    let grants = draft.grant();
    Decision { record: draft.record, answers, grants }
}

struct Draft<'a> {
    record: Record,
    context: &'a Context<'a>,
    room: usize,
    giving_up: Vec<Arc<Request>>,
}

impl Draft<'_> {
    fn apply(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Join { request, give_up } => {
                let index = match self.find(&request.ticket)? {
                    Some(index) => index,
                    None => self.enqueue(request)?,
                };
                let claim = &mut self.record.claims[index];
                // Only the receipt for a write tells whether the grant is older than a failover.
                if claim.request.heartbeat.is_some() && claim.holding.is_some() {
                    stamp(claim, self.context);
                }
                self.stay(index, *give_up)
            }
            Op::Stay { ticket, give_up } => self.stay(self.expect(ticket)?, *give_up),
            Op::Renew { ticket, token, ready } => {
                let index = self.expect(ticket)?;
                if self.record.claims[index].token() != Some(*token) {
                    return Err(Error::Lost(format!("the grant with token {token} has ended")));
                }
                self.stay(index, false)?;
                if let Some(holding) = &mut self.record.claims[index].holding {
                    holding.ready = *ready;
                }
                Ok(())
            }
            Op::Leave { ticket, keep_for } => {
                if let Some(index) = self.find(ticket)? {
                    self.leave(index, *keep_for);
                }
                Ok(())
            }
            Op::Revoke { holder, reason } => self.revoke(holder, reason),
            Op::Adopt { ticket, heartbeat } => {
                let index = self.expect(ticket)?;
                let claim = &mut self.record.claims[index];
                claim.check_live()?;
                let request = Arc::make_mut(&mut claim.request);
                request.lease = heartbeat.lease;
                request.heartbeat = Some(heartbeat.clone());
                Ok(())
            }
        }
    }

    fn find(&self, ticket: &Ticket) -> Result<Option<usize>> {
        let claims = &self.record.claims;
        match claims.iter().position(|claim| claim.request.ticket.id == ticket.id) {
            Some(index) if claims[index].request.ticket.owner != ticket.owner => {
                Err(Error::NotOwner)
            }
            found => Ok(found),
        }
    }

    fn expect(&self, ticket: &Ticket) -> Result<usize> {
        self.find(ticket)?.ok_or_else(|| Error::Lost("its claim expired or was released".into()))
    }

    fn enqueue(&mut self, request: &Arc<Request>) -> Result<usize> {
        let claims = self.record.claims.len();
        if claims >= MAX_CLAIMS || self.room < request.stored_bytes() {
            let limit = match claims {
                MAX_CLAIMS.. => format!("the limit is {MAX_CLAIMS} claims on one key"),
                _ => format!("its {claims} claims reach the backend's limit on a record's size"),
            };
            return Err(Error::Full(format!("the queue is full: {limit}")));
        }
        self.room -= request.stored_bytes();
        let ahead =
            |claim: &Claim| claim.holding.is_some() || claim.request.priority >= request.priority;
        let index = self.record.claims.partition_point(ahead);
        let Context { beat, now, .. } = *self.context;
        let claim = Claim { request: request.clone(), beat, renewed_at: now, holding: None };
        self.record.claims.insert(index, claim);
        Ok(index)
    }

    fn stay(&mut self, index: usize, give_up: bool) -> Result<()> {
        let claim = &mut self.record.claims[index];
        claim.check_live()?;
        if claim.request.heartbeat.is_none() {
            stamp(claim, self.context);
        }
        if give_up {
            self.giving_up.push(claim.request.clone());
        }
        Ok(())
    }

    fn leave(&mut self, index: usize, keep_for: Option<Duration>) {
        let claim = &mut self.record.claims[index];
        if let Some(holding) = &mut claim.holding {
            // The grant was dated by another machine, whose clock may be far ahead.
            let until = keep_for.map(|keep_for| holding.since.min(self.context.now) + keep_for);
            match (&holding.ending, until) {
                // A repeated release must not undo the first.
                (Some(Ending::KeptUntil(_)), _) => return,
                (None, Some(until)) if until > self.context.now => {
                    holding.ending = Some(Ending::KeptUntil(until));
                    return stamp(claim, self.context);
                }
                _ => {}
            }
        }
        self.record.claims.remove(index);
    }

    fn revoke(&mut self, holder: &str, reason: &str) -> Result<()> {
        let named = |claim: &Claim| claim.holding.is_some() && claim.request.holder == holder;
        if !self.record.claims.iter().any(named) {
            let holder = super::printable(holder);
            return Err(Error::Invalid(format!("\"{holder}\" does not hold this lock")));
        }
        // A finished holder has no work to wait for.
        let finished = |claim: &Claim| matches!(claim.ending(), Some(Ending::KeptUntil(_)));
        self.record.claims.retain(|claim| !(named(claim) && finished(claim)));
        for claim in self.record.claims.iter_mut().filter(|claim| named(claim)) {
            end(claim, reason);
        }
        Ok(())
    }

    /// Puts back the claims of a record that was deleted by hand.
    fn honour(&mut self, vanished: &Record) {
        const REASON: &str = "its record was deleted by hand";
        let mut restored = vanished.clone();
        if !self.record.claims.is_empty() {
            // Somebody wrote first. If that granted the lock again, neither side may go on,
            // and each keeps the other out until its own lease is over.
            restored.claims.retain(|c| c.holding.is_some() && self.record.find(c.id()).is_none());
            if restored.claims.is_empty() {
                return;
            }
            for claim in &mut restored.claims {
                Arc::make_mut(&mut claim.request).heartbeat = None;
            }
            for claim in restored.claims.iter_mut().chain(&mut self.record.claims) {
                end(claim, REASON);
            }
        }
        for claim in &mut restored.claims {
            stamp(claim, self.context);
        }
        self.record.claims.splice(..0, restored.claims);
    }

    /// Serves the queue strictly in order, and drops those who would not wait.
    fn grant(&mut self) -> bool {
        let Context { now, paused, .. } = *self.context;
        let mut occupancy = Occupancy::of(self.record.holders().iter().map(|c| &*c.request));
        let (mut blocked, mut token_spent, mut granted) = (paused, false, false);
        let giving_up = &self.giving_up;
        self.record.claims.retain_mut(|claim| {
            if claim.holding.is_some() {
                return true;
            }
            if blocked || !occupancy.admits(&claim.request) {
                let leaves = giving_up.iter().any(|request| Arc::ptr_eq(request, &claim.request));
                blocked |= !leaves;
                return !leaves;
            }
            occupancy = occupancy.with(&claim.request);
            // A write has one version, so it has a token for one exclusive holder.
            // The others of a semaphore are granted by the writes that follow.
            if !token_spent {
                token_spent = claim.request.mode == Mode::Exclusive;
                granted = true;
                let ready = claim.request.ready;
                claim.holding =
                    Some(Box::new(Holding { token: None, since: now, ready, ending: None }));
            }
            true
        });
        granted
    }
}

fn stamp(claim: &mut Claim, context: &Context) {
    claim.beat = context.beat;
    claim.renewed_at = context.now;
}

fn end(claim: &mut Claim, reason: &str) {
    if let Some(holding) = &mut claim.holding {
        holding.ending.get_or_insert_with(|| Ending::Revoked(reason.to_owned()));
    }
}

impl Record {
    /// Whether the first waiter could be granted.
    pub fn can_grant(&self) -> bool {
        let occupancy = || Occupancy::of(self.holders().iter().map(|claim| &*claim.request));
        self.waiters().first().is_some_and(|next| occupancy().admits(&next.request))
    }
}
