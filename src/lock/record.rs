//! A key's queue, and the answer to a claim.

use std::time::Duration;

use super::status::{HolderInfo, QueueStatus};
use super::{Claim, Ending, Grant, WallTime, admitted, detail};

/// Every claim on one key: the holders, then the waiters in the order in which they are served.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The claims.
    pub claims: Vec<Claim>,
}

impl Record {
    /// The claims that hold the lock.
    pub fn holders(&self) -> &[Claim] {
        &self.claims[..self.holder_count()]
    }

    /// The claims that wait, the next one first.
    pub fn waiters(&self) -> &[Claim] {
        &self.claims[self.holder_count()..]
    }

    fn holder_count(&self) -> usize {
        self.claims.partition_point(|claim| claim.holding.is_some())
    }

    /// The claim with this id.
    pub fn find(&self, id: &str) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.id() == id)
    }

    /// A number that changes when holders or waiters do, and not at a renewal. It is 0 when free.
    pub fn fingerprint(&self) -> u64 {
        let mut sum = crc32fast::Hasher::new();
        for claim in &self.claims {
            let ready = claim.holding.as_ref().is_some_and(|holding| holding.ready);
            sum.update(claim.id().as_bytes());
            sum.update(&[0, u8::from(ready), u8::from(claim.ending().is_some())]);
            sum.update(&claim.token().unwrap_or(0).to_le_bytes());
        }
        (self.claims.len() as u64) << 32 | u64::from(sum.finalize())
    }

    /// The queue as the claim `id` sees it. A claim that is not in the queue is treated as the
    /// last.
    pub fn queue(&self, id: &str, lease: Duration, now: WallTime) -> QueueStatus {
        let waiters = self.waiters();
        let ahead = waiters.iter().position(|claim| claim.id() == id).unwrap_or(waiters.len());
        let in_the_way = &self.claims[..self.holder_count() + ahead];
        let any_dead = self.holders().iter().any(|claim| claim.looks_dead(now));
        let fits_beside_live = || {
            let live = self.holders().iter().filter(|claim| !claim.looks_dead(now));
            let with_own = live.chain(waiters.get(ahead)).map(|claim| &*claim.request);
            admitted(with_own.clone()) == with_own.count()
        };
        let leases = in_the_way.iter().filter(|claim| !claim.is_foreign());
        let longest_lease = || leases.map(|claim| claim.request.lease).max();
        QueueStatus {
            position: ahead + 1,
            holders: self.holders().iter().map(HolderInfo::from).collect(),
            lease,
            paused_for: None,
            worth_watching: (any_dead && fits_beside_live()).then(longest_lease).flatten(),
        }
    }
}

/// The answer to a request for the lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimStatus {
    /// The claim holds the lock.
    Held(Grant),
    /// The claim is waiting in the queue.
    Waiting(QueueStatus),
    /// The claim gave up waiting, and has left the queue.
    Busy(QueueStatus),
}

impl From<&Claim> for HolderInfo {
    fn from(claim: &Claim) -> Self {
        Self {
            name: claim.request.holder.to_string(),
            token: claim.token().unwrap_or(0),
            slot: claim.slot,
            mode: claim.request.mode,
            since: claim.holding.as_ref().map_or(claim.renewed_at, |holding| holding.since),
            cluster: claim.request.detail(detail::CLUSTER).map(str::to_owned),
            kept_until: match claim.ending() {
                Some(Ending::KeptUntil(until)) => Some(*until),
                _ => None,
            },
        }
    }
}
