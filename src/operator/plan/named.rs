//! Locks with a `holder`: one claim, whose id is the object's UID.
//!
//! The holder learns of its grant from `Acquired` alone. So that is cleared before the claim is
//! released, and once it says `Lost` or `Expired` the object never claims again.

use std::sync::Arc;
use std::time::Duration;

use super::{Call, Drain, Facts, Liveness, Memory, Plan, Seat, Shown, Verdict};
use crate::operator::cause::Cause;
use crate::operator::pods::Presence;
use crate::operator::spec::NamedHolder;

pub(super) fn plan(facts: &Facts, holder: &NamedHolder, memory: &mut Memory, plan: &mut Plan) {
    facts.unmark_others(Cause::Lost, |_| false, plan);
    let shown_end = match facts.shown {
        Shown::Ended(cause) => Some(*cause),
        _ => None,
    };
    plan.verdict = match (facts.closing.or(shown_end), memory.seats.first_mut()) {
        (Some(cause), seat) => {
            if let Some(seat) = seat {
                leave(facts, seat, cause, plan);
            }
            Verdict::Unchanged
        }
        (None, Some(seat)) => hold(facts, holder, seat, plan),
        (None, None) => match (facts.shown, &facts.liveness) {
            (Shown::Acquired(_), Liveness::Lapsed) => Verdict::Ended(Cause::NotRenewed),
            (Shown::Acquired(_), _) => Verdict::Ended(Cause::Lost),
            (_, Liveness::Lapsed) => Verdict::Unavailable,
            _ => join(facts, holder, plan),
        },
    };
}

fn join(facts: &Facts, holder: &NamedHolder, plan: &mut Plan) -> Verdict {
    if let Some(mut request) = facts.request(&facts.spec.uid, &holder.name, holder.priority) {
        request.mode = holder.mode;
        plan.calls.push(Call::Join(Arc::new(request)));
    }
    // A status that said "waiting" now would only delay the one that says "acquired".
    Verdict::Unchanged
}

fn hold(facts: &Facts, holder: &NamedHolder, seat: &mut Seat, plan: &mut Plan) -> Verdict {
    let lapse = seat.keep_alive(facts, plan);
    let token = seat.claim.token();
    let was_told = matches!(facts.shown, Shown::Acquired(_));
    let is_behind = seat.holds() && !was_told && (facts.rival)().is_some();
    // Neither the wait for a rival nor that for a reconciler uses up `holdFor`.
    if std::mem::replace(&mut seat.was_behind, is_behind) || is_behind {
        seat.granted_at = Some(facts.now);
    }
    if !was_told {
        seat.age_at_sight = Duration::ZERO;
    }
    let held_for = seat.held_for(facts);
    let is_used_up = seat.holds()
        && holder.hold_for.is_some_and(|limit| {
            plan.reached(facts.now + limit.saturating_sub(held_for), facts.now)
        });
    seat.cause = match facts.shown {
        Shown::Acquired(Some(shown)) if token != Some(*shown) => Some(Cause::Lost),
        _ if is_used_up => Some(Cause::Expired),
        _ => lapse.filter(|cause| was_told || *cause != Cause::NotRenewed),
    };
    match seat.cause {
        Some(cause) => Verdict::Ended(cause),
        None if lapse.is_some() => Verdict::Unavailable,
        None if !seat.holds() => Verdict::Waiting,
        None if was_told && seat.is_safe(facts) || seat.may_be_shown(facts, plan) => {
            Verdict::Acquired(token)
        }
        None => {
            plan.hidden.extend(plan.rival.is_some().then(|| seat.claim.id().into()));
            plan.rival.clone().map_or(Verdict::Unchanged, Verdict::Behind)
        }
    }
}

/// A holder that did not choose its end gets one lease to notice it.
fn leave(facts: &Facts, seat: &mut Seat, cause: Cause, plan: &mut Plan) {
    seat.keep_alive(facts, plan);
    seat.cause.get_or_insert(cause);
    plan.hidden.push(seat.claim.id().into());
    if cause.is_loss() && seat.holds() {
        let drain = seat.drain.get_or_insert(Drain::begin(facts.now, seat.claim.request.lease));
        if !plan.reached(drain.end(Presence::Unknown, facts.now), facts.now) {
            return;
        }
    }
    plan.calls.push(seat.release());
}
