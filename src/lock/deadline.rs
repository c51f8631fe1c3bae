//! How long a holder may work.

use std::time::Duration;

use super::{Instant, Slot, Token};

/// The answer that a claim holds the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The fencing token.
    pub token: Token,
    /// The holder's number, on a lock with several permits.
    pub slot: Option<Slot>,
    /// How long the grant is safe, counted from when the request was *sent*. This includes the time
    /// spent waiting, so it can be more than a lease.
    pub valid_for: Duration,
    /// How long the claim lasts after each renewal.
    pub lease: Duration,
}

/// The times that follow from one [`Grant`], by the holder's own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline {
    /// When to renew, which is after a third of the lease.
    pub renew_at: Instant,
    /// Without a renewal by this time, the lock counts as lost and the work is told to stop.
    pub warn_at: Instant,
    /// When the work must have stopped.
    pub stop_by: Instant,
}

impl Deadline {
    /// Time to stop the work by force, before anybody else could count the lease as over.
    const STOPPING_TIME: Duration = Duration::from_millis(40);

    /// The deadline for a grant whose request was sent at `sent`.
    pub fn new(sent: Instant, grant: &Grant) -> Self {
        let end = sent + grant.valid_for;
        // Clocks may differ in rate by 2%, over the wait as well as over the lease.
        let drift = grant.valid_for / 50;
        let stop_by = end - (drift + Self::STOPPING_TIME);
        Self {
            renew_at: end - grant.lease * 2 / 3,
            // This is late enough that the lock survives a stall of half a lease which begins just
            // as a renewal is due.
            warn_at: stop_by - grant.lease / 12,
            stop_by,
        }
    }

    /// The deadline for work that needs both grants.
    pub fn earlier(self, other: Self) -> Self {
        Self {
            renew_at: self.renew_at.min(other.renew_at),
            warn_at: self.warn_at.min(other.warn_at),
            stop_by: self.stop_by.min(other.stop_by),
        }
    }

    /// The deadline once the claim is known to be gone. The work is told to stop at once, and gets
    /// no more than the usual time between `warn_at` and `stop_by`.
    pub fn cut_short(self, now: Instant) -> Self {
        let stop_by = self.stop_by.min(now + (self.stop_by - self.warn_at));
        Self { renew_at: now, warn_at: now, stop_by }
    }
}
