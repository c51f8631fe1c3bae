//! The task that renews a guard's grant.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::select_all;
use tokio::sync::{Notify, watch};

use super::target::ClaimTarget;
use crate::engine::renewal;
use crate::lock::{Deadline, Error, Grant, Instant, Key};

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
    hand_over: Notify,
    lease_state: watch::Receiver<LeaseState>,
}

impl Renewer {
    /// Renews `grant`, whose request was sent at `sent`, until `stop` is called.
    pub(super) fn start(target: ClaimTarget, sent: Instant, grant: Grant) -> Arc<Self> {
        let deadline = Deadline::new(sent, &grant);
        let (publish, lease_state) = watch::channel(LeaseState { deadline, lost: None });
        let ready = target.request.ready.into();
        let (renew_now, stop, hand_over) = Default::default();
        let renewer =
            Arc::new(Self { target, grant, ready, renew_now, stop, hand_over, lease_state });
        renewer.target.shared.host.spawn(Box::pin(renewer.clone().keep(sent, publish)));
        renewer
    }

    /// The grant as it was first given.
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// Whether the grant is still being renewed.
    pub fn is_kept(&self) -> bool {
        self.is_held() && self.lease_state.has_changed().is_ok()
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

    /// Stops renewing, and tells the holder to stop by its present deadline.
    pub fn hand_over(&self) {
        self.hand_over.notify_one();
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
            () = self.hand_over.notified() => {
                let cause = Error::Revoked("its shard is no longer this program's".into());
                return publish.send_modify(|lease_state| lease_state.lost = Some(cause));
            }
            loss = renewal::keep(&*shared.host, grant, &self.renew_now, renew, renewed) => loss,
        };
        publish.send_replace(LeaseState { deadline: loss.deadline, lost: Some(loss.error) });
    }
}

/// The state of several locks as one: safe for as long as all of them are.
pub(super) fn combine(renewers: &[&Arc<Renewer>]) -> watch::Receiver<LeaseState> {
    let mut states: Vec<_> = renewers.iter().map(|renewer| renewer.lease_state()).collect();
    let keys: Vec<_> = renewers.iter().map(|renewer| renewer.target.key.clone()).collect();
    let (publish, combined) = watch::channel(earliest(&keys, &mut states));
    renewers[0].target.shared.host.spawn(Box::pin(async move {
        while publish.borrow().lost.is_none() {
            let changes = states.iter_mut().map(|state| Box::pin(state.changed()));
            if select_all(changes).await.0.is_err() {
                return;
            }
            publish.send_replace(earliest(&keys, &mut states));
        }
    }));
    combined
}

fn earliest(keys: &[Key], states: &mut [watch::Receiver<LeaseState>]) -> LeaseState {
    let states = keys.iter().zip(states).map(|(key, state)| {
        let LeaseState { deadline, lost } = state.borrow_and_update().clone();
        let lost = lost.map(|error| match error {
            Error::Lost(cause) => Error::Lost(format!("{key}: {cause}")),
            Error::Revoked(cause) => Error::Revoked(format!("{key}: {cause}")),
            error => error,
        });
        LeaseState { deadline, lost }
    });
    let earlier = |one: LeaseState, other: LeaseState| LeaseState {
        deadline: one.deadline.earlier(other.deadline),
        lost: one.lost.or(other.lost),
    };
    states.reduce(earlier).expect("a guard has at least one lock")
}
