//! What this process knows of one key's entries.
//!
//! Entries join only at the back. So the known queue may still list entries that are gone, but it
//! lacks none up to [`KnownQueue::complete_up_to`].

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::context::HeartbeatMonitor;
use crate::lock::{
    self, Claim, Ending, Error, Holding, Instant, Rank, Record, Request, Result, StoredClaim,
    Token, Version, WallTime,
};
use crate::store::{Content, Entry, EntryId, Epoch, Read};

/// One entry, and what this process has observed of it.
pub struct TrackedClaim {
    pub id: EntryId,
    pub stored: StoredClaim,
    /// When this process first saw the owner's last write. The claim's lease counts from this time.
    pub first_seen: Instant,
    /// When this process first saw the entry. The claim has been in the queue at least since then.
    pub known_since: Instant,
    /// When the last read from the front that showed this entry was sent.
    pub front_read_at: Option<Instant>,
    /// This process wrote the entry's current version, and has sent no write to the entry since.
    pub written_here: bool,
    /// No process has told the claim's owner that it holds, on this version or any earlier one.
    pub grant_unreported: bool,
    /// A read from the front showed that the entries ahead leave room for this one.
    pub admitted: bool,
    /// When this process saw the entry become admitted.
    pub admitted_at: Option<WallTime>,
    /// A write to the entry is planned or in flight, or has missed, so its version is unknown.
    pub version_unknown: bool,
    /// When the entry is next checked for expiry, if a timer is set.
    pub timer: Option<Instant>,
    pub monitor: Option<Arc<HeartbeatMonitor>>,
}

impl TrackedClaim {
    pub fn new(id: EntryId, stored: StoredClaim, now: Instant) -> Self {
        Self {
            id,
            stored,
            first_seen: now,
            known_since: now,
            front_read_at: None,
            written_here: false,
            grant_unreported: false,
            admitted: false,
            admitted_at: None,
            version_unknown: false,
            timer: None,
            monitor: None,
        }
    }

    pub fn position(&self) -> Token {
        self.id.position
    }

    pub fn claim(&self) -> &Claim {
        &self.stored.claim
    }

    pub fn request(&self) -> &Request {
        &self.stored.claim.request
    }

    pub fn lives_by_heartbeat(&self) -> bool {
        self.request().heartbeat.is_some()
    }

    /// Whether the claim's grant is written in the entry.
    pub fn has_grant(&self) -> bool {
        self.claim().holding.is_some()
    }

    /// The fencing token that the claim has, or would get at this position.
    pub fn token(&self) -> Token {
        let unwritten =
            if self.claim().is_foreign() { 0 } else { self.position() + self.id.token_offset };
        self.claim().token().unwrap_or(unwritten)
    }

    pub fn rank(&self) -> Rank {
        let arrival = self.stored.arrival.unwrap_or(self.position());
        Rank { priority: Reverse(self.request().priority), arrival }
    }

    /// Whether it is certain that nobody is working under this claim. A claim with a heartbeat
    /// holds the lock only once its grant is written.
    pub fn is_surely_waiting(&self) -> bool {
        !self.has_grant()
            && (self.grant_unreported || self.stored.yields || self.lives_by_heartbeat())
    }

    /// Whether the entry is flagged to go to the back. Any process may then move it.
    pub fn yields(&self) -> bool {
        self.stored.yields && !self.has_grant()
    }

    /// Whether this process may withdraw or flag the entry, with a write that is conditional on its
    /// current version.
    pub fn may_lose_place(&self) -> bool {
        self.is_surely_waiting() && (self.written_here || self.lives_by_heartbeat())
    }

    /// Whether this process owns the entry, and so can flag it to go to the back with one write.
    pub fn is_own_to_flag(&self) -> bool {
        let is_own = self.written_here && self.stored.owners_version.is_none();
        is_own && self.is_surely_waiting() && !self.stored.yields
    }

    /// Whether the claim counts as a holder once it is admitted.
    pub fn holds_if_admitted(&self, epoch: &Epoch) -> bool {
        let is_paused = epoch.paused_for.is_some() && self.position() >= epoch.start;
        self.has_grant() || !self.lives_by_heartbeat() && !is_paused && !self.claim().lacks_slot()
    }

    /// The claim with its grant filled in. `since` is used as the time of the grant if this process
    /// did not see the entry become admitted.
    pub fn granted(&self, since: WallTime) -> Claim {
        let mut claim = self.claim().clone();
        let (since, ready) = (self.admitted_at.unwrap_or(since), claim.request.ready);
        let grant = || Box::new(Holding { token: self.token(), since, ready, ending: None });
        claim.holding.get_or_insert_with(grant);
        claim
    }

    /// When the claim expires unless its entry is written again. `None` if no such time is known.
    pub fn expiry(&self, now: Instant, wall: WallTime) -> Option<Instant> {
        let claim = self.claim();
        let kept_until = match claim.ending() {
            Some(&Ending::KeptUntil(until)) => Some(until),
            _ => claim.detached_until(),
        };
        match kept_until {
            // The monotonic bound frees the lock even if this wall clock is far behind.
            Some(until) => {
                Some((now + (until - wall)).min(self.first_seen + (until - claim.renewed_at)))
            }
            _ if claim.is_foreign() => None,
            _ if self.lives_by_heartbeat() => {
                let ended_at = self.monitor.as_ref()?.ended_at()?;
                Some(ended_at + claim.outlasts_heartbeat_by().unwrap_or_default())
            }
            _ => Some(self.first_seen + claim.request.lease),
        }
    }

    /// Whether the claim has missed a renewal.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.is_renewed() && now > self.first_seen + self.request().lease / 2
    }

    /// Whether the claim's owner is expected to renew it.
    pub fn is_renewed(&self) -> bool {
        let claim = self.claim();
        !self.lives_by_heartbeat() && claim.ending().is_none() && claim.detached_until().is_none()
    }

    /// The version that the claim's owner last wrote.
    pub fn owners_version(&self) -> Version {
        self.stored.owners_version.unwrap_or(self.id.version)
    }

    /// The entry's value for a write that is not a renewal, and that any process may make.
    pub fn rewritten(&self) -> StoredClaim {
        let is_owner = self.written_here && self.stored.owners_version.is_none();
        let owners_version = (!is_owner).then(|| self.owners_version());
        StoredClaim { owners_version, ..self.stored.clone() }
    }

    /// Records a new version of the entry, which this process has written or read.
    pub fn replace(&mut self, id: EntryId, stored: StoredClaim, written_here: bool, now: Instant) {
        self.grant_unreported |= self.yields();
        // Only a write by the owner can lead to a grant, so a rewrite by another process leaves
        // `grant_unreported` as it is.
        let is_by_others = stored.owners_version == Some(self.owners_version());
        self.grant_unreported &= written_here || is_by_others;
        // Such a rewrite does not renew the claim, but it makes the owner's next renewal miss. A
        // distant owner then needs time to write again, so the claim is left at least two thirds of
        // a lease. An entry that is sent to the back is harder to find, and gets a whole lease as a
        // new entry does.
        self.first_seen = match is_by_others {
            true => self.first_seen.max(now - self.request().lease / 3),
            false => now,
        };
        if stored.claim.request.heartbeat != self.request().heartbeat {
            self.monitor = None;
        }
        (self.id, self.stored) = (id, stored);
        (self.written_here, self.version_unknown) = (written_here, false);
    }
}

/// What a read changed.
#[derive(Default)]
pub struct Merged {
    /// The positions that are gone.
    pub gone: Vec<Token>,
    /// Some waiter may be ahead of one that should be served before it.
    pub may_be_out_of_turn: bool,
    /// Another process is about to send a waiter to the back.
    pub is_being_reordered: bool,
    /// Why an entry could not be decoded, and was left out.
    pub corruption: Option<Error>,
}

#[derive(Default)]
pub struct KnownQueue {
    /// The known entries, in order of position.
    pub claims: VecDeque<TrackedClaim>,
    pub complete_up_to: Token,
}

impl KnownQueue {
    /// The index of the first entry at or after `position`.
    pub fn index_from(&self, position: Token) -> usize {
        self.claims.partition_point(|claim| claim.position() < position)
    }

    pub fn index_of(&self, position: Token) -> Option<usize> {
        self.claims.binary_search_by_key(&position, TrackedClaim::position).ok()
    }

    /// The indices of the entries with positions above `after`, up to and including `up_to`.
    pub fn between(&self, after: Token, up_to: Token) -> Range<usize> {
        self.index_from(after + 1)..self.index_from(up_to + 1)
    }

    /// The index of the claim with this id. If repeated joins made several entries, the first
    /// counts.
    pub fn find(&self, id: &str) -> Option<usize> {
        self.claims.iter().position(|claim| claim.claim().id() == id)
    }

    pub fn last_position(&self) -> Token {
        self.claims.back().map_or(0, TrackedClaim::position)
    }

    /// How many entries are admitted. If some known entries are in fact gone, the result can only
    /// be too low, which is safe.
    pub fn admitted(&self) -> usize {
        lock::admitted(self.claims.iter().map(TrackedClaim::request))
    }

    /// The indices of the entries that block the one at `index`. One of them must leave before it
    /// can hold the lock.
    pub fn in_the_way(&self, index: usize) -> Range<usize> {
        let ahead = self.claims.range(..index).rev().map(TrackedClaim::request);
        let nearest_first = lock::in_the_way(self.claims[index].request(), ahead);
        index - nearest_first.end..index - nearest_first.start
    }

    /// Adds an entry, and returns whether its rank is out of order with either neighbour. Both
    /// sides are checked, because a process may add its own entry before it learns of those ahead.
    pub fn insert(&mut self, claim: TrackedClaim) -> bool {
        let index = self.index_from(claim.position());
        let outranks = index > 0 && claim.rank() < self.claims[index - 1].rank();
        let is_outranked = self.claims.get(index).is_some_and(|next| next.rank() < claim.rank());
        self.claims.insert(index, claim);
        outranks || is_outranked
    }

    pub fn remove(&mut self, position: Token) {
        if let Some(index) = self.index_of(position) {
            self.claims.remove(index);
        }
    }

    /// Replaces the known entries above `after`, up to and including `up_to`, with `entries`. `now`
    /// must be later than when they were received.
    pub fn merge(
        &mut self,
        after: Token,
        up_to: Token,
        entries: Vec<Entry>,
        now: Instant,
    ) -> Merged {
        let (mut merged, mut index) = (Merged::default(), self.index_from(after + 1));
        let last_read = entries.last().map_or(0, |entry| entry.id.position);
        let mut moved = HashSet::new();
        for Entry { id, content } in entries {
            self.remove_before(index, id.position, &mut merged);
            let known = self.claims.get_mut(index).filter(|known| known.position() == id.position);
            match known {
                Some(known) if known.id.version == id.version => {
                    (known.id, known.version_unknown) = (id, false);
                }
                known => {
                    let stored = match decode(content) {
                        Ok(stored) => stored,
                        Err(error) => {
                            merged.corruption = Some(error);
                            continue;
                        }
                    };
                    merged.is_being_reordered |= stored.yields;
                    if let Some(known) = known {
                        merged.is_being_reordered |= stored.owners_version.is_some();
                        known.replace(id, stored, false, now);
                    } else {
                        moved.extend(stored.arrival.filter(|_| after > 0));
                        merged.may_be_out_of_turn |=
                            self.insert(TrackedClaim::new(id, stored, now));
                    }
                }
            }
            index += 1;
        }
        self.remove_before(index, up_to + 1, &mut merged);
        if !moved.is_empty() {
            // An entry that was sent to the back may still be listed at its old position, which
            // this read did not cover.
            let has_left = |claim: &TrackedClaim| {
                claim.position() <= after && moved.contains(&claim.rank().arrival)
            };
            merged.gone.extend(self.claims.iter().filter(|c| has_left(c)).map(|c| c.position()));
            self.claims.retain(|claim| !has_left(claim));
        }
        if merged.corruption.is_some() {
            self.complete_up_to = 0;
        } else if after <= self.complete_up_to {
            let end = if up_to == Read::END { last_read } else { up_to };
            self.complete_up_to = self.complete_up_to.max(end);
        }
        merged
    }

    fn remove_before(&mut self, index: usize, position: Token, merged: &mut Merged) {
        let end = self.index_from(position).max(index);
        merged.gone.extend(self.claims.drain(index..end).map(|claim| claim.position()));
    }

    /// The holders, and then the waiters in the order in which they are served.
    pub fn record(&self, epoch: &Epoch) -> Record {
        let (admitted, mut ids) = (self.admitted(), HashSet::new());
        let (mut claims, mut waiters) = (Vec::with_capacity(self.claims.len()), Vec::new());
        for (index, entry) in self.claims.iter().enumerate() {
            if self.claims.len() > 1
                && !ids.insert(entry.claim().id())
                && !entry.claim().is_foreign()
            {
                continue;
            }
            if index < admitted && entry.holds_if_admitted(epoch) {
                claims.push(entry.granted(entry.claim().renewed_at));
            } else {
                waiters.push(entry);
            }
        }
        waiters.sort_by_key(|entry| entry.rank());
        claims.extend(waiters.iter().map(|entry| Claim { holding: None, ..entry.claim().clone() }));
        Record { claims }
    }
}

fn decode(content: Result<Content>) -> Result<StoredClaim> {
    match content? {
        Content::Claim(bytes) => StoredClaim::decode(&bytes),
        Content::Foreign { holder, since } => Ok(Claim::foreign(&holder, since).into()),
    }
}

/// Who holds and who waits, given all of a key's entries in order.
pub fn record_of(entries: Vec<Entry>) -> Result<Record> {
    let mut queue = KnownQueue::default();
    match queue.merge(0, Read::END, entries, Instant::default()).corruption {
        Some(error) => Err(error),
        None => Ok(queue.record(&Epoch::default())),
    }
}
