//! Who holds, and who is served next. Each rule takes a key's claims in order of position.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;

use super::{Claim, ClaimMode, Ending, Request, Slot, Token};

/// How many claims at the front of the queue may hold the lock together. These claims are said to
/// be admitted.
///
/// Claims join only at the back, so a claim that is admitted stays admitted until it leaves.
pub fn admitted<'a>(queue: impl IntoIterator<Item = &'a Request>) -> usize {
    let mut occupancy = Occupancy::default();
    queue.into_iter().take_while(|request| occupancy.add(request)).count()
}

/// Finds a few claims that are enough to block `waiter`: it cannot hold the lock until one of them
/// leaves. `nearest_first` lists the claims ahead of the waiter, and the result is a range of
/// indices into that list.
pub fn in_the_way<'a>(
    waiter: &'a Request,
    nearest_first: impl IntoIterator<Item = &'a Request>,
) -> Range<usize> {
    let (mut occupancy, mut count) = (Occupancy::default(), 0);
    occupancy.add(waiter);
    for request in nearest_first {
        count += 1;
        if admitted([request, waiter]) < 2 {
            return count - 1..count;
        }
        if !occupancy.add(request) {
            break;
        }
    }
    0..count
}

/// The lowest slot that none of these claims has.
pub fn free_slot<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> Slot {
    let taken: HashSet<Slot> = claims.into_iter().filter_map(|claim| claim.slot).collect();
    (0..).find(|slot| !taken.contains(slot)).expect("a key has far fewer claims than numbers")
}

/// The indices of the holders to revoke so that `waiter` can hold. They are as few as will do: the
/// lowest priority goes first, and among equals the latest holder.
///
/// The result is empty if holders that are already leaving make enough room, or if room cannot be
/// made. A holder that was promised a time, with `hold_for` or after a finished run, is never
/// revoked, and neither is another program.
pub fn preempted(holders: &[&Claim], waiter: &Request) -> Vec<usize> {
    let is_revoked = |claim: &Claim| matches!(claim.ending(), Some(Ending::Revoked(_)));
    let gives_way = |claim: &Claim| {
        claim.request.priority < waiter.priority
            && claim.request.hold_for.is_none()
            && claim.ending().is_none()
            && !claim.is_foreign()
    };
    let staying = (0..holders.len()).filter(|index| !is_revoked(holders[*index]));
    let (mut lower, fixed): (Vec<_>, Vec<_>) = staying.partition(|at| gives_way(holders[*at]));
    let mut occupancy = Occupancy::default();
    if !occupancy.add(waiter) || !fixed.iter().all(|at| occupancy.add(&holders[*at].request)) {
        return Vec::new();
    }
    lower.sort_by_key(|at| Reverse(holders[*at].request.priority));
    lower.into_iter().skip_while(|at| occupancy.add(&holders[*at].request)).collect()
}

/// The order in which waiters should be served. The lower rank goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// The higher priority goes first.
    pub priority: Reverse<i32>,
    /// The position at which the waiter first joined the queue.
    pub arrival: Token,
}

/// The indices of the waiters that must go to the back for the queue to be in order of rank, in the
/// order in which to move them. The first `outdated` waiters date from an earlier epoch, and must
/// move whatever their rank.
pub fn out_of_turn(waiters: &[Rank], outdated: usize) -> Vec<usize> {
    let mut by_rank: Vec<usize> = (0..waiters.len()).collect();
    by_rank.sort_by_key(|&index| waiters[index]);
    let mut least = outdated;
    let may_stay = |&index: &usize| index >= std::mem::replace(&mut least, index);
    by_rank.into_iter().skip_while(may_stay).collect()
}

/// A count of claims that would hold the lock together, and the smallest limit that they set.
#[derive(Default)]
struct Occupancy {
    exclusive: usize,
    shared: usize,
    limit: Option<u32>,
}

impl Occupancy {
    /// Adds `request`, and returns whether all the claims added so far may hold together.
    fn add(&mut self, request: &Request) -> bool {
        match request.mode {
            ClaimMode::Exclusive => self.exclusive += 1,
            ClaimMode::Shared => self.shared += 1,
        }
        // One permit is the default, so on a shared claim it means that there is no limit.
        if request.mode == ClaimMode::Exclusive || request.permits > 1 {
            self.limit = Some(self.limit.map_or(request.permits, |l| l.min(request.permits)));
        }
        let Self { exclusive, shared, limit } = *self;
        (exclusive == 0 || shared == 0) && limit.is_none_or(|l| exclusive + shared <= l as usize)
    }
}
