//! Following a key and its foreign lock, and keeping that lock for claims that live by a heartbeat.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::view::{self, Hold};
use super::{Compat, POLL, name};
use crate::engine::core::no_answer;
use crate::lock::{Claim, Deadline, Error, Grant, Instant, Key, Record, Result, Token};
use crate::store::{Attempt, Following, Listener, Occupant, Pace};

const RELAXED_POLL: Duration = Duration::from_secs(3);
/// Timers do not count suspend, so the real clock is read at least this often.
const LONGEST_NAP: Duration = Duration::from_secs(1);
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
/// Long enough for another replica to become the reconciler.
const SHORTEST_TTL: Duration = Duration::from_secs(10);

/// The longest that a foreign lock is taken for. Every format can store it.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// How long a foreign lock is safe after it was extended, if nothing extends it again.
fn validity(claim: &Claim) -> Duration {
    let outlasts = claim.outlasts_heartbeat_by().unwrap_or_default();
    claim.request.lease + outlasts.min(LONGEST_TTL)
}

/// A holder is told of a loss once its validity is over, and has a lease in which to stop.
fn ttl(claim: &Claim) -> Duration {
    (validity(claim) + claim.request.lease).max(SHORTEST_TTL)
}

/// How long a new follower waits for its first answer about a foreign lock. One that was taken for
/// a claim which outlasts outages is not lost just because no answer comes.
fn first_doubt(claim: &Claim) -> Duration {
    match view::is_known_taken(claim) {
        true => validity(claim) - claim.request.lease / 2,
        false => claim.request.lease / 2,
    }
}

pub fn start(compat: Compat, key: Key, pace: Pace, listener: Listener) -> Following {
    let (publish, records) = watch::channel(None);
    let relay =
        move |_: &Key, record: Result<Arc<Record>>| drop(publish.send_replace(Some(record)));
    let following = compat.inner.follow(&key, pace, Arc::new(relay));
    let (host, stop) = (compat.host.clone(), CancellationToken::new());
    let follower = Follower {
        compat,
        key,
        listener,
        poll: if pace == Pace::Prompt { POLL } else { RELAXED_POLL },
        record: None,
        record_error: None,
        foreign_error: None,
        turn: None,
        occupant: None,
        next_step: Instant::default(),
        told: (None, None),
    };
    let running = stop.clone().run_until_cancelled_owned(follower.run(records));
    host.spawn(Box::pin(async move {
        running.await;
    }));
    Following::new(move || {
        stop.cancel();
        drop(following);
    })
}

struct Follower {
    compat: Compat,
    key: Key,
    listener: Listener,
    poll: Duration,
    /// The last one that could be read.
    record: Option<Arc<Record>>,
    record_error: Option<Error>,
    foreign_error: Option<Error>,
    turn: Option<Turn>,
    /// Whoever else has the foreign lock.
    occupant: Option<Occupant>,
    next_step: Instant,
    told: (Option<Arc<Record>>, Option<Error>),
}

/// The claim that dlock's own queue has granted.
struct Turn {
    claim: Claim,
    /// None until the foreign lock was first asked about.
    hold: Option<Hold>,
    /// When to stop waiting for an answer that confirms the hold.
    doubt_at: Option<Instant>,
}

impl Turn {
    fn was_taken(&self) -> bool {
        view::is_known_taken(&self.claim) || matches!(self.hold, Some(Hold::Taken | Hold::Lost(_)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Take,
    Extend,
    Look,
}

struct Answer {
    step: Step,
    token: Option<Token>,
    sent: Instant,
    attempt: Result<Attempt>,
}

impl Follower {
    async fn run(mut self, mut records: watch::Receiver<Option<Result<Arc<Record>>>>) {
        let host = self.compat.host.clone();
        let mut asking = FuturesUnordered::new();
        loop {
            let now = host.now();
            let mut alarm = now + self.poll;
            if asking.is_empty() && self.record.is_some() && self.record_error.is_none() {
                if now >= self.next_step {
                    let claim = self.turn.as_ref().map(|turn| turn.claim.clone());
                    asking.push(ask(self.compat.clone(), self.key.clone(), claim, self.step()));
                } else {
                    alarm = self.next_step;
                }
            }
            if let Some(doubt_at) = self.turn.as_ref().and_then(|turn| turn.doubt_at) {
                alarm = alarm.min(doubt_at).min(now + LONGEST_NAP);
            }
            let answer = tokio::select! {
                biased;
                Some(answer) = asking.next() => Some(answer),
                changed = records.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    let record = records.borrow_and_update().clone();
                    record.into_iter().for_each(|record| self.see(record, host.now()));
                    None
                }
                () = host.sleep_until(alarm) => None,
            };
            // Once the time is up the lock is lost, whatever a late answer says.
            self.doubt(host.now());
            answer.into_iter().for_each(|answer| self.learn(answer, host.now()));
            self.tell();
        }
    }

    fn step(&self) -> Step {
        match &self.turn {
            Some(turn) if turn.claim.request.heartbeat.is_none() => Step::Look,
            // A claim that is ending keeps the lock too, until its holder has stopped.
            Some(turn) if turn.was_taken() => Step::Extend,
            Some(turn) if turn.claim.ending().is_none() => Step::Take,
            _ => Step::Look,
        }
    }

    fn see(&mut self, record: Result<Arc<Record>>, now: Instant) {
        self.record_error = record.as_ref().err().cloned();
        let Ok(record) = record else { return };
        match (&mut self.turn, record.holders().first()) {
            (Some(turn), Some(claim)) if turn.claim.token() == claim.token() => {
                turn.claim = claim.clone();
                // Another follower took it, or this one did and has not heard yet.
                if view::is_known_taken(claim) && turn.hold == Some(Hold::Pending) {
                    (turn.hold, turn.doubt_at) = (None, Some(now + first_doubt(claim)));
                    self.next_step = now;
                }
            }
            (None, None) => {}
            (_, claim) => {
                self.turn = claim.map(|claim| Turn {
                    claim: claim.clone(),
                    hold: None,
                    doubt_at: Some(now + first_doubt(claim)),
                });
                self.occupant.take_if(|occupant| occupant.is_dlock);
                self.next_step = now;
            }
        }
        self.record = Some(record);
    }

    fn doubt(&mut self, now: Instant) {
        let Some(turn) = &mut self.turn else { return };
        if turn.doubt_at.take_if(|at| now >= *at).is_none() {
            return;
        }
        if turn.was_taken() {
            self.lose(format!("its {} lock was not extended in time", self.compat.kind));
        } else {
            turn.hold = Some(Hold::Pending);
        }
    }

    fn lose(&mut self, why: String) {
        let Some(turn) = &mut self.turn else { return };
        if !matches!(turn.hold, Some(Hold::Lost(_))) {
            if turn.claim.request.heartbeat.is_some() {
                tracing::warn!(key = %self.key, cause = %why, "a lock was lost");
            }
            (turn.hold, turn.doubt_at) = (Some(Hold::Lost(why)), None);
        }
    }

    fn learn(&mut self, Answer { step, token, sent, attempt }: Answer, now: Instant) {
        if token != self.turn.as_ref().and_then(|turn| turn.claim.token()) {
            return;
        }
        self.next_step = now + self.poll;
        self.foreign_error = None;
        match attempt {
            Err(error @ Error::Unreachable(_)) => {
                tracing::debug!(key = %self.key, %error, "cannot reach a foreign lock");
                if self.turn.is_some() {
                    self.next_step = now + POLL;
                }
            }
            Err(error) => self.foreign_error = Some(error),
            Ok(Attempt::Ours) => {
                self.occupant = None;
                let Some(turn) = &mut self.turn else { return };
                let lease = turn.claim.request.lease;
                let deadline = Deadline::new(sent, &Grant { token: 0, valid_for: lease, lease });
                if step != Step::Look {
                    self.next_step = deadline.renew_at;
                }
                if !matches!(turn.hold, Some(Hold::Lost(_))) {
                    turn.hold = Some(Hold::Taken);
                    let outlasts = validity(&turn.claim) - lease;
                    turn.doubt_at = (step != Step::Look).then_some(deadline.warn_at + outlasts);
                }
            }
            Ok(Attempt::Missed(occupant)) => {
                self.note(occupant);
                let Some(turn) = &mut self.turn else { return };
                // An answer from before it was known to be taken proves no loss.
                let is_outdated = step != Step::Extend && view::is_known_taken(&turn.claim);
                if is_outdated {
                    self.next_step = now;
                } else if turn.was_taken() {
                    self.lose(view::why_lost(self.compat.kind, self.occupant.as_ref()));
                } else {
                    (turn.hold, turn.doubt_at) = (Some(Hold::Pending), None);
                    self.next_step = now + POLL;
                }
            }
        }
    }

    /// An occupant keeps the time at which it was first dated, so that it is news only once.
    fn note(&mut self, found: Option<Occupant>) {
        let known = self.occupant.take();
        self.occupant = found.map(|found| {
            let since = found.since.or(Some(self.compat.host.wall()));
            known.filter(|known| known.mark == found.mark).unwrap_or(Occupant { since, ..found })
        });
    }

    fn tell(&mut self) {
        let error = self.record_error.clone().or_else(|| self.foreign_error.clone());
        // A holder that a new follower has not asked about yet must not be shown as a waiter.
        let hold = self.turn.as_ref().map_or(Some(&Hold::Pending), |turn| turn.hold.as_ref());
        if let Some((record, hold)) = self.record.as_ref().zip(hold) {
            let (kind, wall) = (self.compat.kind, self.compat.host.wall());
            let foreign = self.occupant.as_ref().map(|found| view::claim_of(kind, found, wall));
            let shown = Arc::new(view::show(record, hold, foreign));
            if self.told.0.as_ref() != Some(&shown) || self.told.1.is_some() && error.is_none() {
                (self.listener)(&self.key, Ok(shown.clone()));
                self.told = (Some(shown), None);
            }
        }
        if let Some(error) = error.filter(|error| self.told.1.as_ref() != Some(error)) {
            (self.listener)(&self.key, Err(error.clone()));
            self.told.1 = Some(error);
        }
    }
}

async fn ask(compat: Compat, key: Key, claim: Option<Claim>, step: Step) -> Answer {
    let sent = compat.host.now();
    let lease = claim.as_ref().map(|claim| claim.request.lease).unwrap_or_default();
    let patience = (lease / 4).max(LEAST_PATIENCE);
    let answer =
        compat.host.before(sent + patience, make(&compat, &key, claim.as_ref(), step)).await;
    let attempt = answer.unwrap_or_else(|| Err(no_answer(patience)));
    Answer { step, token: claim.as_ref().and_then(Claim::token), sent, attempt }
}

async fn make(compat: &Compat, key: &Key, claim: Option<&Claim>, step: Step) -> Result<Attempt> {
    let (foreign, name) = (&compat.foreign, name(key));
    let Some(claim) = claim else { return foreign.look(&name).await.map(Attempt::Missed) };
    let (ticket, ttl) = (&claim.request.ticket, ttl(claim));
    let mark = compat.mark(key, ticket);
    match step {
        Step::Look => Ok(match foreign.look(&name).await? {
            Some(found) if found.mark == mark => Attempt::Ours,
            found => Attempt::Missed(found),
        }),
        Step::Extend => foreign.extend(&name, &mark, ttl).await,
        Step::Take => {
            let attempt = foreign.take(&name, &mark, ttl).await?;
            if let Attempt::Missed(_) = attempt {
                return Ok(attempt);
            }
            match compat.inner.renew(key, ticket, claim.token().unwrap_or_default(), true).await {
                Err(Error::Lost(_)) => {
                    foreign.release(&name, &mark, Duration::ZERO).await?;
                    Ok(Attempt::Missed(None))
                }
                Ok(_) | Err(Error::Revoked(_)) => Ok(attempt),
                Err(error) => Err(error),
            }
        }
    }
}
