//! How long to wait for an exchange, so that a slow backend is not mistaken for a dead one.

use std::time::Duration;

use crate::host::Host;
use crate::lock::{Error, Result};

/// The longest that anything waits for a store.
pub const LONGEST_TRY: Duration = Duration::from_secs(10);

/// The time that an exchange usually gets. A slow spell raises the estimate no further than this,
/// so that a renewal on a default lease still has time for another try after the spell.
pub const USUAL_TRY: Duration = Duration::from_secs(3);

/// Estimates the time limit for an exchange from the moving mean and deviation of earlier ones.
///
/// The limit is a multiple of the mean, since most exchanges take one round trip, and one that
/// reads a busy queue can take six. Giving up too soon is costly: it takes more exchanges to learn
/// which writes were made.
#[derive(Default)]
pub struct TimeoutEstimator {
    last: Duration,
    mean: Duration,
    deviation: Duration,
}

impl TimeoutEstimator {
    pub fn note(&mut self, took: Duration, was_answered: bool) {
        self.last = took;
        if was_answered && self.mean.is_zero() {
            self.mean = took;
        } else if was_answered {
            self.deviation = (self.deviation * 3 + self.mean.abs_diff(took)) / 4;
            self.mean = (self.mean * 7 + took) / 8;
        }
    }

    /// The least time to allow the next exchange. It doubles with each one that is given up.
    pub fn least(&self) -> Duration {
        let estimate = ((self.mean + self.deviation) * 4).min(USUAL_TRY);
        (self.last * 2).max(estimate).min(LONGEST_TRY)
    }
}

pub fn no_answer(waited: Duration) -> Error {
    Error::unreachable(format!("the backend did not answer within {waited:.1?}"))
}

/// Runs a call to a server, and fails it after [`LONGEST_TRY`].
pub async fn with_timeout<T>(host: &dyn Host, work: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = host.before(host.now() + LONGEST_TRY, work).await;
    answer.unwrap_or_else(|| Err(no_answer(LONGEST_TRY)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_quick_exchange_does_not_make_the_slow_ones_forgotten() {
        let mut time_limit = TimeoutEstimator::default();
        for took in [500, 160, 700, 160, 160].repeat(10) {
            time_limit.note(MS * took, true);
        }
        assert!(time_limit.least() > MS * 700, "{:?}", time_limit.least());
        (0..50).for_each(|_| time_limit.note(MS, true));
        assert!(time_limit.least() < MS * 10, "{:?}", time_limit.least());
    }

    #[test]
    fn an_outage_is_forgotten_with_the_first_answer() {
        let mut time_limit = TimeoutEstimator::default();
        time_limit.note(MS * 3000, false);
        assert_eq!(time_limit.least(), MS * 6000);
        time_limit.note(MS, true);
        assert!(time_limit.least() < MS * 10);
    }
}
