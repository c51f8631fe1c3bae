//! One key's state in a lane. It does no I/O: it says which step to take, and is told the outcome.
//!
//! An answer always rests on an exchange that began after its call arrived: a write that was
//! made, or a read that showed none to be needed. The one exception is a waiter, which may learn
//! of its grant in any way, because its validity counts from its own last renewal.

mod answers;
mod streak;
mod timing;
mod view;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::streak::Streak;
use self::view::View;
use super::call::{Call, Follower, KeyCommand, Reply, Waiter};
use super::core::Core;
use crate::lock::{
    Beat, Claim, Context, Decision, Error, Instant, Key, Record, Result, Version, WallTime, decide,
};
use crate::store::{Outcome, Step, Stored, Write};

/// How long work that nobody asked for rests after a failure.
const REST: Duration = Duration::from_millis(250);
/// How often to ask whether a pause is over early, as after `dlock init`.
const PAUSE_CHECK: Duration = Duration::from_secs(1);

/// The clocks, read once for a whole batch.
pub struct Moment<'a> {
    pub core: &'a Arc<Core>,
    pub now: Instant,
    pub wall: WallTime,
    pub beat: Beat,
}

#[derive(Default)]
pub struct Slot {
    view: View,
    calls: Vec<Call>,
    readers: Vec<Reply<Arc<Record>>>,
    waiters: Vec<Waiter>,
    followers: Vec<Follower>,
    /// A record that was deleted by hand, and until when its claims must be honoured.
    vanished: Option<(Record, Instant)>,
    pause: Option<Pause>,
    /// The lease of the latest call that named one.
    asked_lease: Option<Duration>,
    /// The last call. A slot that was only ever read has none, and never writes.
    used_at: Option<Instant>,
    resting_until: Instant,
    streak: Streak,
}

#[derive(Clone, Copy)]
struct Pause {
    check_at: Instant,
    ends: Instant,
}

/// What depends on a step that is under way.
pub struct Flight {
    sent: Instant,
    calls: Vec<Call>,
    readers: Vec<Reply<Arc<Record>>>,
    write: Option<Proposal>,
}

struct Proposal {
    decision: Decision,
    bytes: usize,
    honours: bool,
}

impl Slot {
    pub fn accept(&mut self, command: KeyCommand, moment: &Moment) {
        match command {
            KeyCommand::Call(call) => {
                if let super::call::Asker::Waiter(waiter) = &call.asker {
                    self.asked_lease = Some(waiter.lease);
                }
                self.used_at = Some(moment.now);
                // Most keys have one call at a time, and a vector would make room for four.
                self.calls.reserve_exact(usize::from(self.calls.is_empty()));
                self.calls.push(call);
            }
            KeyCommand::Read(reply) => self.readers.push(reply),
            KeyCommand::Follow(follower) => {
                self.followers.push(follower);
                self.view.doubt();
            }
            KeyCommand::Unfollow(id) => self.followers.retain(|follower| follower.id != id),
            KeyCommand::Tend => {
                self.used_at = Some(moment.now);
                self.view.doubt();
            }
        }
    }

    /// Takes a store's word that a write was made.
    pub fn hear(&mut self, key: &Key, version: Version, value: Option<Bytes>, moment: &Moment) {
        if self.view.hear(version, value, moment) {
            self.streak = Streak::default();
            self.publish(key, Ok(self.view.record().clone()));
        }
    }

    /// Notes that the record may have changed. That matters only if somebody waits for it.
    pub fn doubt(&mut self) {
        if self.is_awaited() {
            self.view.doubt();
        }
    }

    /// Puts back the claims of a record that was deleted by hand.
    pub fn honour(&mut self, last: &Stored, moment: &Moment) {
        let Ok(record) = Record::decode(&last.value, last.version) else { return };
        let longest = record.claims.iter().map(|claim| claim.request.lease).max();
        self.vanished = Some((record, moment.now + longest.unwrap_or_default()));
        self.used_at = Some(moment.now);
    }

    /// The next step to take, if any.
    pub fn prepare(&mut self, key: &Key, moment: &Moment) -> Option<(Step, Flight)> {
        let now = moment.now;
        self.vanished.take_if(|(_, until)| *until <= now);
        self.calls.retain(|call| !call.is_abandoned());
        self.serve_waiters(now);
        if now < self.free_at() {
            return None;
        }
        let must_read = self.view.is_doubted() || self.poll_at(moment).is_some_and(|at| at <= now);
        let mut write = None;
        let has_chores = !must_read && self.chores_at(moment).is_some_and(|at| at <= now);
        if !self.calls.is_empty() || self.vanished.is_some() || has_chores {
            let decision = self.decide(moment);
            // Only a write proves that the vanished claims are safe in the present record.
            if decision.record != **self.view.record() || self.vanished.is_some() {
                write = Some(decision);
            } else {
                self.answer_confirmed(decision, moment);
            }
        }
        let (step, write) = match write {
            Some(decision) => {
                let write = self.write(key, &decision, moment);
                let bytes = write.value.as_ref().map_or(0, Bytes::len);
                let honours = self.vanished.is_some();
                (Step::Write(write), Some(Proposal { decision, bytes, honours }))
            }
            None if self.has_calls() => (Step::Read(key.clone()), None),
            None if must_read && self.view.is_known() => (Step::Read(key.clone()), None),
            None if must_read => (Step::Peek(key.clone()), None),
            None => return None,
        };
        let (calls, readers) = (std::mem::take(&mut self.calls), std::mem::take(&mut self.readers));
        Some((step, Flight { sent: now, calls, readers, write }))
    }

    fn decide(&self, moment: &Moment) -> Decision {
        let ended = |expiry: Option<Instant>| expiry.is_some_and(|at| at <= moment.now);
        let expired: Vec<bool> = self.view.expiries(moment).map(ended).collect();
        let context = Context {
            now: moment.wall,
            beat: moment.beat,
            expired: &expired,
            vanished: self.vanished.as_ref().map(|(record, _)| record),
            paused: self.pause.is_some_and(|pause| moment.now < pause.check_at),
            room: moment
                .core
                .shape
                .max_record_bytes
                .saturating_sub(self.view.bytes() + self.view.record().bytes_to_reserve()),
        };
        decide(self.view.record(), self.calls.iter().map(|call| &call.op), &context)
    }

    fn write(&self, key: &Key, decision: &Decision, moment: &Moment) -> Write {
        let (old, new) = (self.view.record(), &decision.record);
        let by_heartbeat = |claim: &Claim| claim.request.heartbeat.is_some();
        let waits_elsewhere =
            |claim: &Claim| claim.beat.writer != moment.beat.writer || by_heartbeat(claim);
        let others_wait =
            || old.waiters().iter().any(waits_elsewhere) || old.holders().iter().any(by_heartbeat);
        let others_show_it = || {
            moment.core.serves_cluster
                && key.tag().is_none()
                && old.fingerprint() != new.fingerprint()
        };
        let first_holder = new.holders().first().map(|claim| &claim.request);
        Write {
            key: key.clone(),
            expected: self.view.version(),
            value: (!new.claims.is_empty()).then(|| new.encode().into()),
            grants: decision.grants,
            notify: (old.holders() != new.holders() && others_wait())
                || key.is_heartbeat()
                || others_show_it(),
            holder: first_holder.map(|request| (request.holder.clone(), request.lease)),
        }
    }

    /// Takes the outcome of the step that `prepare` gave.
    pub fn complete(
        &mut self,
        key: &Key,
        flight: Flight,
        outcome: Result<Outcome>,
        moment: &Moment,
    ) {
        let Flight { sent, mut calls, readers, write } = flight;
        self.readers = readers;
        let result = match (outcome, write) {
            (Ok(Outcome::Written(written)), Some(Proposal { decision, bytes, honours })) => {
                self.vanished.take_if(|_| honours);
                self.pause.take_if(|_| decision.grants);
                self.streak.extend(sent, moment.now);
                self.view.wrote(decision.record, written.version, bytes, moment);
                if self.vanished.is_none() {
                    for (call, answer) in calls.drain(..).zip(decision.answers) {
                        self.answer(call, answer, Some((sent, written)), moment.now);
                    }
                }
                Ok(())
            }
            (Ok(Outcome::Current(stored)), _) => {
                calls.iter_mut().for_each(|call| call.confirmed = true);
                if stored.as_ref().map(|stored| stored.version) != self.view.version() {
                    self.streak = Streak::default();
                }
                self.view.read(stored, moment)
            }
            (Ok(Outcome::Paused(left)), _) => {
                let check_at = moment.now + left.min(PAUSE_CHECK);
                self.pause = Some(Pause { check_at, ends: moment.now + left });
                self.calls = calls;
                return;
            }
            (Ok(Outcome::Written(_)), None) => {
                Err(Error::Corrupt("a read was answered as a write".into()))
            }
            (Err(error), _) => Err(error),
        };
        self.calls = calls;
        match result {
            Ok(()) if self.vanished.is_some() => {}
            Ok(()) => {
                let record = self.view.record().clone();
                self.readers.drain(..).for_each(|reader| drop(reader.send(Ok(record.clone()))));
                self.publish(key, Ok(record));
                self.serve_waiters(moment.now);
            }
            Err(error) => self.fail(key, &error, moment),
        }
    }

    /// Gives everybody who asked the error. Waiters that are in the queue go on waiting.
    pub fn fail(&mut self, key: &Key, error: &Error, moment: &Moment) {
        self.calls.drain(..).for_each(|call| call.asker.fail(error.clone()));
        self.readers.drain(..).for_each(|reader| drop(reader.send(Err(error.clone()))));
        self.publish(key, Err(error.clone()));
        // A write may have been made all the same, and its claims must not stay behind.
        if self.is_awaited() || self.used_at.is_some() {
            self.view.doubt();
        }
        let passing = matches!(error, Error::Unreachable(_));
        self.resting_until = moment.now + if passing { REST } else { REST * 20 };
    }

    fn publish(&mut self, key: &Key, news: Result<Arc<Record>>) {
        if self.vanished.is_some() && news.is_ok() {
            return;
        }
        for follower in &mut self.followers {
            if follower.told.as_ref() != Some(&news) {
                follower.told = Some(news.clone());
                (follower.listener)(key, news.clone());
            }
        }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty() || !self.readers.is_empty()
    }

    pub fn has_renewal(&self) -> bool {
        self.calls.iter().any(Call::is_renewal)
    }

    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty() || !self.followers.is_empty()
    }

    pub fn shortest_lease(&self) -> Option<Duration> {
        self.view
            .record()
            .claims
            .iter()
            .map(|claim| claim.request.lease)
            .chain(self.asked_lease)
            .min()
    }
}
