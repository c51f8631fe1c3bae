//! A span of time in which a history may lack grants.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::lock::WallTime;

/// A span of time in which a history may lack grants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// Why grants may be missing.
    pub cause: GapCause,
    /// When the span began.
    pub since: WallTime,
    /// When the span ended, if that is known.
    pub until: Option<WallTime>,
}

/// Why a history may lack grants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GapCause {
    /// Grants were dropped to keep the history within its bounds.
    Dropped,
    /// Programs took the lock without this operator, which sees only some of their grants.
    Sampled,
    /// The holders changed, and no replica wrote that down.
    Unwatched,
    /// The stored history could not be read, and was begun again.
    Damaged,
    /// This replica was granting the lock when it last wrote the history. It removes the gap once
    /// it has written everything, so the gap stays if the replica is killed first.
    Unwritten(CompactString),
}

impl Gap {
    /// Widens this gap to cover `other` too.
    pub(super) fn cover(&mut self, other: &Self) {
        self.since = self.since.min(other.since);
        self.until = self.until.zip(other.until).map(|(own, other)| own.max(other));
    }

    /// Whether any part of the gap is at or after `time`.
    pub fn reaches(&self, time: WallTime) -> bool {
        self.until.is_none_or(|until| until >= time)
    }
}
