//! How long to wait before another try.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Doubling this many times takes any first delay to its limit.
const MOST_DOUBLINGS: u32 = 32;

/// Delays that double from `first` up to `longest`. They have no random part, so that a simulation
/// can replay them.
#[derive(Clone, Copy, Debug)]
pub struct BackOff(ExponentialBuilder);

impl BackOff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self(
            ExponentialBuilder::new()
                .with_min_delay(first)
                .with_max_delay(longest)
                .without_max_times(),
        )
    }

    /// The delay after a failure that follows `earlier` others in a row.
    pub fn delay(self, earlier: u32) -> Duration {
        // Without a seed, backon would draw one from the thread's random source.
        let mut delays = self.0.with_jitter_seed(0).build();
        delays.nth(earlier.min(MOST_DOUBLINGS) as usize).expect("the delays never end")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit() {
        let back_off = BackOff::new(Duration::from_millis(250), Duration::from_millis(1500));
        let delays = [0, 1, 2, 3, u32::MAX].map(|earlier| back_off.delay(earlier).as_millis());
        assert_eq!(delays, [250, 500, 1000, 1500, 1500]);
    }
}
