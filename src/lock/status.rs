//! What a waiter is told about the queue.

use std::fmt;
use std::time::Duration;

use super::{ClaimMode, Slot, Token, WallTime, printable};

/// What stands between a claim and the lock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The claim's position among the waiters, from 1.
    pub position: usize,
    /// Who holds the lock.
    pub holders: Vec<HolderInfo>,
    /// The claim's own lease. The waiter must ask again within this time, or its claim expires.
    pub lease: Duration,
    /// How much longer new grants are paused, after a move or a possible loss of writes.
    pub paused_for: Option<Duration>,
    /// Set when the only holders that block the claim look dead by the wall clock. Waiting this
    /// long would prove whether they have expired.
    pub worth_watching: Option<Duration>,
}

impl fmt::Display for QueueStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMED: usize = 3;
        if let Some(left) = self.paused_for {
            let seconds = left.as_secs() + 1;
            return write!(
                f,
                "grants are paused for {seconds}s, after a move or a possible loss of writes"
            );
        }
        if self.holders.is_empty() {
            return f.write_str("others are ahead in the queue");
        }
        for (index, holder) in self.holders.iter().take(NAMED).enumerate() {
            write!(f, "{}{holder}", if index == 0 { "held by " } else { ", " })?;
        }
        match self.holders.len().saturating_sub(NAMED) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// A holder, as others may see it: without the id that would release it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HolderInfo {
    /// The name that the holder gave.
    pub name: String,
    /// The fencing token, or 0 for the holder of a foreign lock.
    pub token: Token,
    /// The holder's number, on a lock with several permits.
    pub slot: Option<Slot>,
    /// Exclusive or shared.
    pub mode: ClaimMode,
    /// When the lock was granted.
    pub since: WallTime,
    /// The cluster whose operator made the claim.
    pub cluster: Option<String>,
    /// Set when the holder has finished, but the lock stays taken until this time.
    pub kept_until: Option<WallTime>,
}

impl fmt::Display for HolderInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.name))?;
        if let Some(cluster) = &self.cluster {
            write!(f, " in cluster {}", printable(cluster))?;
        }
        match self.kept_until {
            Some(until) => write!(f, " (finished; taken until {:.0})", until.timestamp()),
            None => Ok(()),
        }
    }
}
