//! What the plan of one shard and the balancing of all the shards tell each other.

use std::sync::Arc;

use compact_str::CompactString;

use super::decisions::AcquiredState;
use crate::lock::Token;
use crate::operator::pods::PodRef;

/// Where the balancing wants one shard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// The only pod that may get a new claim. While there is none, a waiter keeps its position.
    pub pod: Option<PodRef>,
    /// The token of the grant that must end for that. Naming the grant keeps an assignment that is
    /// out of date from stopping a holder that the balancing did not know of.
    pub ends: Option<Token>,
    /// All the lock's candidates, the best first, so that each shard need not sort them again.
    pub candidates: Arc<[PodRef]>,
}

/// Where one shard is.
#[derive(Clone, Debug, Default)]
pub struct ShardReport {
    pub acquired_state: AcquiredState,
    /// The pod that has the grant and is fit to keep it, with its token.
    pub holder: Option<(PodRef, Token)>,
    /// The pods that should have the shard if there is no such holder, the best first.
    pub preferred: Vec<PodRef>,
    /// The name of the holder in the shard's record, which may be a program or another cluster's pod.
    pub held_by: Option<CompactString>,
}
