//! `--at-least`: each window has exactly one success, if any of its callers is healthy.
//!
//! A healthy caller must run or skip, which the check of progress sees to. So it is enough that
//! nobody skips without a success, and that nobody runs after one.

use std::time::Duration;

use super::{Attempt, Promise, Violation, keep};

/// What is particular to a call that runs a job once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Once {
    pub window: Duration,
    /// How far the times that dlock notes for this run may be from those of its first and last write.
    pub tolerance: Duration,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It gave up, died, or ran a job that failed.
    NoSuccess,
    /// It exited 0 at this time, without running.
    Skipped(Duration),
    /// The job succeeded, but a fault may have kept that from the backend, or erased it there.
    Succeeded,
    /// The job succeeded, and the backend has kept that.
    Recorded,
}

pub fn skipped_at(attempt: &Attempt) -> Option<Duration> {
    match attempt.once?.outcome {
        Outcome::Skipped(time) => Some(time),
        _ => None,
    }
}

pub fn check(history: &[Attempt]) -> Result<(), Violation> {
    let calls: Vec<_> = history.iter().filter(|attempt| attempt.once.is_some()).collect();
    for &call in &calls {
        let others = || calls.iter().copied().filter(|other| other.key == call.key);
        if let Some(time) = skipped_at(call) {
            let has_reason = others().any(|run| allows_skip(run, call.asked, time));
            keep(Promise::RunOnce, has_reason, [call])?;
        }
        for run in others() {
            keep(Promise::RunOnce, !repeats(call, run), [run, call])?;
        }
    }
    Ok(())
}

/// Whether `run` had succeeded by `skipped`: within its window before `asked`, or since then.
fn allows_skip(run: &Attempt, asked: Duration, skipped: Duration) -> bool {
    let (Some(once), Some(work)) = (run.once, run.work) else { return false };
    matches!(once.outcome, Outcome::Succeeded | Outcome::Recorded)
        && work.last_write <= skipped
        && asked < work.last_write.max(work.first_write + once.window) + once.tolerance
}

/// Whether `call` ran although `earlier` had succeeded: within its window, or while `call` waited.
fn repeats(call: &Attempt, earlier: &Attempt) -> bool {
    let (Some(once), Some(first), Some(second)) = (earlier.once, earlier.work, call.work) else {
        return false;
    };
    let is_in_window = second.first_write + once.tolerance < first.first_write + once.window;
    let saw_it_end = call.calm && call.queued.is_some_and(|queued| queued < first.last_write);
    once.outcome == Outcome::Recorded
        && first.first_write < second.first_write
        && (is_in_window || saw_it_end)
}
