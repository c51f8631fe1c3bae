//! `dlock run --at-least`: of several callers, one runs the command to success and the others skip.
//!
//! A run that succeeds leaves the lock taken, with itself as a finished holder. Nothing else counts
//! as proof of success: a holder that is still running may yet fail or die.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::target::LockRoute;
use crate::client::{Guard, Lock, Progress};
use crate::host::Host;
use crate::lock::{Error, HolderInfo, Instant, Key, QueueStatus, Token, WallTime};

/// How often a waiter looks for a finished holder.
const POLL: Duration = Duration::from_secs(1);
/// The notice period: how long a run that has outlasted its window stays as a finished holder, so
/// that waiters can see its success.
const NOTICE: Duration = Duration::from_secs(5);

/// What a caller does once its wait is over.
pub enum RunDecision {
    Run(Guard),
    /// This holder has succeeded.
    Skip(HolderInfo),
}

/// Waits for the lock, for at most `wait` if that is given.
pub(super) async fn acquire(lock: Lock, wait: Option<Duration>) -> Result<Guard, Error> {
    match wait {
        Some(limit) => lock.acquire_within(limit).await,
        None => lock.acquire().await,
    }
}

/// Waits until the lock is granted, or another run is seen to have succeeded.
pub async fn await_decision(
    host: &Arc<dyn Host>,
    lock: Lock,
    wait: Option<Duration>,
    window: Duration,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> anyhow::Result<RunDecision> {
    let observer = Arc::new(Mutex::new(Observer::new(window, host.wall())));
    let changed = Arc::new(Notify::new());
    let lock = lock.poll_every(POLL).on_progress({
        let (observer, changed, host) = (observer.clone(), changed.clone(), host.clone());
        move |progress| {
            let mut observer = observer.lock();
            match progress {
                Progress::Waiting(queue) | Progress::Extended(queue, _) => observer.see(queue),
                Progress::Retrying(error) => observer.fail(error, host.now()),
            }
            if observer.conclusion.is_none() {
                report(progress);
            }
            changed.notify_one();
        }
    });
    let mut acquiring = std::pin::pin!(acquire(lock, wait));
    loop {
        // With `--wait`, that limit also applies during an outage. Without it, the wait ends when
        // an outage has lasted a whole window.
        let outage = observer.lock().outage_limit().filter(|_| wait.is_none());
        let outage_ends = async {
            let (time, error) = outage?;
            host.sleep_until(time).await;
            Some(error)
        };
        let failure = tokio::select! {
            biased;
            result = &mut acquiring => match result {
                Ok(guard) => return Ok(RunDecision::Run(guard)),
                Err(error) => Some(error),
            },
            () = changed.notified() => None,
            Some(error) = outage_ends => Some(error),
        };
        let mut observer = observer.lock();
        if let Some(Error::NotAcquired(queue)) = &failure {
            observer.see(queue);
        }
        match (observer.conclusion.take(), failure) {
            (Some(Conclusion::Succeeded(holder)), _) => return Ok(RunDecision::Skip(holder)),
            (Some(Conclusion::Unknowable(queue)), _) => {
                let why = "another program has the lock, and will not say whether it succeeded";
                return Err(anyhow::Error::from(Error::NotAcquired(Box::new(queue))).context(why));
            }
            (None, Some(error)) => return Err(error.into()),
            (None, None) => {}
        }
    }
}

/// Releases the lock after a successful run, but leaves it taken so that other callers see the
/// success.
pub async fn record_success(
    host: &dyn Host,
    route: &LockRoute,
    guard: Guard,
    window: Duration,
    granted: Instant,
) -> Result<(), Error> {
    let with_notice = || host.now() - granted + NOTICE;
    // The notice period is needed only if somebody waits. If that cannot be found out, it is added
    // anyway, which at worst delays the next run.
    let needs_notice = window < with_notice() && {
        let answer = host.before(host.now() + POLL, has_waiters(route, guard.key())).await;
        !matches!(answer, Some(Ok(false)))
    };
    let stop_by = guard.lease_state().borrow().deadline.stop_by;
    guard.release_after(if needs_notice { with_notice() } else { window }).await?;
    // Releasing an expired claim also succeeds, but records nothing. So the success is known to be
    // recorded only if the answer came within the lease.
    match host.now() < stop_by {
        true => Ok(()),
        false => Err(Error::Lost("its lease ended before the backend answered".into())),
    }
}

async fn has_waiters(route: &LockRoute, key: &Key) -> Result<bool, Error> {
    Ok(match route {
        LockRoute::Backend(backend) => !backend.inspect(key).await?.waiters().is_empty(),
        LockRoute::Operator(remote) => {
            !remote.state(key, None, Duration::ZERO).await?.waiters.is_empty()
        }
    })
}

/// Why a caller leaves the queue without running.
enum Conclusion {
    Succeeded(HolderInfo),
    /// A program that locks another way, such as ShedLock, holds the lock. Skipping could hide its
    /// failure, and running after it could repeat its work.
    Unknowable(QueueStatus),
}

/// What one call has learnt from the answers to its claim.
struct Observer {
    window: Duration,
    began: WallTime,
    /// The holders that had already finished at the first answer. None until that answer.
    finished_before: Option<Vec<Token>>,
    /// During an outage: when it began, and the latest error.
    outage: Option<(Instant, Error)>,
    conclusion: Option<Conclusion>,
}

impl Observer {
    fn new(window: Duration, began: WallTime) -> Self {
        Self { window, began, finished_before: None, outage: None, conclusion: None }
    }

    fn see(&mut self, queue: &QueueStatus) {
        self.outage = None;
        let finished = || queue.holders.iter().filter(|holder| holder.kept_until.is_some());
        let is_first = self.finished_before.is_none();
        let finished_before =
            self.finished_before.get_or_insert_with(|| finished().map(|h| h.token).collect());
        let counts = |holder: &&HolderInfo| {
            let ended_since = holder.kept_until.is_some_and(|until| self.began + NOTICE <= until);
            self.began < holder.since + self.window
                || ended_since
                || !finished_before.contains(&holder.token)
        };
        // Token 0 means a foreign lock. It counts only in the first answer, because one that shows
        // up later may have been left behind by a dlock that died.
        let is_foreign = is_first && queue.holders.iter().any(|holder| holder.token == 0);
        if let Some(holder) = finished().find(counts) {
            self.conclusion = Some(Conclusion::Succeeded(holder.clone()));
        } else if is_foreign && queue.worth_watching.is_none() {
            self.conclusion = Some(Conclusion::Unknowable(queue.clone()));
        }
    }

    fn fail(&mut self, error: &Error, now: Instant) {
        let since = self.outage.take().map_or(now, |(since, _)| since);
        // Only `Unreachable` is an outage. The other errors that are retried come from a backend
        // that answers.
        self.outage = matches!(error, Error::Unreachable(_)).then(|| (since, error.clone()));
    }

    /// During an outage, when to stop trying, and the error to give then.
    fn outage_limit(&self) -> Option<(Instant, Error)> {
        self.outage.clone().map(|(since, error)| (since + self.window, error))
    }
}
