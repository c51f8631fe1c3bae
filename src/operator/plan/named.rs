//! Plans for locks with a `holder`, which have one claim whose id is the object's UID.
//!
//! The holder learns of its grant only from the `Acquired` condition. So that condition is set to
//! false before the claim is released, and once its reason is `Lost` or `Expired` the object never
//! claims again. The grant outlasts its heartbeat by `holdFor`, so `Acquired` can stay true through
//! an outage.

use std::sync::Arc;
use std::time::Duration;

use super::decisions::{AcquiredState, Call, Plan};
use super::drain::Drain;
use super::facts::{Liveness, LockFacts, ShownStatus};
use super::memory::PlanMemory;
use super::own_claim::OwnClaim;
use crate::lock::{Instant, Request};
use crate::operator::cause::Cause;
use crate::operator::pods::PodPresence;
use crate::operator::spec::NamedHolder;

/// The clock of a process that expires a claim may run faster than ours, by one part in this many.
const DRIFT: u32 = 50;

pub(super) fn plan(
    facts: &LockFacts,
    holder: &NamedHolder,
    memory: &mut PlanMemory,
    plan: &mut Plan,
) {
    facts.unmark_others(Cause::Lost, |_| false, plan);
    let shown_end = match facts.shown {
        ShownStatus::Ended(cause) => Some(*cause),
        _ => None,
    };
    plan.acquired_state = match (facts.closing.or(shown_end), memory.own_claims.first_mut()) {
        (Some(cause), own) => {
            if let Some(own) = own {
                leave(facts, own, cause, plan);
            }
            AcquiredState::Unchanged
        }
        (None, Some(own)) => hold(facts, holder, own, plan),
        (None, None) => match (facts.shown, &facts.liveness) {
            (ShownStatus::Acquired(_), _) if facts.backend_is_gone => {
                AcquiredState::Ended(Cause::LockChanged)
            }
            (ShownStatus::Acquired(_), _) => {
                match hold_unread(facts, holder, &mut memory.acquired_at, plan) {
                    // A claim that has gone counts as lost only if its `holdFor` was not used up.
                    AcquiredState::Unchanged if facts.record.is_some() => {
                        AcquiredState::Ended(Cause::Lost)
                    }
                    state => state,
                }
            }
            (_, Liveness::Lapsed) => AcquiredState::Unavailable,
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

fn join(facts: &LockFacts, holder: &NamedHolder, plan: &mut Plan) -> AcquiredState {
    if let Some(mut request) = facts.request(&facts.spec.uid, &holder.name, holder.priority) {
        (request.mode, request.hold_for) = (holder.mode, Some(time_to_store(holder)));
        plan.calls.push(Call::Join(Arc::new(request)));
    }
    // Leave the status alone. Writing "Waiting" here would only delay the write of "Acquired".
    AcquiredState::Unchanged
}

/// Handles a grant that an earlier reconciler showed in the status, and that this one has not seen
/// in the record. The grant still expires when its `holdFor` is used up.
fn hold_unread(
    facts: &LockFacts,
    holder: &NamedHolder,
    acquired_at: &mut Option<(Instant, Duration)>,
    plan: &mut Plan,
) -> AcquiredState {
    let age = facts.acquired_at.map_or(Duration::ZERO, |at| facts.wall - at);
    let (first_seen, age) = *acquired_at.get_or_insert((facts.now, age));
    match is_used_up(holder.hold_for, facts.now - first_seen + age, facts.now, plan) {
        true => AcquiredState::Ended(Cause::Expired),
        false => AcquiredState::Unchanged,
    }
}

fn hold(
    facts: &LockFacts,
    holder: &NamedHolder,
    own: &mut OwnClaim,
    plan: &mut Plan,
) -> AcquiredState {
    let lapse = own.keep_alive(facts, plan);
    let token = own.claim.token();
    let was_notified = matches!(facts.shown, ShownStatus::Acquired(_));
    if own.holds() && !was_notified {
        // Until the holder is told of its grant, time spent waiting for a conflicting lock, a
        // heartbeat or a new reconciler does not count towards `holdFor`.
        let is_held_back = !own.is_safe(facts) || (facts.conflicting_lock)().is_some();
        if std::mem::replace(&mut own.was_held_back, is_held_back) && !is_held_back {
            own.granted_at = Some(facts.now);
        }
        own.age_at_sight = Duration::ZERO;
    }
    let held_for = own.held_for(facts);
    let is_counting = own.holds() && (was_notified || !own.was_held_back);
    let (stored, wanted) = (own.claim.request.hold_for.unwrap_or_default(), time_to_store(holder));
    own.cause = match (facts.shown, lapse) {
        (ShownStatus::Acquired(Some(shown)), _) if token != Some(*shown) => Some(Cause::Lost),
        _ if is_counting && is_used_up(holder.hold_for, held_for, facts.now, plan) => {
            Some(Cause::Expired)
        }
        // The grant outlasts a lapsed heartbeat. But if a longer `holdFor` is not stored yet, other
        // processes expire the claim by the shorter one, so the grant ends with that.
        (_, Some(Cause::NotRenewed)) => lapse.filter(|_| {
            let limit = (stored < wanted).then(|| stored - stored / DRIFT);
            was_notified && is_used_up(limit, held_for, facts.now, plan)
        }),
        _ => lapse,
    };
    if own.cause.is_none() && stored < wanted && own.is_safe(facts) {
        let longer = Request { hold_for: Some(wanted), ..Request::clone(&own.claim.request) };
        plan.calls.push(Call::Join(Arc::new(longer)));
    }
    match own.cause {
        Some(cause) => AcquiredState::Ended(cause),
        None if was_notified && own.holds() => AcquiredState::Acquired(token),
        None if lapse.is_some() => AcquiredState::Unavailable,
        None if !own.holds() => AcquiredState::Waiting,
        None if own.may_be_shown(facts, plan) => AcquiredState::Acquired(token),
        None => {
            plan.hidden.extend(plan.conflicting_lock.is_some().then(|| own.claim.id().into()));
            plan.conflicting_lock.clone().map_or(AcquiredState::Unchanged, AcquiredState::Behind)
        }
    }
}

/// Releases the claim once the status allows it. A holder that did not choose to give up the lock
/// first gets one lease to notice.
fn leave(facts: &LockFacts, own: &mut OwnClaim, cause: Cause, plan: &mut Plan) {
    own.keep_alive(facts, plan);
    own.cause.get_or_insert(cause);
    plan.hidden.push(own.claim.id().into());
    // Keep the claim while the object may rely on it. An object that loses its backend may reach
    // the same storage through another backend, where its claim has the same id. Only an object
    // whose status has ended is sure never to use that claim again.
    let is_needed = match facts.shown {
        ShownStatus::Acquired(_) => true,
        ShownStatus::Nothing => cause == Cause::LockChanged && facts.liveness == Liveness::Lapsed,
        ShownStatus::Ended(_) => false,
    };
    if is_needed {
        own.drain = None;
        return;
    }
    if cause.is_loss() && own.holds() {
        let drain = own.drain.get_or_insert(Drain::begin(facts.now, own.claim.request.lease));
        if !plan.reached(drain.end(PodPresence::Unknown, facts.now), facts.now) {
            return;
        }
    }
    plan.calls.push(own.release());
}
