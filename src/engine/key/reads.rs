//! Which parts of a key to read, and what follows from a read.
//!
//! A short queue is always read whole. In a long queue a waiter reads only the head and the few
//! entries just ahead of it. It reads everything ahead only when an entry that blocked it has gone.
//! So neither a renewal nor a handover costs more as the queue grows.

use std::collections::HashSet;

use super::queue::TrackedClaim;
use super::read_state::FEW;
use super::{BatchContext, KeyPlan, KeyState, SHORT_QUEUE, StepPurpose};
use crate::engine::call::WaitingCall;
use crate::lock::{Instant, MAX_CLAIMS, Result, Token};
use crate::store::{Action, Change, ChangeFeed, Entry, EntryId, Interest, Notify, Read, Step};

/// How many entries a waiter in a long queue reads just ahead of itself, and at the front.
const NEIGHBOURS: usize = 3;

impl KeyState {
    pub(super) fn plan_reads(&mut self, plan: &mut KeyPlan) {
        self.poll(plan.context);
        // An append that returns all the entries ahead of it makes a separate read unnecessary.
        let appended_after = match plan.batch.purposes.last().zip(plan.batch.steps.last()) {
            Some((StepPurpose::Append(_, _, after), step)) if step.key == self.key => *after,
            _ => None,
        };
        let is_simple = !self.reads.fresh && self.followers.is_empty();
        if appended_after == Some(0) && is_simple && !self.order.needs_whole {
            self.reads.wanted.clear();
        }
        if self.reads.wanted.is_empty() {
            return;
        }
        if !self.is_long || self.corruption.is_some() {
            self.reads.want_all();
        }
        self.reads.join_ranges();
        let fresh = std::mem::take(&mut self.reads.fresh);
        let head = std::mem::take(&mut self.reads.wants_head) && self.reads.wanted[0].0 > 0;
        let head = head.then_some(Read { limit: Some(NEIGHBOURS), fresh, ..Read::ALL });
        let wanted = std::mem::take(&mut self.reads.wanted);
        // Reads of the whole key may miss for as long as others reorder the queue. A read that ends
        // at this process's own entries does not, so its holders can go on renewing.
        let own = self.reads.has_missed.then(|| self.last_own_position()).flatten();
        let own = own.filter(|_| wanted.last().is_some_and(|(_, up_to)| *up_to == Read::END));
        let ranges = own.map(|up_to| (0, up_to)).into_iter().chain(wanted).map(|(after, up_to)| {
            let range = self.queue.between(after, up_to);
            let is_known = up_to <= self.queue.complete_up_to && range.len() <= FEW;
            let ids = || self.queue.claims.range(range).map(|claim| claim.id.clone()).collect();
            Read { after, up_to, limit: None, fresh, known: is_known.then(ids) }
        });
        for read in head.into_iter().chain(ranges) {
            let (key, action) = (self.key.clone(), Action::Read(read));
            plan.batch.steps.push(Step { key, action, notify: Notify::No });
            plan.batch.purposes.push(StepPurpose::Read);
        }
    }

    /// The position of the last entry that this process writes or waits on.
    fn last_own_position(&self) -> Option<Token> {
        let is_own = |entry: &&TrackedClaim| entry.version_unknown || self.is_own(entry);
        self.queue.claims.iter().rev().find(is_own).map(TrackedClaim::position)
    }

    /// Asks for the reads that go with a waiter's renewal. They show whether the waiter holds the
    /// lock, and which claims ahead of it have expired.
    pub(super) fn want_read_for_waiter(
        &mut self,
        index: usize,
        waiter: &WaitingCall,
        context: &BatchContext,
    ) {
        let entry = self.at(index);
        let gives_up = waiter.gives_up && waiter.until <= context.now;
        if gives_up || entry.has_grant() || index < self.queue.admitted() {
            self.reads.want(0, entry.position());
        } else if !self.is_long || !self.waiters.contains_key(&self.at(index - 1).position()) {
            self.want_neighbours(index, context);
        }
    }

    pub(super) fn want_neighbours(&mut self, index: usize, context: &BatchContext) {
        let after = |index: usize| if index == 0 { 0 } else { self.at(index).position() - 1 };
        let is_next = index <= self.queue.admitted();
        let nearest = after(if is_next { 0 } else { index.saturating_sub(NEIGHBOURS) });
        let in_the_way = self.queue.in_the_way(index);
        let farther = (!in_the_way.is_empty())
            .then(|| (after(in_the_way.start), self.at(in_the_way.end - 1).position()));
        self.reads.want(nearest, self.at(index).position());
        farther.into_iter().for_each(|(after, up_to)| self.reads.want(after, up_to));
        // The head tells a waiter who holds, which is how `--at-least` learns of a success.
        if context.capabilities.reads_head {
            self.reads.wants_head = true;
        } else {
            self.reads.want(0, self.at(self.reads.head_span.min(index)).position());
        }
    }

    /// Asks for a read from the front if the removal of the entry at `position` may let this
    /// process grant a claim.
    pub(super) fn want_read_after_removal(&mut self, position: Token) {
        if !self.followers.is_empty()
            && let Some(next) = self.queue.claims.get(self.queue.admitted())
            && next.lives_by_heartbeat()
            && position < next.position()
        {
            self.reads.want(0, next.position());
        }
        if let Some((&first, _)) = self.waiters.first_key_value()
            && self.blockers.as_ref().is_some_and(|blockers| blockers.contains(&position))
        {
            self.reads.want(0, first);
        }
    }

    /// Applies the result of a read. If the read was part of an append, `appended` is the position
    /// of the new entry, and the read stops just before it.
    pub(super) fn take_read(
        &mut self,
        read: &Read,
        entries: Vec<Entry>,
        appended: Option<Token>,
        sent: Instant,
        context: &BatchContext,
    ) -> Result<()> {
        let (now, after, count) = (context.now, read.after, entries.len());
        let last = entries.last().filter(|_| Some(count) == read.limit);
        let mut up_to = last.map_or(read.up_to, |entry| entry.id.position);
        let merged = self.queue.merge(after, up_to, entries, now);
        merged.gone.iter().for_each(|position| self.look_up_waiters(*position));
        if let Some(error) = merged.corruption {
            self.corruption = Some(error.clone());
            return Err(error);
        }
        if let Some(position) = appended {
            if self.queue.complete_up_to == up_to {
                self.queue.complete_up_to = position;
            }
            // No entry was behind the new one yet, so a read from the front saw the whole key.
            up_to = if after == 0 { Read::END } else { position };
        }
        self.reads.any_at = now;
        if !merged.gone.is_empty() {
            self.reads.note_progress(merged.gone.len(), now);
        }
        self.order.is_unchecked |= merged.may_be_out_of_turn;
        self.is_long |= self.queue.claims.len() > SHORT_QUEUE;
        if after == 0 && up_to == Read::END {
            self.order.is_unchecked |= merged.is_being_reordered;
            self.take_whole(read.fresh, appended.is_none(), context);
        } else if merged.is_being_reordered {
            (self.order.is_unchecked, self.order.needs_whole) = (true, true);
        }
        if after > 0 {
            merged.gone.iter().for_each(|position| self.want_read_after_removal(*position));
        } else if self.corruption.is_none() {
            let span = (self.reads.head_span * 2 + 1).min(MAX_CLAIMS);
            self.reads.head_span = if count == 0 { span } else { 0 };
            self.take_front(up_to, sent, context);
        }
        self.watch_expiries(after, up_to, read.limit.is_some(), context);
        Ok(())
    }

    fn take_whole(&mut self, is_fresh: bool, shows_back: bool, context: &BatchContext) {
        (self.reads.whole_at, self.corruption) = (Some(context.now), None);
        self.is_long = self.queue.claims.len() > SHORT_QUEUE;
        let is_outdated = |first: Token| first < self.epoch().start;
        self.order.is_unchecked |= !self.order.is_fair()
            || self.queue.claims.front().is_some_and(|first| is_outdated(first.position()));
        if !self.displaced.is_empty() {
            let ids: HashSet<_> =
                self.queue.claims.iter().map(|entry| entry.claim().id()).collect();
            self.displaced.retain(|request| ids.contains(&*request.ticket.id));
        }
        (self.reads.has_missed, self.order.missed_reads) = (false, 0);
        self.order.has_whole_view = true;
        self.order.needs_whole &= !shows_back;
        self.calls.iter_mut().for_each(|call| call.confirmed |= is_fresh);
        if !self.followers.is_empty() {
            self.remove_copies();
        }
    }

    /// Notes who is admitted and who still waits, from a read that began at the front.
    fn take_front(&mut self, up_to: Token, sent: Instant, context: &BatchContext) {
        let (admitted, epoch) = (self.queue.admitted(), self.epoch());
        let read = self.queue.between(0, up_to);
        for (index, entry) in self.queue.claims.range_mut(read).enumerate() {
            let holds = index < admitted && entry.holds_if_admitted(&epoch);
            entry.grant_unreported |= entry.written_here && !holds;
            let was_waiting = entry.front_read_at.is_some() && !entry.admitted;
            if holds && (was_waiting || entry.grant_unreported) {
                entry.admitted_at.get_or_insert(context.wall);
            }
            entry.admitted = index < admitted;
            entry.front_read_at = Some(sent);
        }
    }

    /// Handles a change that the store reported. A report can lead to a read, but never directly to
    /// a grant.
    pub fn handle_change(&mut self, change: &Change, context: &BatchContext) {
        let is_followed = !self.followers.is_empty();
        match *change {
            Change::Written(_, position, version) => {
                let known = self.queue.index_of(position).map(|index| self.at(index));
                let is_blocker = self.blockers.as_ref().is_some_and(|b| b.contains(&position));
                // The operator's Lease store reads from memory, so reading a heartbeat that another
                // replica has renewed costs less than a write that misses.
                let is_free = context.serves_cluster && self.key.is_heartbeat();
                match known {
                    Some(known) if Some(known.id.version) == version => {}
                    None if is_followed && position > self.queue.complete_up_to => {
                        self.reads.want(self.queue.complete_up_to, Read::END);
                    }
                    _ if is_followed || is_blocker => self.reads.want(position - 1, position),
                    Some(_) if is_free && context.capabilities.feed == ChangeFeed::Complete => {
                        self.reads.want_all();
                    }
                    _ => {}
                }
            }
            Change::Appended(_) if is_followed => {
                self.reads.want(self.queue.complete_up_to, Read::END);
            }
            Change::Appended(_) => {}
            Change::Removed(_, position) if self.queue.index_of(position).is_none() => {}
            Change::Removed(_, position) => {
                self.want_read_after_removal(position);
                if is_followed || self.waiters.contains_key(&position) {
                    // The entry may have been sent to the back.
                    self.reads.want(position - 1, position);
                    self.reads.want(self.queue.complete_up_to, Read::END);
                } else {
                    self.queue.remove(position);
                    // The entry may only have gone to the back, so pending calls need another read
                    // before they conclude that their claim is lost.
                    self.calls.iter_mut().for_each(|call| call.confirmed = false);
                    self.reads.note_progress(1, context.now);
                }
            }
            Change::Touched(_) | Change::Resync => {
                if *change == Change::Resync {
                    self.extend_heartbeat_after_outage(context.now);
                }
                match self.first_waiter() {
                    _ if is_followed => self.reads.want_all(),
                    Some(index) => self.want_neighbours(index, context),
                    None => {}
                }
            }
        }
    }

    /// The changes that this process waits for, if they differ from the last that were returned.
    /// The caller must pass them to the store.
    pub fn changed_interest(&mut self) -> Option<Interest> {
        // The interest stays after the last waiter has left, since a busy key soon has another.
        if !self.is_awaited() {
            return None;
        }
        let few_wait = self.is_long && self.followers.is_empty() && self.waiters.len() <= FEW / 2;
        let blockers = self.blockers.as_ref().filter(|_| few_wait);
        let blockers = blockers.map(|range| self.queue.between(range.start() - 1, *range.end()));
        let interest = match (blockers.filter(|range| range.len() <= SHORT_QUEUE), &self.interest) {
            (Some(range), declared) => {
                let ids = self.queue.claims.range(range).map(|claim| &claim.id);
                let position = |id: &EntryId| id.position;
                if let Interest::Entries(declared) = declared
                    && declared.iter().map(position).eq(ids.clone().map(position))
                {
                    return None;
                }
                Interest::Entries(ids.cloned().collect())
            }
            (None, Interest::Key) => return None,
            (None, Interest::Entries(_)) if few_wait && self.blockers.is_none() => return None,
            (None, _) => Interest::Key,
        };
        self.interest = interest.clone();
        Some(interest)
    }

    /// Whether the store was last told to report any changes.
    pub fn has_interest(&self) -> bool {
        self.interest != Interest::None
    }
}
