//! Waiting for a holder to stop, once it was told that it no longer holds.

use std::time::Duration;

use crate::lock::Instant;
use crate::operator::pods::Presence;

#[derive(Clone, Copy, Debug)]
pub struct Drain {
    lease_end: Instant,
    grace_end: Option<Instant>,
    lease: Duration,
    proven: bool,
}

impl Drain {
    /// `now` must be after the holder's marks were removed.
    pub fn begin(now: Instant, lease: Duration) -> Self {
        Self { lease_end: now + lease, grace_end: None, lease, proven: false }
    }

    /// For one who was never told that it holds.
    pub fn needless() -> Self {
        Self { proven: true, ..Self::begin(Instant::default(), Duration::ZERO) }
    }

    /// When the holder, whose pod is now like this, counts as stopped.
    pub fn end(&mut self, pod: Presence, now: Instant) -> Instant {
        // A container that starts after this finds no marks.
        self.proven |= pod.last_seen().is_some_and(|pod| pod.has_stopped());
        let grace_end = match pod {
            Presence::Here(pod) => pod.grace_end,
            _ => self.grace_end.and(Some(now)),
        };
        // A deletion that is forced during the grace period proves as little as any other.
        self.grace_end = match (self.grace_end, grace_end) {
            (Some(first), Some(latest)) => Some(first.min(latest + self.lease)),
            (first, latest) => first.or(latest),
        };
        if self.proven { now } else { self.lease_end.max(self.grace_end.unwrap_or_default()) }
    }
}
