//! What a process remembers of its root, by which it tells lost data from first use.

use std::time::Duration;

use super::settings::Origin;
use crate::lock::Instant;

#[derive(Default)]
pub struct History {
    origin: Option<Origin>,
    longest_lease: Duration,
    grants_resume: Instant,
}

impl History {
    /// Notes the root's settings. `now` must be after they were read.
    pub fn note(&mut self, origin: Origin, max_lease: Duration, now: Instant) {
        if self.origin.replace(origin).is_some_and(|known| known != origin) {
            tracing::warn!("dlock's nodes in ZooKeeper were lost, so new grants pause");
            self.grants_resume = now + self.longest_lease;
        }
        self.longest_lease = self.longest_lease.max(max_lease);
    }

    /// How much longer a holder whose node was lost may be at work.
    pub fn paused_for(&self, now: Instant) -> Option<Duration> {
        (now < self.grants_resume).then(|| self.grants_resume - now)
    }
}
