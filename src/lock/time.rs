//! Monotonic time and wall-clock time. Mutual exclusion depends only on monotonic time.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A reading of one machine's monotonic clock, which keeps running while the machine is suspended.
///
/// It is the time since boot, so processes on the same machine can share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub Duration);

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, earlier: Duration) -> Self {
        Self(self.0.saturating_sub(earlier))
    }
}

impl Sub for Instant {
    type Output = Duration;

    /// Zero when `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// Milliseconds since 1970 by some machine's wall clock. It is shown to people and used as a hint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WallTime(pub u64);

impl WallTime {
    /// A token above all that were given out before this time. This works because every store's
    /// tokens start no higher than the time in microseconds, and rise more slowly than it does.
    pub(crate) fn token_floor(self) -> super::Token {
        self.0.saturating_add(1).saturating_mul(1000)
    }

    /// The same time, for printing.
    pub fn timestamp(self) -> jiff::Timestamp {
        i64::try_from(self.0)
            .ok()
            .and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok())
            .unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<jiff::Timestamp> for WallTime {
    fn from(time: jiff::Timestamp) -> Self {
        Self(time.as_millisecond().try_into().unwrap_or(0))
    }
}

impl Add<Duration> for WallTime {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        let ms = later.as_millis().try_into().unwrap_or(u64::MAX);
        Self(self.0.saturating_add(ms))
    }
}

impl Sub for WallTime {
    type Output = Duration;

    /// Zero when `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}
