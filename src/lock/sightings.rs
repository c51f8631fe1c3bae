//! Expiry without a shared clock: a claim is over once its beat was seen unchanged for a lease.

use super::{Beat, Claim, Ending, Instant, Record, WallTime};

/// When one observer first saw each claim's present beat, in the order of the record's claims.
#[derive(Debug, Default)]
pub struct Sightings(Vec<(Beat, Instant)>);

impl Sightings {
    /// Notes a record. `now` must be after it was received, and so after it was written.
    pub fn see(&mut self, record: &Record, now: Instant) {
        let earlier = std::mem::take(&mut self.0);
        // Claims keep their order, so the search nearly always ends where it starts.
        let mut next = 0;
        let first_seen = |claim: &Claim| {
            let mut from_next = (next..earlier.len()).chain(0..next);
            let found = from_next.find(|&index| earlier[index].0 == claim.beat);
            next = found.map_or(next, |index| index + 1);
            (claim.beat, found.map_or(now, |index| earlier[index].1))
        };
        self.0 = record.claims.iter().map(first_seen).collect();
    }

    /// When each claim of the record last seen will have expired, unless it is renewed.
    /// None for a claim that lives by a heartbeat.
    pub fn expiries<'a>(
        &'a self,
        record: &'a Record,
        now: Instant,
        wall: WallTime,
    ) -> impl Iterator<Item = Option<Instant>> + 'a {
        record.claims.iter().zip(&self.0).map(move |(claim, &(_, seen))| match claim.ending() {
            Some(&Ending::KeptUntil(until)) => {
                // The monotonic bound frees the lock even if this wall clock is far behind.
                Some((now + (until - wall)).min(seen + (until - claim.renewed_at)))
            }
            _ if claim.request.heartbeat.is_some() => None,
            _ => Some(seen + claim.request.lease),
        })
    }
}
