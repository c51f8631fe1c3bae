//! What is remembered about each of the lock's own claims.

use std::time::Duration;

use super::decisions::{Call, Plan};
use super::drain::Drain;
use super::facts::{LockFacts, confirmation_grace};
use crate::lock::{Claim, Instant, WallTime, admitted};
use crate::operator::cause::Cause;

/// Whether a grant may be shown to its holder for the first time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    Pending,
    Passed,
    /// The grant dates from before a failover. The writes that were lost may have ended it, and
    /// given out a higher token.
    Failed,
}

/// What is remembered of one of the lock's own claims.
#[derive(Debug)]
pub(super) struct OwnClaim {
    /// The claim as it was in the latest record.
    pub(super) claim: Claim,
    pub(super) first_seen: (Instant, WallTime),
    /// When the grant was first seen. `age_at_sight` is how old it was then.
    pub(super) granted_at: Option<Instant>,
    pub(super) age_at_sight: Duration,
    /// Whether the last plan held the grant back, because of a conflicting lock or because the
    /// claim was not on our live heartbeat.
    pub(super) was_held_back: bool,
    /// Whether the claim was in the first record that was read, and so made by an earlier
    /// reconciler.
    pub(super) is_inherited: bool,
    /// Whether an Event has told the claim's pod which holder it waits for.
    pub(super) was_notified: bool,
    /// Since when the claim has referred to a heartbeat other than ours.
    pub(super) other_heartbeat_since: Option<Instant>,
    pub(super) verification: Verification,
    pub(super) cause: Option<Cause>,
    pub(super) drain: Option<Drain>,
    /// How often each container of its pod had exited when the claim was first seen.
    pub(super) exits: Option<Box<[u32]>>,
}

impl OwnClaim {
    /// Moves the claim to our heartbeat if it is on another. Returns a cause if the claim must end.
    pub(super) fn keep_alive(&mut self, facts: &LockFacts, plan: &mut Plan) -> Option<Cause> {
        if self.claim.ending().is_some() {
            return Some(Cause::Revoked);
        }
        if self.verification == Verification::Failed {
            return Some(Cause::Lost);
        }
        if self.is_safe(facts) {
            self.other_heartbeat_since = None;
            return None;
        }
        self.verification = Verification::Pending;
        let Some(heartbeat) = facts.heartbeat() else { return Some(Cause::NotRenewed) };
        let request = &self.claim.request;
        plan.calls.push(Call::Adopt(request.ticket.clone(), heartbeat.clone()));
        let since = *self.other_heartbeat_since.get_or_insert(facts.now);
        plan.reached(since + confirmation_grace(request.lease), facts.now)
            .then_some(Cause::NotRenewed)
    }

    /// Whether the holder may be told of this grant. Plans a call to verify the grant if it needs
    /// one.
    pub(super) fn may_be_shown(&self, facts: &LockFacts, plan: &mut Plan) -> bool {
        let Some(token) = self.claim.token().filter(|_| self.is_safe(facts)) else { return false };
        let is_unsure = facts.may_forget && self.verification != Verification::Passed;
        plan.calls.extend(is_unsure.then(|| Call::VerifyGrant(self.claim.request.clone(), token)));
        plan.conflicting_lock = (facts.conflicting_lock)();
        !is_unsure && plan.conflicting_lock.is_none()
    }

    pub(super) fn is_safe(&self, facts: &LockFacts) -> bool {
        facts.heartbeat().is_some_and(|ours| self.claim.request.heartbeat.as_ref() == Some(ours))
    }

    /// Whether no claim is in this one's way any more, and only the write of its grant is to come.
    pub(super) fn awaits_grant(&self, facts: &LockFacts) -> bool {
        let claims = facts.record.map_or(&[][..], |record| &record.claims);
        let count = || admitted(claims.iter().map(|claim| &*claim.request));
        !self.holds()
            && self.is_safe(facts)
            && claims[..count()].iter().any(|claim| claim.id() == self.claim.id())
    }

    pub(super) fn holds(&self) -> bool {
        self.claim.holding.is_some()
    }

    pub(super) fn release(&self) -> Call {
        Call::Release(self.claim.request.ticket.clone())
    }
}
