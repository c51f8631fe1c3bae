//! Puts a journal before the checker.

use std::time::Duration;

use itertools::Itertools;

use crate::history::{Attempt, Violation, check};
use crate::journal::Grant;

/// Marks on pods and `Acquired` on objects are advice: an operator that is down or cut off cannot
/// take them back. So they must exclude each other outright, but beside a later grant to a program
/// they count only as a resource that checks fencing tokens would count them.
///
/// A grant that is calm must also have kept its place in the queue, and its lock.
pub fn judge(grants: &[Grant]) -> Result<(), Violation> {
    let advice = grants.iter().filter(|grant| grant.is_advice()).map(Grant::attempt);
    check(&advice.collect_vec(), Duration::MAX)?;

    let by_key = grants.iter().into_group_map_by(|grant| (&grant.claim.lock, grant.claim.tag));
    let history = by_key.values().flat_map(|rivals| {
        rivals.iter().filter_map(|grant| match grant.is_advice() {
            true => fenced(grant, rivals),
            false => Some(grant.attempt()),
        })
    });
    check(&history.collect_vec(), Duration::MAX)
}

/// What is left of the grant once a higher token has been written. One that was written before
/// the grant was asked for is no excuse: then the token went back.
fn fenced(grant: &Grant, rivals: &[&Grant]) -> Option<Attempt> {
    let higher = rivals.iter().map(|rival| rival.work).filter(|w| w.token > grant.work.token);
    let fence = higher.map(|work| work.first_write).min().filter(|&at| at >= grant.claim.asked);
    let mut left = grant.clone();
    left.work.last_write = left.work.last_write.min(fence.unwrap_or(Duration::MAX));
    fence.is_none_or(|fence| grant.work.first_write < fence).then(|| left.attempt())
}
