//! Describing a claim, and waiting for its grant.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::guard::{Guard, Joined};
use super::{Client, Shared};
use crate::lock::{Deadline, Error, Instant, Key, Mode, Queue, Request, Result, Standing};
use crate::store::Wait;

/// The lease of a claim that names none.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// The first wait, which must suit any lease because the operator has not yet said which applies.
const FIRST_POLL: Duration = Duration::from_millis(300);
/// How long past its wait an answer may take. It doubles each time that none comes.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// Even a caller that will not wait is not turned away by one stale connection.
const FEWEST_TRIES: u32 = 3;

/// What a waiting claim has to report.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// It is in the queue.
    Waiting(&'a Queue),
    /// It got no answer, and will try again.
    Retrying(&'a Error),
}

type Reporter = Box<dyn Fn(Progress) + Send + Sync>;

/// A claim that is yet to be made. Dropping an unfinished `acquire` leaves the queue.
#[must_use = "nothing happens until it is acquired"]
pub struct Lock {
    shared: Arc<Shared>,
    /// Without the tag.
    key: Result<Key>,
    tag: Option<CompactString>,
    request: Request,
    reporter: Option<Reporter>,
}

impl Lock {
    pub(super) fn new(client: &Client, name: &str) -> Self {
        let request = Request::new("", &client.holder, DEFAULT_LEASE);
        let key = Key::new(client.namespace.as_deref(), name, None);
        Self { shared: client.shared.clone(), key, tag: None, request, reporter: None }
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

    /// How long the lock outlives a holder that vanishes. Through the operator, the resource decides.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.request.lease = lease;
        self
    }

    /// How many may hold at once. Through the operator, the resource decides.
    pub fn permits(mut self, permits: u32) -> Self {
        self.request.permits = permits;
        self
    }

    /// Holds beside other shared holders.
    pub fn shared(mut self) -> Self {
        self.request.mode = Mode::Shared;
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
    pub fn detail(mut self, name: &str, value: &str) -> Self {
        self.request.details.insert(name.into(), value.into());
        self
    }

    /// Calls `reporter` each time that the claim finds it must wait longer.
    pub fn on_progress(mut self, reporter: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.reporter = Some(Box::new(reporter));
        self
    }

    /// Waits for the lock for as long as it takes, through outages too.
    pub async fn acquire(self) -> Result<Guard> {
        self.acquire_by(None).await
    }

    /// Waits for the lock for at most `limit`, and then fails with [`Error::NotAcquired`].
    pub async fn acquire_within(self, limit: Duration) -> Result<Guard> {
        let end = self.shared.host.now() + limit;
        self.acquire_by(Some(end)).await
    }

    /// Takes the lock if it is free, and otherwise fails with [`Error::NotAcquired`].
    ///
    /// It does wait in two cases, for about a lease: to prove that a holder which looks dead is
    /// dead, and while grants are paused after a failover. Otherwise a job that only ever tries
    /// would never get in again.
    pub async fn try_acquire(self) -> Result<Guard> {
        let host = &*self.shared.host;
        let mut watch_until = None;
        loop {
            // It tries again and again, since in the queue it would follow a live holder.
            let queue = match self.acquire_by(Some(host.now())).await {
                Err(Error::NotAcquired(queue)) => queue,
                result => return result,
            };
            let doubt = queue.paused_for.max(queue.worth_watching);
            let until =
                doubt.map(|doubt| *watch_until.get_or_insert(host.now() + doubt + FIRST_POLL * 2));
            if until.is_none_or(|until| host.now() >= until) {
                return Err(Error::NotAcquired(queue));
            }
            self.report(Progress::Waiting(&queue));
            host.sleep(FIRST_POLL).await;
        }
    }

    async fn acquire_by(&self, end: Option<Instant>) -> Result<Guard> {
        let host = &*self.shared.host;
        let key = self.key.clone()?.with_tag(self.tag.as_deref())?;
        let mut joined = self.join(&key);
        let mut poll = if self.reporter.is_some() { Duration::ZERO } else { FIRST_POLL };
        let (mut patience, mut retry, mut failures) = (FIRST_PATIENCE, FIRST_RETRY, 0);
        loop {
            let sent = host.now();
            let wait = match end.map(|end| end - sent) {
                Some(left) if left <= poll => Wait::ThenGiveUp(left),
                _ => Wait::ThenStay(poll),
            };
            let asking = self.shared.claims.claim(&key, joined.request(), wait);
            let answer = host.before(sent + wait.duration() + patience, asking).await;
            let error = match answer {
                Some(Ok(Standing::Held(grant))) => {
                    if host.now() < Deadline::new(sent, &grant).renew_at + grant.lease / 3 {
                        return Ok(Guard::new(joined, sent, grant));
                    }
                    // Too little of it is left to start work on. Asking again renews it.
                    Error::Unreachable("the grant took too long to arrive".into())
                }
                Some(Ok(Standing::Waiting(queue))) => {
                    self.report(Progress::Waiting(&queue));
                    // Each call renews the claim, and one that hangs leaves time for another.
                    (poll, patience) = (queue.lease * 3 / 10, (queue.lease / 4).max(FIRST_POLL));
                    (retry, failures) = (FIRST_RETRY, 0);
                    continue;
                }
                Some(Ok(Standing::Busy(queue))) => {
                    // After a try that got no answer, its join may yet arrive.
                    if failures == 0 {
                        joined.forget();
                    }
                    return Err(Error::NotAcquired(Box::new(queue)));
                }
                Some(Err(error @ (Error::Lost(_) | Error::Revoked(_)))) => {
                    joined = self.join(&key);
                    error
                }
                Some(Err(error @ Error::Unreachable(_))) => error,
                Some(Err(error)) => return Err(error),
                None => {
                    let error = Error::Unreachable(format!("no answer came within {patience:.1?}"));
                    patience = (patience * 2).min(DEFAULT_LEASE);
                    error
                }
            };
            failures += 1;
            if failures >= FEWEST_TRIES && end.is_some_and(|end| host.now() >= end) {
                return Err(Error::Unreachable(error.to_string()));
            }
            self.report(Progress::Retrying(&error));
            host.sleep(retry).await;
            retry = (retry * 2).min(LONGEST_RETRY).min(poll.max(FIRST_POLL));
        }
    }

    fn join(&self, key: &Key) -> Joined {
        let mut request = self.request.clone();
        request.ticket.id = self.shared.host.new_id();
        Joined::new(self.shared.clone(), key.clone(), Arc::new(request))
    }

    fn report(&self, progress: Progress) {
        if let Some(reporter) = &self.reporter {
            reporter(progress);
        }
    }
}
