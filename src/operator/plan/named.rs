//! Locks with a `holder`: one claim, whose id is the object's UID.
//!
//! The holder learns of its grant from `Acquired` alone. So that is cleared before the claim is
//! released, and once it says `Lost` or `Expired` the object never claims again. The grant outlasts
//! its heartbeat by `holdFor`, so an outage is no reason to clear it.

use std::sync::Arc;
use std::time::Duration;

use super::{Call, Drain, Facts, Liveness, Memory, Plan, Seat, Shown, Verdict};
use crate::lock::{Instant, Request};
use crate::operator::cause::Cause;
use crate::operator::pods::Presence;
use crate::operator::spec::NamedHolder;

/// The clock of a process that expires a claim may run faster than ours, by one part in this many.
const DRIFT: u32 = 50;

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
            (Shown::Acquired(_), _) if facts.backend_is_gone => Verdict::Ended(Cause::LockChanged),
            (Shown::Acquired(_), _) if facts.record.is_some() => Verdict::Ended(Cause::Lost),
            (Shown::Acquired(_), _) => hold_unread(facts, holder, &mut memory.acquired_at, plan),
            (_, Liveness::Lapsed) => Verdict::Unavailable,
            _ => join(facts, holder, plan),
        },
    };
}

/// How long the claim must outlast its heartbeat.
fn time_to_store(holder: &NamedHolder) -> Duration {
    holder.hold_for.map_or(Duration::MAX, |time| time.saturating_add(time / DRIFT))
}

fn is_used_up(limit: Option<Duration>, held_for: Duration, now: Instant, plan: &mut Plan) -> bool {
    limit.is_some_and(|limit| plan.reached(now + limit.saturating_sub(held_for), now))
}

fn join(facts: &Facts, holder: &NamedHolder, plan: &mut Plan) -> Verdict {
    if let Some(mut request) = facts.request(&facts.spec.uid, &holder.name, holder.priority) {
        (request.mode, request.hold_for) = (holder.mode, Some(time_to_store(holder)));
        plan.calls.push(Call::Join(Arc::new(request)));
    }
    // A status that said "waiting" now would only delay the one that says "acquired".
    Verdict::Unchanged
}

/// For a holder that an earlier reconciler told, while this one has yet to read the record.
fn hold_unread(
    facts: &Facts,
    holder: &NamedHolder,
    acquired_at: &mut Option<(Instant, Duration)>,
    plan: &mut Plan,
) -> Verdict {
    let age = facts.acquired_at.map_or(Duration::ZERO, |at| facts.wall - at);
    let (first_seen, age) = *acquired_at.get_or_insert((facts.now, age));
    match is_used_up(holder.hold_for, facts.now - first_seen + age, facts.now, plan) {
        true => Verdict::Ended(Cause::Expired),
        false => Verdict::Unchanged,
    }
}

fn hold(facts: &Facts, holder: &NamedHolder, seat: &mut Seat, plan: &mut Plan) -> Verdict {
    let lapse = seat.keep_alive(facts, plan);
    let token = seat.claim.token();
    let was_told = matches!(facts.shown, Shown::Acquired(_));
    if seat.holds() && !was_told {
        // No wait for a rival, a heartbeat or a reconciler uses up `holdFor`.
        let is_held_back = !seat.is_safe(facts) || (facts.rival)().is_some();
        if std::mem::replace(&mut seat.was_held_back, is_held_back) && !is_held_back {
            seat.granted_at = Some(facts.now);
        }
        seat.age_at_sight = Duration::ZERO;
    }
    let held_for = seat.held_for(facts);
    let is_counting = seat.holds() && (was_told || !seat.was_held_back);
    let (stored, wanted) = (seat.claim.request.hold_for.unwrap_or_default(), time_to_store(holder));
    seat.cause = match (facts.shown, lapse) {
        (Shown::Acquired(Some(shown)), _) if token != Some(*shown) => Some(Cause::Lost),
        _ if is_counting && is_used_up(holder.hold_for, held_for, facts.now, plan) => {
            Some(Cause::Expired)
        }
        // Until a longer `holdFor` is stored, others go by the one that they can read.
        (_, Some(Cause::NotRenewed)) => lapse.filter(|_| {
            let limit = (stored < wanted).then(|| stored - stored / DRIFT);
            was_told && is_used_up(limit, held_for, facts.now, plan)
        }),
        _ => lapse,
    };
    if seat.cause.is_none() && stored < wanted && seat.is_safe(facts) {
        let longer = Request { hold_for: Some(wanted), ..Request::clone(&seat.claim.request) };
        plan.calls.push(Call::Join(Arc::new(longer)));
    }
    match seat.cause {
        Some(cause) => Verdict::Ended(cause),
        None if was_told && seat.holds() => Verdict::Acquired(token),
        None if lapse.is_some() => Verdict::Unavailable,
        None if !seat.holds() => Verdict::Waiting,
        None if seat.may_be_shown(facts, plan) => Verdict::Acquired(token),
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
    // An object that outlives its backend may reach the same storage again through another, where
    // its claim has the same id. Only one that has ended is sure never to rely on that claim.
    let is_needed = match facts.shown {
        Shown::Acquired(_) => true,
        Shown::Nothing => cause == Cause::LockChanged && facts.liveness == Liveness::Lapsed,
        Shown::Ended(_) => false,
    };
    if is_needed {
        seat.drain = None;
        return;
    }
    if cause.is_loss() && seat.holds() {
        let drain = seat.drain.get_or_insert(Drain::begin(facts.now, seat.claim.request.lease));
        if !plan.reached(drain.end(Presence::Unknown, facts.now), facts.now) {
            return;
        }
    }
    plan.calls.push(seat.release());
}
