//! Describing the claims to make.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use super::acquire::{Acquisition, DEFAULT_LEASE, FIRST_POLL, Progress, ProgressCallback};
use super::guard::Guard;
use super::inner::ClientInner;
use super::several;
use super::shards::Shards;
use crate::lock::{ClaimMode, Error, Instant, Key, Request, Result};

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
    /// The locks to take together with this one.
    others: Vec<Lock>,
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
        let (longest_poll, others) = (Duration::MAX, Vec::new());
        Self { shared, key, tag: None, request, reporter: None, longest_poll, others }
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

    /// Once the claim has waited this long, revokes the holders with a lower priority that are in
    /// its way. Through the operator, the `DistributedLock` sets this instead.
    pub fn preempt_after(mut self, wait: Duration) -> Self {
        self.request.preempt_after = Some(wait);
        self
    }

    /// Also takes `other`, which must come from the same client or a clone of it. The guard holds
    /// all of the locks or none, and is lost when any one is. Callers cannot deadlock, in whatever
    /// order they name the locks. At most 32 can be taken together.
    ///
    /// Each lock keeps its own settings, and later calls on the result change only the first.
    pub fn and(mut self, mut other: Self) -> Self {
        let further = std::mem::take(&mut other.others);
        self.others.push(other);
        self.others.extend(further);
        self
    }

    /// Makes the grant last this long after each renewal, for [`Guard::detach`].
    #[cfg(feature = "operator")]
    pub(crate) fn hold_for(mut self, duration: Duration) -> Self {
        self.request.hold_for = Some(duration);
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
        self.reporter = Some(Arc::new(reporter));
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

    /// Splits `count` shards evenly among the programs that call this on the same lock, and yields
    /// a guard for each shard that this program is given.
    ///
    /// When a shard must move, its [`Guard::lost`] completes: stop the work and drop the guard.
    /// Every program must give the same `count`, which is at most 1,000.
    pub fn shards(self, count: u32) -> Shards {
        let is_plain = self.tag.is_none()
            && self.others.is_empty()
            && self.request.permits == 1
            && self.request.mode == ClaimMode::Exclusive
            && self.request.preempt_after.is_none();
        let fault = "shards cannot go with tag, and, permits, shared or preempt_after";
        let acquisition =
            if is_plain { self.acquisition() } else { Err(Error::Invalid(fault.into())) };
        Shards::start(self.shared, acquisition, count)
    }

    /// Repeats a call to the backend through an outage, for as long as a claim with this limit on
    /// its wait would be tried.
    #[cfg(feature = "operator")]
    pub(crate) async fn through_outage<T, Try: Future<Output = Result<T>>>(
        &self,
        limit: Option<Duration>,
        call: impl Fn() -> Try,
    ) -> Result<T> {
        let end = limit.map(|limit| self.shared.host.now() + limit);
        self.acquisition()?.through_outage(end, call).await
    }

    async fn acquire_by(&self, end: Option<Instant>) -> Result<Guard> {
        if self.others.is_empty() {
            return self.acquisition()?.acquire_by(end).await;
        }
        let all = std::iter::once(self).chain(&self.others).map(Self::acquisition);
        Box::pin(several::acquire(all.collect::<Result<_>>()?, end)).await
    }

    fn acquisition(&self) -> Result<Acquisition> {
        Ok(Acquisition {
            shared: self.shared.clone(),
            key: self.key.clone()?.with_tag(self.tag.as_deref())?,
            request: self.request.clone(),
            reporter: self.reporter.clone(),
            longest_poll: self.longest_poll,
        })
    }
}
