//! The heartbeats that this replica keeps alive: one for each backend, namespace and lease.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use compact_str::CompactString;
use tokio_util::task::AbortOnDropHandle;

use super::inbox::{Inbox, Input};
use super::location::LockLocation;
use crate::catalog::Catalog;
use crate::host::Host;
use crate::lock::{Deadline, HeartbeatRef, Instant};
use crate::operator::measures;
use crate::operator::spec::LockSpec;
use crate::operator::topics::Topic;
use crate::store::{Backend, Heartbeat, HeartbeatRenewal};

const SHORTEST_SHARED_LEASE: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct Heartbeats(HashMap<(usize, CompactString, Duration), Weak<HeartbeatHandle>>);

/// Keeps a heartbeat alive, and wakes its namespace's locks when it starts, lapses or changes.
pub struct HeartbeatHandle {
    renewals: Heartbeat,
    pub started: Instant,
    /// Heartbeats are looked up by their backend's address. Holding the backend keeps that address
    /// from being reused.
    _backend: Arc<dyn Backend>,
    _watching: AbortOnDropHandle<()>,
}

impl Heartbeats {
    pub fn get(
        &mut self,
        location: &LockLocation,
        spec: &LockSpec,
        catalog: &Catalog,
        inbox: &Inbox,
    ) -> Arc<HeartbeatHandle> {
        let known =
            self.0.entry((location.address(), spec.namespace.clone(), spec.lease)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let (owner, host) = (&catalog.cluster().id, catalog.host());
            let renewals = location.backend.heartbeat(&spec.namespace, owner, spec.lease);
            let topic = Topic::heartbeats(&spec.namespace);
            let watching =
                watch(host.clone(), renewals.clone(), location.name.clone(), topic, inbox.clone());
            let handle = Arc::new(HeartbeatHandle {
                renewals,
                started: host.now(),
                _backend: location.backend.clone(),
                _watching: AbortOnDropHandle::new(tokio::spawn(watching)),
            });
            *known = Arc::downgrade(&handle);
            handle
        })
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|_, handle| handle.strong_count() > 0);
    }
}

impl HeartbeatHandle {
    /// The reference that claims must carry, or `None` if the heartbeat is not known to be alive.
    pub fn reference(&self, now: Instant) -> Option<HeartbeatRef> {
        current(&self.renewals.borrow(), now).map(|renewal| renewal.reference.clone())
    }

    /// Until when the heartbeat's claims are safe. Nothing is known before its first renewal, or
    /// after it has lapsed.
    pub fn safe_until(&self) -> Option<Instant> {
        self.renewals.borrow().as_ref().map(|renewal| renewal.deadline.warn_at)
    }

    /// Whether about half of the lease has passed without a renewal. That still leaves time for
    /// another replica to take over. `None` if no renewal is known.
    pub fn is_overdue(&self, now: Instant) -> Option<bool> {
        let Deadline { renew_at, warn_at, .. } = self.renewals.borrow().as_ref()?.deadline;
        Some(now >= renew_at + (warn_at - renew_at) / 4)
    }
}

/// The lease for a lock that is past its namespace's limit on heartbeats. Such a lock makes no new
/// claim, but may have a holder from before an edit. Rounding up to one of a few long leases keeps
/// the extra heartbeats cheap, and never gives the holder less time than it counts on.
pub fn shared_lease(asked: Duration) -> Duration {
    let mut doubled = std::iter::successors(Some(SHORTEST_SHARED_LEASE), |it| it.checked_mul(2));
    doubled.find(|lease| *lease >= asked).unwrap_or(asked)
}

fn current(renewal: &Option<HeartbeatRenewal>, now: Instant) -> Option<&HeartbeatRenewal> {
    renewal.as_ref().filter(|renewal| now < renewal.deadline.warn_at)
}

async fn watch(
    host: Arc<dyn Host>,
    mut renewals: Heartbeat,
    backend: CompactString,
    topic: Topic,
    inbox: Inbox,
) {
    let mut last: Option<HeartbeatRenewal> = None;
    loop {
        let now = host.now();
        let renewal = current(&renewals.borrow_and_update(), now).cloned();
        match (&last, &renewal) {
            (None, None) => {}
            (Some(old), Some(new))
                if old.reference == new.reference && now < old.deadline.warn_at =>
            {
                let margin = old.deadline.stop_by - now;
                measures::RENEWAL_MARGIN
                    .with_label_values(&[&backend])
                    .observe(margin.as_secs_f64());
            }
            _ => inbox.send(Input::Wake(topic)),
        }
        last = renewal;
        let changed = match &last {
            Some(renewal) => host.before(renewal.deadline.warn_at, renewals.changed()).await,
            None => Some(renewals.changed().await),
        };
        if let Some(Err(_)) = changed {
            // The backend is gone, but the last renewal may stay valid for a while. Wake the locks
            // when it runs out.
            host.sleep_until(last.map_or(now, |renewal| renewal.deadline.warn_at)).await;
            return inbox.send(Input::Wake(topic));
        }
    }
}
