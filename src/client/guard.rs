//! Holding a lock, and giving it back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;

use super::inner::ClientInner;
use super::renewer::{self, LeaseState, Renewer};
use super::target::ClaimTarget;
use crate::lock::{Error, Grant, Instant, Key, Request, Result, Slot, Token};

/// A held lock. It is renewed in the background, and released when it is dropped.
///
/// Run the work concurrently with [`Guard::lost`], and stop the work when that completes. Before a
/// program exits it should call [`Guard::release`] or [`Client::flush`](super::Client::flush),
/// since a release on drop happens in the background.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    joined: JoinedClaim,
    renewer: Arc<Renewer>,
    shard: Option<u32>,
    /// The locks that were taken together with this one.
    others: Vec<Guard>,
    /// The state of this lock and the others as one, if there are others.
    combined: Option<watch::Receiver<LeaseState>>,
}

impl Guard {
    pub(super) fn new(mut joined: JoinedClaim, sent: Instant, grant: Grant) -> Self {
        joined.lease = grant.lease;
        let renewer = Renewer::start(joined.target.clone(), sent, grant);
        Self { joined, renewer, shard: None, others: Vec::new(), combined: None }
    }

    /// One guard for all of these. There must be at least one.
    pub(super) fn together(mut guards: Vec<Self>) -> Self {
        let renewers: Vec<_> = guards.iter().map(Self::renewer).collect();
        let combined = renewer::combine(&renewers);
        let mut first = guards.remove(0);
        (first.others, first.combined) = (guards, Some(combined));
        first
    }

    pub(super) fn for_shard(mut self, shard: u32) -> Self {
        self.shard = Some(shard);
        self
    }

    pub(super) fn renewer(&self) -> &Arc<Renewer> {
        &self.renewer
    }

    fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.others)
    }

    /// The fencing token. Send it with each write, so that the resource can refuse a lower one.
    /// Of several locks, it is the token of the one that was named first.
    pub fn token(&self) -> Token {
        self.renewer.grant().token
    }

    /// The key and the fencing token of each lock that the guard holds, in the order in which they
    /// were named.
    pub fn tokens(&self) -> impl Iterator<Item = (&Key, Token)> {
        self.all().map(|guard| (guard.key(), guard.token()))
    }

    /// A number from 0 to one less than the lock's permits, which no other holder has. It is always
    /// 0 on a lock with one permit, even for shared holders.
    pub fn slot(&self) -> Slot {
        self.renewer.grant().slot.unwrap_or(0)
    }

    /// The slot of each lock in [`Guard::tokens`], where the lock has several permits.
    #[cfg(feature = "operator")]
    pub(crate) fn slots(&self) -> impl Iterator<Item = Option<Slot>> {
        self.all().map(|guard| guard.renewer.grant().slot)
    }

    /// The shard's number, for a guard from [`Shards`](super::Shards).
    pub fn shard(&self) -> Option<u32> {
        self.shard
    }

    /// The lock's key.
    pub fn key(&self) -> &Key {
        &self.joined.target.key
    }

    /// The name that others see.
    pub fn holder(&self) -> &str {
        &self.joined.request().holder
    }

    /// Whether it is safe to work at this instant.
    pub fn is_held(&self) -> bool {
        self.all().all(|guard| guard.renewer.is_held())
    }

    /// Completes, with the cause, when the lock is lost.
    ///
    /// If renewals fail, this happens a twelfth of a lease before the work must have stopped.
    pub fn lost(&self) -> impl Future<Output = Error> + Send + 'static + use<> {
        let mut lease_state = self.lease_state();
        async move {
            let last = lease_state.wait_for(|lease_state| lease_state.lost.is_some()).await;
            let cause = last.ok().and_then(|lease_state| lease_state.lost.clone());
            cause.unwrap_or_else(|| Error::Lost("it was released".into()))
        }
    }

    /// Receives each new deadline, for a program that enforces the deadline by other means.
    #[doc(hidden)]
    pub fn lease_state(&self) -> watch::Receiver<LeaseState> {
        self.combined.clone().unwrap_or_else(|| self.renewer.lease_state())
    }

    /// Sets whether the holder is ready to serve. Through the operator, its pod has the held label
    /// only while it is ready.
    pub fn set_ready(&self, ready: bool) {
        self.all().for_each(|guard| guard.renewer.set_ready(ready));
    }

    /// Releases the lock, trying for up to a lease. After an error the claim is left to expire.
    pub async fn release(self) -> Result<()> {
        self.leave(None).await
    }

    /// Releases the lock, but leaves it taken until `duration` after its grant.
    pub async fn release_after(self, duration: Duration) -> Result<()> {
        self.leave(Some(duration)).await
    }

    /// Stops renewing without a release, so that the claim stays until it expires.
    #[cfg(feature = "operator")]
    pub(crate) fn detach(mut self) {
        self.joined.forget();
    }

    async fn leave(mut self, keep_for: Option<Duration>) -> Result<()> {
        self.all().for_each(|guard| guard.renewer.stop());
        if self.others.is_empty() {
            return self.joined.leave(keep_for).await;
        }
        let others = self.others.iter_mut().map(|other| &mut other.joined);
        let leaving = others.chain([&mut self.joined]).map(|joined| joined.leave(keep_for));
        join_all(leaving).await.into_iter().collect()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.renewer.stop();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("key", self.key()).field("token", &self.token()).finish()
    }
}

/// A claim that may be in a queue. Dropping this releases the claim in the background.
pub(super) struct JoinedClaim {
    target: ClaimTarget,
    lease: Duration,
    keep_for: Option<Duration>,
    gone: bool,
}

impl JoinedClaim {
    pub fn new(shared: Arc<ClientInner>, key: Key, request: Arc<Request>) -> Self {
        let lease = request.lease;
        Self { target: ClaimTarget { shared, key, request }, lease, keep_for: None, gone: false }
    }

    pub fn request(&self) -> &Arc<Request> {
        &self.target.request
    }

    /// Releases the claim. If this future is dropped half-way, dropping `self` finishes the release
    /// in the background.
    pub async fn leave(&mut self, keep_for: Option<Duration>) -> Result<()> {
        if self.gone {
            return Ok(());
        }
        self.keep_for = keep_for;
        let result = self.target.release(keep_for, self.lease).await;
        self.forget();
        result
    }

    /// Records that the claim has left the queue, so that it needs no release.
    pub fn forget(&mut self) {
        self.gone = true;
    }
}

impl Drop for JoinedClaim {
    fn drop(&mut self) {
        if self.gone {
            return;
        }
        let (target, keep_for, lease) = (self.target.clone(), self.keep_for, self.lease);
        let leaving = self.target.shared.leaving.token();
        self.target.shared.host.spawn(Box::pin(async move {
            if let Err(error) = target.release(keep_for, lease).await {
                tracing::debug!(key = %target.key, %error, "a claim is left to expire");
            }
            drop(leaving);
        }));
    }
}
