//! Following a lock's own claims from one record to the next.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use super::decisions::{HolderChange, Plan};
use super::facts::LockFacts;
use super::memory::PlanMemory;
use super::own_claim::{OwnClaim, Verification};
use crate::lock::{Ending, Record};
use crate::operator::cause::Cause;
use crate::operator::spec::LockKind;

/// Updates `memory` to have one [`OwnClaim`] for each of the lock's claims in `record`, in the same
/// order, and notes the changes of holder in `plan`.
pub fn track(facts: &LockFacts, record: &Record, memory: &mut PlanMemory, plan: &mut Plan) {
    let LockFacts { now, wall, .. } = *facts;
    let is_new = std::mem::replace(&mut memory.has_read_record, true);
    let own_claims =
        memory.own_claims.drain(..).map(|own| (own.claim.request.ticket.id.clone(), own));
    let mut earlier: HashMap<_, _> = own_claims.collect();
    let verified = std::mem::take(&mut memory.verified);
    let (mut granted, mut ended) = (Vec::new(), Vec::new());
    for claim in record.claims.iter().filter(|claim| facts.owns(claim)) {
        let mut known = earlier.remove(claim.id());
        ended.extend(known.take_if(|own| own.holds() && own.claim.token() != claim.token()));
        let mut own = known.unwrap_or_else(|| OwnClaim {
            claim: claim.clone(),
            first_seen: (now, wall.min(claim.renewed_at)),
            granted_at: None,
            age_at_sight: Duration::ZERO,
            was_held_back: false,
            is_inherited: !is_new,
            was_notified: false,
            other_heartbeat_since: None,
            verification: Verification::Pending,
            cause: None,
            drain: None,
            exits: None,
        });
        own.claim = claim.clone();
        let answer = verified.iter().rfind(|(token, _)| claim.token() == Some(*token));
        own.verification = answer.map_or(own.verification, |(_, outcome)| *outcome);
        if let Some(holding) = claim.holding.as_ref().filter(|_| own.granted_at.is_none()) {
            // Only a grant in the first record that we read has to be dated by the wall clock.
            // Later grants are timed from when we see them.
            let since = holding.since.max(facts.acquired_at.unwrap_or_default());
            let age = if is_new { Duration::ZERO } else { wall - since };
            own.granted_at = Some(now);
            own.age_at_sight = age;
            granted.extend(is_new.then(|| HolderChange::Granted {
                holder: claim.request.holder.clone(),
                token: claim.token().unwrap_or_default(),
                slot: claim.slot,
                waited: now - own.first_seen.0,
            }));
        }
        memory.own_claims.push(own);
    }
    memory.own_claims.shrink_to_fit();
    memory.joining.retain(|request| record.find(&request.ticket.id).is_none());
    ended.extend(earlier.into_values().filter(OwnClaim::holds).sorted_by_key(|s| s.claim.token()));
    plan.notes.extend(ended.iter().map(|own| HolderChange::Ended {
        holder: own.claim.request.holder.clone(),
        token: own.claim.token().unwrap_or_default(),
        cause: own.cause.unwrap_or_else(|| unplanned_end(own, facts)),
        reason: match own.claim.ending() {
            Some(Ending::Revoked(reason)) => Some(reason.clone()),
            _ => None,
        },
        held: own.held_for(facts),
    }));
    plan.notes.append(&mut granted);
    if matches!(facts.spec.kind, LockKind::Elected(_)) {
        ended.iter().for_each(|own| memory.orphans.outlive(own));
    }
}

fn unplanned_end(own: &OwnClaim, facts: &LockFacts) -> Cause {
    match &own.claim {
        claim if claim.request.heartbeat.is_some() => Cause::Lost,
        claim if claim.ending().is_none() && claim.looks_dead(facts.wall) => Cause::NotRenewed,
        _ => Cause::Released,
    }
}

impl OwnClaim {
    pub(super) fn held_for(&self, facts: &LockFacts) -> Duration {
        self.granted_at.map_or(Duration::ZERO, |at| facts.now - at + self.age_at_sight)
    }
}
