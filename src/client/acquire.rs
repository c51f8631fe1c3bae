//! Making one claim, and waiting for its grant.

use std::sync::Arc;
use std::time::Duration;

use super::extension::{CHECK_INTERVAL, WaitExtension};
use super::guard::{Guard, JoinedClaim};
use super::inner::ClientInner;
use crate::lock::{
    BackOff, ClaimStatus, Deadline, Error, Instant, Key, QueueStatus, Request, Result,
};
use crate::store::Wait;

/// The lease of a claim that does not set one.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// How long the first call waits. This must suit any lease, because the operator has not yet said
/// which lease applies.
pub(super) const FIRST_POLL: Duration = Duration::from_millis(300);
/// How long an answer may take beyond the wait that the call asked for. The time doubles after each
/// call that gets no answer.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const RETRY: BackOff = BackOff::new(FIRST_RETRY, Duration::from_secs(1));
/// Even a caller that does not wait gets this many tries, so that one stale connection cannot make
/// it fail.
const FEWEST_TRIES: u32 = 3;
/// How long past the end of a bounded wait its last answer may take.
pub(super) const LAST_ANSWER_TIME: Duration = Duration::from_secs(2);
/// Even a caller that does not wait allows this long to connect and get an answer.
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(3);

/// What a waiting claim has to report.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The claim is waiting in the queue.
    Waiting(&'a QueueStatus),
    /// The time limit has passed, but the claim waits for up to this much longer, because only a
    /// pause or a holder that looks dead is blocking it.
    Extended(&'a QueueStatus, Duration),
    /// A try failed with this error, and another will follow.
    Retrying(&'a Error),
}

pub(super) type ProgressCallback = Arc<dyn Fn(Progress) + Send + Sync>;

/// One claim that is ready to be made.
#[derive(Clone)]
pub(super) struct Acquisition {
    pub shared: Arc<ClientInner>,
    pub key: Key,
    pub request: Request,
    pub reporter: Option<ProgressCallback>,
    pub longest_poll: Duration,
}

impl Acquisition {
    /// Waits for the grant until `end`, or without limit.
    pub async fn acquire_by(&self, mut end: Option<Instant>) -> Result<Guard> {
        let host = &*self.shared.host;
        let mut joined = self.join();
        let mut poll = if self.reporter.is_some() { Duration::ZERO } else { FIRST_POLL };
        let (mut answer_timeout, mut failures) = (FIRST_TIMEOUT, 0);
        let only_tries = end.is_some_and(|end| end <= host.now());
        let mut wait_end = if only_tries { WaitEnd::ByBackend } else { WaitEnd::ByCaller };
        let mut extension = WaitExtension::default();
        let first_answer_by = host.now() + FIRST_ANSWER_TIME;
        loop {
            let sent = host.now();
            let wait = wait_end.next_wait(end.map(|end| end - sent), poll);
            let gives_up = matches!(wait, Wait::ThenGiveUp(_));
            let last_answer_by = end.map(|end| first_answer_by.max(end + LAST_ANSWER_TIME));
            let due = sent + wait.duration();
            // A call that tells the backend to give up gets only half of the spare time, which
            // leaves the other half for another try.
            let spare = last_answer_by.map(|by| (by - due) / if gives_up { 2 } else { 1 });
            let allowed = spare.map_or(answer_timeout, |spare| spare.min(answer_timeout));
            let asking = self.shared.claims.claim(&self.key, joined.request(), wait);
            let error = match host.before(due + allowed, asking).await {
                Some(Ok(ClaimStatus::Held(grant))) => {
                    if host.now() < Deadline::new(sent, &grant).renew_at + grant.lease / 3 {
                        return Ok(Guard::new(joined, sent, grant));
                    }
                    // Too little of the lease is left to start work. Asking again renews the claim.
                    Error::Unreachable("the grant took too long to arrive".into())
                }
                Some(Ok(
                    ref status @ (ClaimStatus::Waiting(ref queue) | ClaimStatus::Busy(ref queue)),
                )) => {
                    let (now, has_left) = (host.now(), matches!(status, ClaimStatus::Busy(_)));
                    // After a failed try the claim must still be released, because that try's
                    // request may yet arrive and join the queue again.
                    if has_left && failures == 0 {
                        joined.forget();
                    }
                    if has_left || wait_end.is_reached(end, now) {
                        let Some(until) = extension.until(&self.request, queue, now) else {
                            // Leave before returning, since the caller may exit at once and its
                            // claim would then block others.
                            host.before(now + LAST_ANSWER_TIME, joined.leave(None)).await;
                            return Err(Error::NotAcquired(Box::new(queue.clone())));
                        };
                        if has_left {
                            joined = self.join();
                        }
                        if end.replace(until) != Some(until) {
                            self.report(Progress::Extended(queue, until - now));
                        }
                        wait_end = WaitEnd::Extended;
                    }
                    self.report(Progress::Waiting(queue));
                    // Each call renews the claim. These times are short enough that a call which
                    // hangs leaves time for another within the lease.
                    poll = self.longest_poll.min(queue.lease * 3 / 10);
                    answer_timeout = (queue.lease / 4).max(FIRST_POLL);
                    failures = 0;
                    continue;
                }
                Some(Err(error @ (Error::Lost(_) | Error::Revoked(_)))) => {
                    joined = self.join();
                    error
                }
                Some(Err(error @ Error::Unreachable(_))) => error,
                Some(Err(error)) => return Err(error),
                None => {
                    if gives_up {
                        wait_end = WaitEnd::ByCaller;
                    }
                    answer_timeout = (answer_timeout * 2).min(DEFAULT_LEASE);
                    Error::unreachable(format!("no answer came within {allowed:.1?}"))
                }
            };
            failures += 1;
            let has_passed = |time: Option<Instant>| time.is_some_and(|time| host.now() >= time);
            let has_tried_enough = failures >= FEWEST_TRIES && has_passed(end);
            // A call that got no answer may mean that the server was extending the wait. Only
            // another try can tell that from an outage.
            let must_ask = gives_up && wait_end == WaitEnd::ByCaller;
            if has_passed(last_answer_by) || (has_tried_enough && !must_ask) {
                return Err(Error::unreachable(error));
            }
            self.report(Progress::Retrying(&error));
            let retry = RETRY.delay(failures - 1).min(poll.max(FIRST_POLL));
            let left = end.map(|end| (end - host.now()).max(FIRST_RETRY * 2));
            // The time spent on a try counts as its back-off, since a waiter's claim is not renewed
            // between tries.
            host.sleep(left.map_or(retry, |left| left.min(retry)).saturating_sub(host.now() - due))
                .await;
        }
    }

    /// Repeats a call to the backend through an outage, for as long as a claim would be tried.
    pub async fn through_outage<T, Try: Future<Output = Result<T>>>(
        &self,
        end: Option<Instant>,
        call: impl Fn() -> Try,
    ) -> Result<T> {
        let host = &*self.shared.host;
        let last_answer_by = end.map(|end| end.max(host.now() + FIRST_ANSWER_TIME));
        let mut failures = 0;
        loop {
            let limit = host.now() + DEFAULT_LEASE;
            let limit = last_answer_by.map_or(limit, |by| by.min(limit));
            let error = match host.before(limit, call()).await {
                Some(Err(error @ Error::Unreachable(_))) => error,
                Some(result) => return result,
                None => Error::unreachable("no answer came"),
            };
            failures += 1;
            let has_passed = |time: Option<Instant>| time.is_some_and(|time| host.now() >= time);
            if has_passed(last_answer_by) || failures >= FEWEST_TRIES && has_passed(end) {
                return Err(error);
            }
            self.report(Progress::Retrying(&error));
            host.sleep(RETRY.delay(failures - 1)).await;
        }
    }

    fn join(&self) -> JoinedClaim {
        let mut request = self.request.clone();
        request.ticket.id = self.shared.host.new_id();
        JoinedClaim::new(self.shared.clone(), self.key.clone(), Arc::new(request))
    }

    pub fn report(&self, progress: Progress) {
        if let Some(reporter) = &self.reporter {
            reporter(progress);
        }
    }
}

/// How a bounded wait comes to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WaitEnd {
    /// The backend takes the claim out of the queue. This is for a caller that does not wait.
    ByBackend,
    /// Each call asks to stay in the queue, and the caller takes the claim out. So the claim keeps
    /// its position if the wait is extended. `ByBackend` changes to this when a call gets no
    /// answer: the claim API does not answer while it extends a wait, which looks like an outage.
    ByCaller,
    /// The limit has passed. The caller takes the claim out once its [`WaitExtension`] is over.
    Extended,
}

impl WaitEnd {
    fn next_wait(self, left: Option<Duration>, poll: Duration) -> Wait {
        match (self, left) {
            (Self::ByBackend, Some(left)) => Wait::ThenGiveUp(left),
            (Self::ByCaller, Some(left)) => Wait::ThenStay(left.min(poll)),
            (Self::Extended, Some(left)) => Wait::ThenStay(left.min(CHECK_INTERVAL)),
            _ => Wait::ThenStay(poll),
        }
    }

    /// Whether the wait is over, so that the claim may stay in the queue only if it is extended.
    fn is_reached(self, end: Option<Instant>, now: Instant) -> bool {
        match self {
            Self::ByBackend => false,
            Self::ByCaller => end.is_some_and(|end| now >= end),
            Self::Extended => true,
        }
    }
}
