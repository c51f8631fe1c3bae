//! Holding a lock, and giving it back.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::Client;
use crate::engine::renewal;
use crate::lock::{Deadline, Error, Grant, Instant, Key, Request, Result, Token};

/// A held lock. It is renewed in the background, and released when it is dropped.
///
/// Run the work beside [`Guard::lost`], and stop it when that fires. Before a program exits it
/// should call [`Guard::release`] or [`Client::flush`], since a release on drop takes a moment.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    joined: Joined,
    token: Token,
    tenure: watch::Receiver<Tenure>,
    controls: Arc<Controls>,
}

/// How long a guard's lock is safe.
#[derive(Clone, Debug)]
pub struct Tenure {
    /// The times that follow from the last renewal, by [`crate::host::now`].
    pub deadline: Deadline,
    /// Set once the lock cannot be kept. The work must then stop by the deadline.
    pub lost: Option<Error>,
}

#[derive(Default)]
struct Controls {
    ready: AtomicBool,
    nudge: Notify,
    stop: Notify,
}

impl Guard {
    pub(super) fn new(mut joined: Joined, sent: Instant, grant: Grant) -> Self {
        joined.lease = grant.lease;
        let deadline = Deadline::new(sent, &grant);
        let (publish, tenure) = watch::channel(Tenure { deadline, lost: None });
        let controls =
            Arc::new(Controls { ready: joined.request().ready.into(), ..Controls::default() });
        let (Subject { client, key, request }, shared) = (joined.subject.clone(), controls.clone());
        joined.subject.client.host.spawn(Box::pin(async move {
            let ready = || shared.ready.load(Ordering::Relaxed);
            let renew = || client.claims.renew(&key, &request.ticket, grant.token, ready());
            let renewed = |deadline| publish.send_modify(|tenure| tenure.deadline = deadline);
            let loss = tokio::select! {
                biased;
                () = shared.stop.notified() => return,
                loss = renewal::keep(&*client.host, (sent, grant), &shared.nudge, renew, renewed) => loss,
            };
            publish.send_replace(Tenure { deadline: loss.deadline, lost: Some(loss.error) });
        }));
        Self { joined, token: grant.token, tenure, controls }
    }

    /// The fencing token. Send it with each write, for the resource to refuse a lower one.
    pub fn token(&self) -> Token {
        self.token
    }

    /// The lock's key.
    pub fn key(&self) -> &Key {
        &self.joined.subject.key
    }

    /// The name that others see.
    pub fn holder(&self) -> &str {
        &self.joined.request().holder
    }

    /// Whether it is safe to work at this instant.
    pub fn is_held(&self) -> bool {
        let tenure = self.tenure.borrow();
        tenure.lost.is_none() && self.joined.subject.client.host.now() < tenure.deadline.warn_at
    }

    /// Fires, with the cause, when the lock cannot be kept.
    ///
    /// If renewals fail, that is a twelfth of a lease before the work must have stopped.
    pub fn lost(&self) -> impl Future<Output = Error> + Send + 'static + use<> {
        let mut tenure = self.tenure.clone();
        async move {
            let last = tenure.wait_for(|tenure| tenure.lost.is_some()).await;
            let cause = last.ok().and_then(|tenure| tenure.lost.clone());
            cause.unwrap_or_else(|| Error::Lost("it was released".into()))
        }
    }

    /// Each new deadline, for work that enforces it by other means.
    pub fn tenure(&self) -> watch::Receiver<Tenure> {
        self.tenure.clone()
    }

    /// Says whether the holder serves. Through the operator, its pod has the held label while it does.
    pub fn set_ready(&self, ready: bool) {
        if self.controls.ready.swap(ready, Ordering::Relaxed) != ready {
            self.controls.nudge.notify_one();
        }
    }

    /// Releases the lock, trying for up to a lease. After an error it is left to expire.
    pub async fn release(self) -> Result<()> {
        self.leave(None).await
    }

    /// Releases the lock, but leaves it taken until `duration` after its grant.
    pub async fn release_after(self, duration: Duration) -> Result<()> {
        self.leave(Some(duration)).await
    }

    async fn leave(mut self, keep_for: Option<Duration>) -> Result<()> {
        self.controls.stop.notify_one();
        self.joined.keep_for = keep_for;
        let result = self.joined.subject.release(keep_for, self.joined.lease).await;
        self.joined.forget();
        result
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.controls.stop.notify_one();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("key", self.key()).field("token", &self.token).finish()
    }
}

/// A claim that may be in a queue. Dropping it takes the claim out.
pub(super) struct Joined {
    subject: Subject,
    lease: Duration,
    keep_for: Option<Duration>,
    gone: bool,
}

impl Joined {
    pub fn new(client: Client, key: Key, request: Arc<Request>) -> Self {
        let lease = request.lease;
        Self { subject: Subject { client, key, request }, lease, keep_for: None, gone: false }
    }

    pub fn request(&self) -> &Arc<Request> {
        &self.subject.request
    }

    /// Notes that there is nothing to take out.
    pub fn forget(&mut self) {
        self.gone = true;
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.gone {
            return;
        }
        let (subject, keep_for, lease) = (self.subject.clone(), self.keep_for, self.lease);
        let leaving = self.subject.client.leaving.token();
        self.subject.client.host.spawn(Box::pin(async move {
            if let Err(error) = subject.release(keep_for, lease).await {
                tracing::debug!(key = %subject.key, %error, "a claim is left to expire");
            }
            drop(leaving);
        }));
    }
}

#[derive(Clone)]
struct Subject {
    client: Client,
    key: Key,
    request: Arc<Request>,
}

impl Subject {
    /// Tries for a lease, by when the claim has expired anyway.
    async fn release(&self, keep_for: Option<Duration>, lease: Duration) -> Result<()> {
        let Client { claims, host, .. } = &self.client;
        let end = host.now() + lease;
        let mut patience = lease / 4;
        loop {
            let releasing = claims.release(&self.key, &self.request.ticket, keep_for);
            let error = match host.before(end.min(host.now() + patience), releasing).await {
                Some(Err(error @ Error::Unreachable(_))) => error,
                Some(result) => return result,
                None => {
                    patience *= 2;
                    Error::Unreachable("the release got no answer".into())
                }
            };
            if host.now() >= end {
                return Err(error);
            }
            host.sleep(lease / 60).await;
        }
    }
}
