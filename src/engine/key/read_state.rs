//! Which parts of a key are yet to be read, and when it was last read.

use std::time::Duration;

use crate::lock::{Instant, Token};
use crate::store::Read;

/// The most ranges in one exchange, and the most entries that a read names one by one.
pub(super) const FEW: usize = 8;

#[derive(Default)]
pub struct Reads {
    /// The ranges of positions to read next, each as `(after, up_to)`.
    pub(super) wanted: Vec<(Token, Token)>,
    /// The next reads must not come from a cache.
    pub fresh: bool,
    /// The last read of the whole key missed, because the queue was being reordered.
    pub(super) has_missed: bool,
    /// The next reads include the first few entries.
    pub(super) wants_head: bool,
    /// If the store cannot read just the head, the head is read as a range that ends this many
    /// known entries past the first. The number grows while those entries turn out to be gone.
    pub(super) head_span: usize,
    /// A sweep asked for the next read, so every entry in it is watched for expiry.
    pub is_sweep: bool,
    /// When any part of the key was last read.
    pub any_at: Instant,
    /// When the whole key was last read.
    pub whole_at: Option<Instant>,
    /// When entries were last seen to leave.
    pub progress_at: Instant,
    /// The average time that each of those entries took to leave.
    pub time_per_entry: Duration,
}

impl Reads {
    pub fn want(&mut self, after: Token, up_to: Token) {
        if self.wanted.last() != Some(&(after, up_to)) {
            self.wanted.push((after, up_to));
        }
        // The list must not grow without limit while the store is unreachable.
        if self.wanted.len() > 1024 {
            self.join_ranges();
        }
    }

    pub fn want_all(&mut self) {
        self.want(0, Read::END);
    }

    pub fn are_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub fn has_read_whole(&self) -> bool {
        self.whole_at.is_some()
    }

    pub fn forget_whole(&mut self) {
        self.whole_at = None;
    }

    pub fn note_progress(&mut self, entries: usize, now: Instant) {
        self.time_per_entry = (now - self.progress_at) / entries as u32;
        self.progress_at = now;
    }

    /// Sorts and merges the wanted ranges into at most [`FEW`] that do not overlap.
    pub(super) fn join_ranges(&mut self) {
        self.wanted.sort_unstable();
        self.wanted.dedup_by(|(after, up_to), (_, end)| {
            let overlaps = after <= end;
            *end = if overlaps { *up_to.max(end) } else { *end };
            overlaps
        });
        if let Some(&(_, end)) = self.wanted.last().filter(|_| self.wanted.len() > FEW) {
            self.wanted.truncate(FEW);
            self.wanted[FEW - 1].1 = end;
        }
    }
}
