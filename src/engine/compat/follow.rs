//! Following a key together with its foreign lock, and taking and extending that lock for claims
//! that use a heartbeat.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::foreign_lock::{Compat, POLL, name};
use super::view::{self, ForeignLockState};
use crate::engine::timeout::no_answer;
use crate::lock::{Claim, Deadline, Error, Grant, Instant, Key, Record, Result, Token};
use crate::store::{FollowHandle, ForeignHolder, ForeignOutcome, Pace, RecordListener};

const RELAXED_POLL: Duration = Duration::from_secs(3);
/// Tokio's timers stop while the machine is suspended, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
/// A foreign lock is taken for at least this long, so that another replica has time to become the
/// reconciler and extend it.
const SHORTEST_TTL: Duration = Duration::from_secs(10);

/// The longest that a foreign lock is taken for. Every format can store it.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// How long a foreign lock is safe after it was extended, if nothing extends it again.
fn validity(claim: &Claim) -> Duration {
    let outlasts = claim.outlasts_heartbeat_by().unwrap_or_default();
    claim.request.lease + outlasts.min(LONGEST_TTL)
}

/// How long to take the foreign lock for. The holder is told of a loss once [`validity`] has
/// passed, and then needs the lock for one more lease while it stops.
fn ttl(claim: &Claim) -> Duration {
    (validity(claim) + claim.request.lease).max(SHORTEST_TTL)
}

/// How long a new follower waits for its first answer about a foreign lock. If the lock was taken
/// for a claim that outlasts its heartbeat, the wait is longer, so that an outage does not count as
/// a loss.
fn first_answer_timeout(claim: &Claim) -> Duration {
    match view::is_known_taken(claim) {
        true => validity(claim) - claim.request.lease / 2,
        false => claim.request.lease / 2,
    }
}

pub fn start(compat: Compat, key: Key, pace: Pace, listener: RecordListener) -> FollowHandle {
    let (publish, records) = watch::channel(None);
    let relay =
        move |_: &Key, record: Result<Arc<Record>>| drop(publish.send_replace(Some(record)));
    let following = compat.inner.follow(&key, pace, Arc::new(relay));
    let (host, stop) = (compat.host.clone(), CancellationToken::new());
    let follower = ForeignFollower {
        compat,
        key,
        listener,
        poll: if pace == Pace::Prompt { POLL } else { RELAXED_POLL },
        record: None,
        record_error: None,
        foreign_error: None,
        granted: None,
        foreign_holder: None,
        next_step: Instant::default(),
        last_notified: (None, None),
    };
    let running = stop.clone().run_until_cancelled_owned(follower.run(records));
    host.spawn(Box::pin(async move {
        running.await;
    }));
    FollowHandle::new(move || {
        stop.cancel();
        drop(following);
    })
}

struct ForeignFollower {
    compat: Compat,
    key: Key,
    listener: RecordListener,
    poll: Duration,
    /// The last record that could be read.
    record: Option<Arc<Record>>,
    record_error: Option<Error>,
    foreign_error: Option<Error>,
    granted: Option<GrantedClaim>,
    /// Whoever else has the foreign lock.
    foreign_holder: Option<ForeignHolder>,
    next_step: Instant,
    last_notified: (Option<Arc<Record>>, Option<Error>),
}

/// The claim that dlock's own queue has granted.
struct GrantedClaim {
    claim: Claim,
    /// Whether the claim has the foreign lock. `None` while the first answer about that is awaited.
    hold: Option<ForeignLockState>,
    /// When to stop waiting for an answer that confirms that the claim has the foreign lock.
    stale_at: Option<Instant>,
}

impl GrantedClaim {
    fn was_taken(&self) -> bool {
        view::is_known_taken(&self.claim)
            || matches!(self.hold, Some(ForeignLockState::Taken | ForeignLockState::Lost(_)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ForeignOp {
    Take,
    Extend,
    ReadHolder,
}

struct ForeignReply {
    step: ForeignOp,
    token: Option<Token>,
    sent: Instant,
    attempt: Result<ForeignOutcome>,
}

impl ForeignFollower {
    async fn run(mut self, mut records: watch::Receiver<Option<Result<Arc<Record>>>>) {
        let host = self.compat.host.clone();
        let mut asking = FuturesUnordered::new();
        loop {
            let now = host.now();
            let mut alarm = now + self.poll;
            if asking.is_empty() && self.record.is_some() && self.record_error.is_none() {
                if now >= self.next_step {
                    let claim = self.granted.as_ref().map(|granted| granted.claim.clone());
                    asking.push(ask(self.compat.clone(), self.key.clone(), claim, self.step()));
                } else {
                    alarm = self.next_step;
                }
            }
            if let Some(stale_at) = self.granted.as_ref().and_then(|granted| granted.stale_at) {
                alarm = alarm.min(stale_at).min(now + LONGEST_SLEEP);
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
            // Check the deadline before the answer, so that a late answer cannot save a lost lock.
            self.mark_stale(host.now());
            answer.into_iter().for_each(|answer| self.learn(answer, host.now()));
            self.notify();
        }
    }

    fn step(&self) -> ForeignOp {
        match &self.granted {
            Some(granted) if granted.claim.request.heartbeat.is_none() => ForeignOp::ReadHolder,
            // The foreign lock is extended even for a revoked claim, until its holder has stopped.
            Some(granted) if granted.was_taken() => ForeignOp::Extend,
            Some(granted) if granted.claim.ending().is_none() => ForeignOp::Take,
            _ => ForeignOp::ReadHolder,
        }
    }

    fn see(&mut self, record: Result<Arc<Record>>, now: Instant) {
        self.record_error = record.as_ref().err().cloned();
        let Ok(record) = record else { return };
        match (&mut self.granted, record.holders().first()) {
            (Some(granted), Some(claim)) if granted.claim.token() == claim.token() => {
                granted.claim = claim.clone();
                // The record shows that the foreign lock was taken: by another follower, or by a
                // request of this one that is not answered yet.
                if view::is_known_taken(claim) && granted.hold == Some(ForeignLockState::Pending) {
                    (granted.hold, granted.stale_at) =
                        (None, Some(now + first_answer_timeout(claim)));
                    self.next_step = now;
                }
            }
            (None, None) => {}
            (_, claim) => {
                self.granted = claim.map(|claim| GrantedClaim {
                    claim: claim.clone(),
                    hold: None,
                    stale_at: Some(now + first_answer_timeout(claim)),
                });
                self.foreign_holder.take_if(|foreign_holder| foreign_holder.is_dlock);
                self.next_step = now;
            }
        }
        self.record = Some(record);
    }

    fn mark_stale(&mut self, now: Instant) {
        let Some(granted) = &mut self.granted else { return };
        if granted.stale_at.take_if(|at| now >= *at).is_none() {
            return;
        }
        if granted.was_taken() {
            self.lose(format!("its {} lock was not extended in time", self.compat.kind));
        } else {
            granted.hold = Some(ForeignLockState::Pending);
        }
    }

    fn lose(&mut self, why: String) {
        let Some(granted) = &mut self.granted else { return };
        if !matches!(granted.hold, Some(ForeignLockState::Lost(_))) {
            if granted.claim.request.heartbeat.is_some() {
                tracing::warn!(key = %self.key, cause = %why, "a lock was lost");
            }
            (granted.hold, granted.stale_at) = (Some(ForeignLockState::Lost(why)), None);
        }
    }

    fn learn(&mut self, ForeignReply { step, token, sent, attempt }: ForeignReply, now: Instant) {
        if token != self.granted.as_ref().and_then(|granted| granted.claim.token()) {
            return;
        }
        self.next_step = now + self.poll;
        self.foreign_error = None;
        match attempt {
            Err(error @ Error::Unreachable(_)) => {
                tracing::debug!(key = %self.key, %error, "cannot reach a foreign lock");
                if self.granted.is_some() {
                    self.next_step = now + POLL;
                }
            }
            Err(error) => self.foreign_error = Some(error),
            Ok(ForeignOutcome::Ours) => {
                self.foreign_holder = None;
                let Some(granted) = &mut self.granted else { return };
                let lease = granted.claim.request.lease;
                let deadline =
                    Deadline::new(sent, &Grant { token: 0, slot: None, valid_for: lease, lease });
                if step != ForeignOp::ReadHolder {
                    self.next_step = deadline.renew_at;
                }
                if !matches!(granted.hold, Some(ForeignLockState::Lost(_))) {
                    granted.hold = Some(ForeignLockState::Taken);
                    let outlasts = validity(&granted.claim) - lease;
                    granted.stale_at =
                        (step != ForeignOp::ReadHolder).then_some(deadline.warn_at + outlasts);
                }
            }
            Ok(ForeignOutcome::Missed(foreign_holder)) => {
                self.note(foreign_holder);
                let Some(granted) = &mut self.granted else { return };
                // The request was sent before the record showed the lock as taken, so this miss
                // does not prove that the lock was lost.
                let is_outdated = step != ForeignOp::Extend && view::is_known_taken(&granted.claim);
                if is_outdated {
                    self.next_step = now;
                } else if granted.was_taken() {
                    self.lose(view::why_lost(self.compat.kind, self.foreign_holder.as_ref()));
                } else {
                    (granted.hold, granted.stale_at) = (Some(ForeignLockState::Pending), None);
                    self.next_step = now + POLL;
                }
            }
        }
    }

    /// Records the foreign holder. A holder that was already known keeps its first `since`, so that
    /// the listener is not notified again at every poll.
    fn note(&mut self, found: Option<ForeignHolder>) {
        let known = self.foreign_holder.take();
        self.foreign_holder = found.map(|found| {
            let since = found.since.or(Some(self.compat.host.wall()));
            known
                .filter(|known| known.owner_value == found.owner_value)
                .unwrap_or(ForeignHolder { since, ..found })
        });
    }

    fn notify(&mut self) {
        let error = self.record_error.clone().or_else(|| self.foreign_error.clone());
        // Until the first answer about the foreign lock, no record is sent to the listener, since
        // it could show a holder as a waiter.
        let hold = self
            .granted
            .as_ref()
            .map_or(Some(&ForeignLockState::Pending), |granted| granted.hold.as_ref());
        if let Some((record, hold)) = self.record.as_ref().zip(hold) {
            let (kind, wall) = (self.compat.kind, self.compat.host.wall());
            let foreign =
                self.foreign_holder.as_ref().map(|found| view::claim_of(kind, found, wall));
            let shown = Arc::new(view::show(record, hold, foreign));
            if self.last_notified.0.as_ref() != Some(&shown)
                || self.last_notified.1.is_some() && error.is_none()
            {
                (self.listener)(&self.key, Ok(shown.clone()));
                self.last_notified = (Some(shown), None);
            }
        }
        if let Some(error) = error.filter(|error| self.last_notified.1.as_ref() != Some(error)) {
            (self.listener)(&self.key, Err(error.clone()));
            self.last_notified.1 = Some(error);
        }
    }
}

async fn ask(compat: Compat, key: Key, claim: Option<Claim>, step: ForeignOp) -> ForeignReply {
    let sent = compat.host.now();
    let lease = claim.as_ref().map(|claim| claim.request.lease).unwrap_or_default();
    let time_limit = (lease / 4).max(SHORTEST_TIMEOUT);
    let answer =
        compat.host.before(sent + time_limit, make(&compat, &key, claim.as_ref(), step)).await;
    let attempt = answer.unwrap_or_else(|| Err(no_answer(time_limit)));
    ForeignReply { step, token: claim.as_ref().and_then(Claim::token), sent, attempt }
}

async fn make(
    compat: &Compat,
    key: &Key,
    claim: Option<&Claim>,
    step: ForeignOp,
) -> Result<ForeignOutcome> {
    let (foreign, name) = (&compat.foreign, name(key));
    let Some(claim) = claim else {
        return foreign.read_holder(&name).await.map(ForeignOutcome::Missed);
    };
    let (ticket, ttl) = (&claim.request.ticket, ttl(claim));
    let owner_value = compat.owner_value(key, ticket);
    match step {
        ForeignOp::ReadHolder => Ok(match foreign.read_holder(&name).await? {
            Some(found) if found.owner_value == owner_value => ForeignOutcome::Ours,
            found => ForeignOutcome::Missed(found),
        }),
        ForeignOp::Extend => foreign.extend(&name, &owner_value, ttl).await,
        ForeignOp::Take => {
            let attempt = foreign.take(&name, &owner_value, ttl).await?;
            if let ForeignOutcome::Missed(_) = attempt {
                return Ok(attempt);
            }
            match compat.inner.renew(key, ticket, claim.token().unwrap_or_default(), true).await {
                Err(Error::Lost(_)) => {
                    foreign.release(&name, &owner_value, Duration::ZERO).await?;
                    Ok(ForeignOutcome::Missed(None))
                }
                Ok(_) | Err(Error::Revoked(_)) => Ok(attempt),
                Err(error) => Err(error),
            }
        }
    }
}
