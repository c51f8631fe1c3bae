//! Judges a run by what holders really did, on one clock, and not by what dlock said.
#![allow(dead_code, reason = "each kind of run records only some of this")]

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// One attempt to take a lock, and the work done under it. Times count from the start of the run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub key: String,
    pub worker: String,
    pub shared: bool,
    pub permits: usize,
    pub priority: i32,
    pub asked: Duration,
    /// A time by which it was in the queue.
    pub queued: Option<Duration>,
    /// It would wait for ever, and its process lived.
    pub must_succeed: bool,
    /// No fault touched it, so it has no excuse for losing its place or its lock.
    pub calm: bool,
    /// It was told that it had lost the lock.
    pub lost: bool,
    pub work: Option<Work>,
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
        fencing(grants)?;
        fairness(grants)?;
        prompt_handover(grants, longest_idle)?;
    }
    for attempt in history {
        keep(Promise::Ownership, !(attempt.calm && attempt.lost), [attempt])?;
        keep(Promise::Progress, attempt.work.is_some() || !attempt.must_succeed, [attempt])?;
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

fn fairness(grants: &[Granted]) -> Result<(), Violation> {
    let calm: Vec<_> = grants.iter().filter(|(attempt, _)| attempt.calm).collect();
    for (first, first_work) in &calm {
        for (later, later_work) in &calm {
            let came_later = first.queued.is_some_and(|queued| queued < later.asked);
            let overtook = match first.permits {
                1 => {
                    later_work.last_write < first_work.first_write
                        && !(first.shared && later.shared)
                }
                _ => later_work.token < first_work.token,
            };
            let unfair = came_later && later.priority <= first.priority && overtook;
            keep(Promise::Fairness, !unfair, [*first, *later])?;
        }
    }
    Ok(())
}

fn prompt_handover(grants: &[Granted], longest_idle: Duration) -> Result<(), Violation> {
    let mut busy_until = Duration::ZERO;
    for &(attempt, work) in grants {
        let idle = work.first_write.saturating_sub(busy_until.max(attempt.asked));
        keep(Promise::Progress, !attempt.calm || idle <= longest_idle, [attempt])?;
        busy_until = busy_until.max(work.last_write);
    }
    Ok(())
}
