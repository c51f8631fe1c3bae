//! Limiting the total length of the paths of a session's ephemeral nodes.
//!
//! The transaction that ends a session lists their paths. If that is too long for
//! `jute.maxbuffer`, the ensemble stops and cannot read its own log again (ZOOKEEPER-4306).

use std::time::Duration;

use super::layout::name;
use crate::lock::Instant;

/// The limit on one session's paths. Servers can read a transaction of up to twice
/// `jute.maxbuffer`, which comes to 2 MiB by default. The margin is for nodes whose creation was
/// not answered, which a recount may miss.
pub const MAX_BYTES: usize = 900 * 1024;
pub(super) const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);

/// An estimate of the bytes that the session's ephemeral nodes take. It errs on the high side,
/// because it does not see other processes delete them.
#[derive(Default)]
pub struct Load {
    pub bytes: usize,
    pub(super) next_recount: Instant,
}

impl Load {
    /// Counts one more node below `parent`, if it fits.
    pub fn reserve(&mut self, parent: &str) -> bool {
        let fits = self.bytes + weight(parent) <= MAX_BYTES;
        self.bytes += if fits { weight(parent) } else { 0 };
        fits
    }

    pub fn free(&mut self, parent: &str) {
        self.bytes = self.bytes.saturating_sub(weight(parent));
    }
}

/// The most that one node adds to the transaction: its path, and that path's length.
pub fn weight(parent: &str) -> usize {
    parent.len() + 1 + name::LONGEST.len() + size_of::<i32>()
}
