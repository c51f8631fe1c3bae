//! Letting other processes into the queue of a key that this one keeps writing.
//!
//! Whoever wrote last knows the version first, and so wins the next compare-and-swap too. A process
//! that is not in the queue yet gets there only in a break between writes, and nothing shows that
//! it is trying. So a writer takes breaks unasked, ever more rarely while nobody uses them.

use std::time::Duration;

use crate::lock::Instant;

/// Timers are no finer than this.
const SHORTEST_BREAK: Duration = Duration::from_millis(1);
const LONGEST_BREAK: Duration = Duration::from_millis(50);
/// The first stretch of writing lasts as long as this many breaks, and each next one twice that.
const FIRST_STRETCH: u32 = 8;
const LONGEST_STRETCH: u32 = 128;

/// This process's latest writes to a key, with no other's between them.
#[derive(Default)]
pub struct Streak {
    since: Instant,
    /// In breaks; 0 before the first write.
    stretch: u32,
    last_write_ended: Instant,
    /// Long enough for another process to fail a write, read, and write again.
    break_length: Duration,
}

impl Streak {
    /// Notes a write that was made.
    pub fn extend(&mut self, sent: Instant, now: Instant) {
        if self.stretch == 0 || sent - self.last_write_ended >= self.break_length {
            self.stretch = match self.break_ends() {
                Some(_) => LONGEST_STRETCH.min(self.stretch * 2),
                None => FIRST_STRETCH,
            };
            self.since = sent;
        }
        self.last_write_ended = now;
        self.break_length = ((now - sent) * 2).clamp(SHORTEST_BREAK, LONGEST_BREAK);
    }

    /// Until when the next write must wait, if it must.
    pub fn break_ends(&self) -> Option<Instant> {
        let is_due = self.last_write_ended - self.since > self.break_length * self.stretch;
        is_due.then_some(self.last_write_ended + self.break_length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the breaks in two seconds of writes that each take 1 ms, `gap` apart.
    fn breaks(gap: Duration) -> Vec<u128> {
        let (mut streak, mut now, mut breaks) = (Streak::default(), Instant::default(), Vec::new());
        while now.0 < Duration::from_secs(2) {
            if let Some(end) = streak.break_ends().filter(|end| now < *end) {
                breaks.push(now.0.as_millis());
                now = end;
            }
            let sent = now;
            now = now + Duration::from_millis(1);
            streak.extend(sent, now);
            now = now + gap;
        }
        breaks
    }

    #[test]
    fn a_writer_that_never_stops_takes_breaks_soon_and_then_rarely() {
        let breaks = breaks(Duration::ZERO);
        assert!(breaks[0] < 20 && breaks.len() < 12, "{breaks:?}");
        assert!(breaks.array_windows().all(|[one, next]| next - one < 300), "{breaks:?}");
    }

    #[test]
    fn a_writer_that_leaves_gaps_takes_none() {
        assert!(breaks(Duration::from_millis(2)).is_empty());
    }
}
