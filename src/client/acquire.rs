//! Describing a claim, and waiting for its grant.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::extension::{CHECK_INTERVAL, WaitExtension};
use super::guard::{Guard, JoinedClaim};
use super::inner::ClientInner;
use crate::lock::{
    BackOff, ClaimMode, ClaimStatus, Deadline, Error, Instant, Key, QueueStatus, Request, Result,
};
use crate::store::Wait;

/// The lease of a claim that does not set one.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// How long the first call waits. This must suit any lease, because the operator has not yet said
/// which lease applies.
const FIRST_POLL: Duration = Duration::from_millis(300);
/// How long an answer may take beyond the wait that the call asked for. The time doubles after each
/// call that gets no answer.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const RETRY: BackOff = BackOff::new(FIRST_RETRY, Duration::from_secs(1));
/// Even a caller that does not wait gets this many tries, so that one stale connection cannot make
/// it fail.
const FEWEST_TRIES: u32 = 3;
/// How long past the end of a bounded wait its last answer may take.
const LAST_ANSWER_TIME: Duration = Duration::from_secs(2);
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

type ProgressCallback = Box<dyn Fn(Progress) + Send + Sync>;

/// A claim that is yet to be made. Dropping an unfinished `acquire` leaves the queue.
#[must_use = "nothing happens until it is acquired"]
pub struct Lock {
    shared: Arc<ClientInner>,
    /// The key without its tag.
    key: Result<Key>,
    tag: Option<CompactString>,
    request: Request,
    reporter: Option<ProgressCallback>,
    longest_poll: Duration,
}

impl Lock {
    pub(super) fn new(
        shared: Arc<ClientInner>,
        namespace: Option<&str>,
        name: &str,
        holder: &str,
    ) -> Self {
        let request = Request::new("", holder, DEFAULT_LEASE);
        let key = match name.split_once('/') {
            // It is probably meant as a whole key, and would silently be another lock.
            Some((prefix, _)) if Some(prefix) == namespace => Err(Error::Invalid(format!(
                "the client is in the namespace {prefix} already: give {name:?} without it"
            ))),
            _ => Key::new(namespace, name, None),
        };
        Self { shared, key, tag: None, request, reporter: None, longest_poll: Duration::MAX }
    }

    /// Picks one of any number of independent locks under this name.
    pub fn tag(mut self, tag: &str) -> Self {
        self.tag = Some(tag.into());
        self
    }

    /// The name that others see. By default it is the pod's or the host's.
    pub fn holder(mut self, holder: &str) -> Self {
        self.request.holder = holder.into();
        self
    }

    /// How long the lock stays taken after a holder stops renewing it. Through the operator, the
    /// `DistributedLock` sets this instead.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.request.lease = lease;
        self
    }

    /// How many claims may hold the lock at once. Through the operator, the `DistributedLock` sets
    /// this instead.
    pub fn permits(mut self, permits: u32) -> Self {
        self.request.permits = permits;
        self
    }

    /// Asks to hold the lock together with other shared holders.
    pub fn shared(mut self) -> Self {
        self.request.mode = ClaimMode::Shared;
        self
    }

    /// Goes ahead of waiters with a lower priority. The default is 0.
    pub fn priority(mut self, priority: i32) -> Self {
        self.request.priority = priority;
        self
    }

    /// Keeps the held label off the pod until [`Guard::set_ready`].
    pub fn not_ready(mut self) -> Self {
        self.request.ready = false;
        self
    }

    /// Notes where the claim comes from; see [`crate::lock::detail`].
    #[doc(hidden)]
    pub fn detail(mut self, name: &str, value: &str) -> Self {
        self.request.details.insert(name.into(), value.into());
        self
    }

    /// Calls `reporter` each time that the claim finds it must wait longer.
    pub fn on_progress(mut self, reporter: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.reporter = Some(Box::new(reporter));
        self
    }

    /// Checks the queue at least this often while the claim waits. The default is about three times
    /// per lease. A grant is noticed at once either way.
    #[doc(hidden)]
    pub fn poll_every(mut self, interval: Duration) -> Self {
        self.longest_poll = interval.max(FIRST_POLL);
        self
    }

    /// Waits for the lock for as long as it takes, through outages too.
    pub async fn acquire(self) -> Result<Guard> {
        self.acquire_by(None).await
    }

    /// Waits for the lock for at most `limit`, and then fails with [`Error::NotAcquired`], or with
    /// [`Error::Unreachable`] if no answer has come a few seconds later.
    ///
    /// If only a pause after a failover, or a holder that looks dead, is blocking the claim by
    /// then, the call waits for up to one more pause or lease and reports [`Progress::Extended`].
    /// Otherwise callers with short limits could never get the lock again.
    pub async fn acquire_within(self, limit: Duration) -> Result<Guard> {
        let end = self.shared.host.now() + limit;
        self.acquire_by(Some(end)).await
    }

    /// Takes the lock if it is free. This is [`Lock::acquire_within`] with a limit of zero.
    pub async fn try_acquire(self) -> Result<Guard> {
        self.acquire_within(Duration::ZERO).await
    }

    async fn acquire_by(&self, mut end: Option<Instant>) -> Result<Guard> {
        let host = &*self.shared.host;
        let key = self.key.clone()?.with_tag(self.tag.as_deref())?;
        let mut joined = self.join(&key);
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
            let asking = self.shared.claims.claim(&key, joined.request(), wait);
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
                            joined = self.join(&key);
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
                    joined = self.join(&key);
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

    fn join(&self, key: &Key) -> JoinedClaim {
        let mut request = self.request.clone();
        request.ticket.id = self.shared.host.new_id();
        JoinedClaim::new(self.shared.clone(), key.clone(), Arc::new(request))
    }

    fn report(&self, progress: Progress) {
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
