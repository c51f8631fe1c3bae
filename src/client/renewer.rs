//! The task that renews a guard's grant.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Notify, watch};

use super::target::ClaimTarget;
use crate::engine::renewal;
use crate::lock::{Deadline, Error, Grant, Instant, Token};

/// How long a guard's lock is safe.
#[derive(Clone, Debug)]
pub struct LeaseState {
    /// The times that follow from the last renewal, by [`crate::host::now`].
    pub deadline: Deadline,
    /// Set once the lock cannot be kept. The work must then stop by the deadline.
    pub lost: Option<Error>,
}

/// What a guard and its renewal task share.
pub struct Renewer {
    target: ClaimTarget,
    grant: Grant,
    ready: AtomicBool,
    renew_now: Notify,
    stop: Notify,
    lease_state: watch::Receiver<LeaseState>,
}

impl Renewer {
    /// Renews `grant`, whose request was sent at `sent`, until `stop` is called.
    pub(super) fn start(target: ClaimTarget, sent: Instant, grant: Grant) -> Arc<Self> {
        let deadline = Deadline::new(sent, &grant);
        let (publish, lease_state) = watch::channel(LeaseState { deadline, lost: None });
        let ready = target.request.ready.into();
        let (renew_now, stop) = (Notify::new(), Notify::new());
        let renewer = Arc::new(Self { target, grant, ready, renew_now, stop, lease_state });
        renewer.target.shared.host.spawn(Box::pin(renewer.clone().keep(sent, publish)));
        renewer
    }

    pub fn token(&self) -> Token {
        self.grant.token
    }

    pub fn is_held(&self) -> bool {
        let lease_state = self.lease_state.borrow();
        lease_state.lost.is_none() && self.target.shared.host.now() < lease_state.deadline.warn_at
    }

    pub fn lease_state(&self) -> watch::Receiver<LeaseState> {
        self.lease_state.clone()
    }

    pub fn set_ready(&self, ready: bool) {
        if self.ready.swap(ready, Ordering::Relaxed) != ready {
            self.renew_now.notify_one();
        }
    }

    pub fn stop(&self) {
        self.stop.notify_one();
    }

    async fn keep(self: Arc<Self>, sent: Instant, publish: watch::Sender<LeaseState>) {
        let ClaimTarget { shared, key, request } = &self.target;
        let ready = || self.ready.load(Ordering::Relaxed);
        let renew = || shared.claims.renew(key, &request.ticket, self.grant.token, ready());
        let renewed = |deadline| publish.send_modify(|lease_state| lease_state.deadline = deadline);
        let grant = (sent, self.grant);
        let loss = tokio::select! {
            biased;
            () = self.stop.notified() => return,
            loss = renewal::keep(&*shared.host, grant, &self.renew_now, renew, renewed) => loss,
        };
        publish.send_replace(LeaseState { deadline: loss.deadline, lost: Some(loss.error) });
    }
}
