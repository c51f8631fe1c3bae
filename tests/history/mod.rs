//! Judges a run by what holders really did, on one clock, and not by what dlock said.
#![allow(dead_code, reason = "each kind of run records only some of this")]

mod once;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

pub use self::once::{Once, Outcome};

/// One attempt to take a lock, and the work done under it. Times count from the start of the run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub key: String,
    pub worker: String,
    pub shared: bool,
    pub permits: usize,
    /// The number that it was given as a holder of a semaphore.
    pub slot: Option<u32>,
    pub priority: i32,
    pub asked: Duration,
    /// A time by which it was in the queue.
    pub queued: Option<Duration>,
    /// It must be in the queue by this time, if it is calm.
    pub must_join_by: Option<Duration>,
    /// It must be ahead of every waiter with a lower priority by this time, if it is calm.
    pub must_lead_by: Option<Duration>,
    /// It gave up without the lock, and not before this time.
    pub gave_up: Option<Duration>,
    /// It would wait for ever, and its process lived.
    pub must_succeed: bool,
    /// No fault touched it, so it has no excuse for losing its place or its lock.
    pub calm: bool,
    /// Faults may have touched those ahead of it, so the lock may stand idle before its turn.
    pub behind_faults: bool,
    /// Another program made it, which has no place in the queue and no token.
    pub foreign: bool,
    /// It was told that it had lost the lock.
    pub lost: bool,
    /// It was told that it held the lock after its grant had ended.
    pub came_back: bool,
    pub work: Option<Work>,
    /// It was a call of `dlock run --at-least`.
    pub once: Option<Once>,
}

/// The span of one holder's writes to the shared log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Work {
    pub token: u64,
    pub first_write: Duration,
    pub last_write: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    Exclusion,
    Fencing,
    Fairness,
    Ownership,
    Progress,
    Stability,
    RunOnce,
}

#[derive(Debug)]
pub struct Violation {
    pub promise: Promise,
    pub attempts: Vec<Attempt>,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} was broken by", self.promise)?;
        self.attempts.iter().try_for_each(|attempt| write!(f, "\n  {attempt:?}"))
    }
}

type Granted<'a> = (&'a Attempt, Work);

/// Finds the first broken promise. A lock may stand idle before a calm waiter for `longest_idle`.
pub fn check(history: &[Attempt], longest_idle: Duration) -> Result<(), Violation> {
    let mut by_key: BTreeMap<&str, Vec<Granted>> = BTreeMap::new();
    for attempt in history {
        by_key.entry(&attempt.key).or_default().extend(attempt.work.map(|work| (attempt, work)));
    }
    for grants in by_key.values_mut() {
        grants.sort_by_key(|(_, work)| (work.first_write, work.last_write, work.token));
        exclusion(grants)?;
    }
    let mut own = by_key.clone();
    for grants in own.values_mut() {
        grants.retain(|(attempt, _)| !attempt.foreign);
        fencing(grants)?;
        slots(grants)?;
    }
    for attempt in history {
        keep(Promise::Ownership, !attempt.came_back, [attempt])?;
        keep(Promise::Stability, !(attempt.calm && attempt.lost), [attempt])?;
    }
    for attempt in history.iter().filter(|attempt| attempt.calm) {
        let joined_by = |limit| attempt.queued.is_some_and(|queued| queued <= limit);
        keep(Promise::Fairness, attempt.must_join_by.is_none_or(joined_by), [attempt])?;
        order_of_arrival(attempt, &own[&*attempt.key], history)?;
        order_of_priority(attempt, &own[&*attempt.key])?;
    }
    for attempt in history {
        let was_served = attempt.work.is_some() || once::skipped_at(attempt).is_some();
        keep(Promise::Progress, was_served || !attempt.must_succeed, [attempt])?;
    }
    once::check(history)?;
    for grants in by_key.values() {
        prompt_handover(grants, longest_idle)?;
    }
    Ok(())
}

fn keep<'a>(
    promise: Promise,
    kept: bool,
    by: impl IntoIterator<Item = &'a Attempt>,
) -> Result<(), Violation> {
    if kept {
        Ok(())
    } else {
        Err(Violation { promise, attempts: by.into_iter().cloned().collect() })
    }
}

/// This also catches a grant that comes back, since its span then covers its successor's.
fn exclusion(grants: &[Granted]) -> Result<(), Violation> {
    let mut working: Vec<Granted> = Vec::new();
    for &(attempt, work) in grants {
        working.retain(|(_, earlier)| earlier.last_write > work.first_write);
        working.push((attempt, work));
        let tolerates = |(holder, _): &Granted| {
            let unlimited = holder.shared && holder.permits == 1;
            holder.shared == attempt.shared && (unlimited || working.len() <= holder.permits)
        };
        keep(
            Promise::Exclusion,
            working.iter().all(tolerates),
            working.iter().map(|(holder, _)| *holder),
        )?;
    }
    Ok(())
}

fn fencing(grants: &[Granted]) -> Result<(), Violation> {
    // For each grant, the one with the highest token among it and those before.
    let mut highest: Vec<Granted> = Vec::with_capacity(grants.len());
    for (index, &(attempt, work)) in grants.iter().enumerate() {
        keep(Promise::Fencing, work.token < 1 << 53, [attempt])?;
        // The holders of a semaphore may start work in another order than they were granted.
        let earlier = match attempt.permits {
            1 => index,
            _ => grants[..index].partition_point(|(_, other)| other.first_write < attempt.asked),
        };
        if let Some((before, best)) = highest[..earlier].last().filter(|_| !attempt.shared) {
            keep(Promise::Fencing, work.token > best.token, [*before, attempt])?;
        }
        let best = highest.last().copied().filter(|(_, best)| best.token > work.token);
        highest.push(best.unwrap_or((attempt, work)));
    }
    Ok(())
}

/// Each slot is a lock with one permit: its holders do not overlap, and their tokens rise.
fn slots(grants: &[Granted]) -> Result<(), Violation> {
    let mut latest: BTreeMap<u32, Granted> = BTreeMap::new();
    for &(attempt, work) in grants {
        let Some(slot) = attempt.slot else { continue };
        keep(Promise::Exclusion, (slot as usize) < attempt.permits, [attempt])?;
        if let Some((before, earlier)) = latest.insert(slot, (attempt, work)) {
            keep(Promise::Exclusion, earlier.last_write <= work.first_write, [before, attempt])?;
            keep(Promise::Fencing, earlier.token < work.token, [before, attempt])?;
        }
    }
    Ok(())
}

/// Nobody who asked after `waiter` had joined is served before it, except by a higher priority.
/// That also binds those whom faults touched.
fn order_of_arrival(
    waiter: &Attempt,
    grants: &[Granted],
    history: &[Attempt],
) -> Result<(), Violation> {
    let Some(queued) = waiter.queued else { return Ok(()) };
    let since = &grants[grants.partition_point(|(_, work)| work.first_write <= queued)..];
    let began_first = while_waiting(waiter, since);
    // The holders of a semaphore may start work in another order than they were granted, so their
    // tokens are compared. But a waiter that went behind a higher priority has a new token, and may
    // be served while a later one with a lower token is held back.
    let is_semaphore = waiter.permits > 1;
    let suspects = if is_semaphore { since } else { began_first };
    for (index, &(later, work)) in suspects.iter().enumerate() {
        let overtook = match is_semaphore {
            true => {
                waiter.work.is_some_and(|own| work.token < own.token)
                    && queued < later.asked
                    && (index < began_first.len() || !met_higher_priority(waiter, history))
            }
            false => conflict(waiter, later),
        };
        let unfair = queued < later.asked && later.priority <= waiter.priority && overtook;
        keep(Promise::Fairness, !unfair, [waiter, later])?;
    }
    Ok(())
}

fn met_higher_priority(waiter: &Attempt, history: &[Attempt]) -> bool {
    let end = |attempt: &Attempt| {
        attempt.work.map(|work| work.last_write).or(attempt.gave_up).unwrap_or(Duration::MAX)
    };
    let others = history.iter().filter(|other| other.key == waiter.key);
    others
        .filter(|other| other.priority > waiter.priority)
        .any(|other| other.asked <= end(waiter) && waiter.asked <= end(other))
}

/// Nobody with a lower priority who still had to wait is served before `waiter`.
fn order_of_priority(waiter: &Attempt, grants: &[Granted]) -> Result<(), Violation> {
    let Some(leads) = waiter.must_lead_by.filter(|_| waiter.permits == 1) else { return Ok(()) };
    let mut at_work: Vec<&Attempt> = Vec::new();
    for &(other, work) in while_waiting(waiter, grants) {
        // Only a holder that it cannot hold beside shows that `other` was not granted earlier.
        let had_to_wait = at_work.iter().any(|holder| conflict(holder, other));
        let unfair = had_to_wait && other.priority < waiter.priority && conflict(waiter, other);
        keep(Promise::Fairness, !unfair, [waiter, other])?;
        at_work.extend((work.last_write > leads).then_some(other));
    }
    Ok(())
}

/// The grants whose work began before the end of the waiter's wait.
fn while_waiting<'a>(waiter: &Attempt, grants: &'a [Granted<'a>]) -> &'a [Granted<'a>] {
    let end = waiter.work.map(|work| work.first_write).or(waiter.gave_up).unwrap_or_default();
    &grants[..grants.partition_point(|(_, work)| work.first_write < end)]
}

/// Whether they cannot hold a lock of one permit together.
fn conflict(one: &Attempt, other: &Attempt) -> bool {
    !(one.shared && other.shared)
}

fn prompt_handover(grants: &[Granted], longest_idle: Duration) -> Result<(), Violation> {
    let mut busy_until = Duration::ZERO;
    for &(attempt, work) in grants {
        let idle = work.first_write.saturating_sub(busy_until.max(attempt.asked));
        let is_owed = attempt.calm && !attempt.behind_faults;
        keep(Promise::Progress, !is_owed || idle <= longest_idle, [attempt])?;
        busy_until = busy_until.max(work.last_write);
    }
    Ok(())
}
