//! Taking several locks together.
//!
//! Every caller takes its locks in the order of their keys, and keeps those that it has while it
//! waits for the next. So a caller waits only for callers that are further along in that order, and
//! no waits can form a cycle.

use std::sync::Arc;

use futures::future::{join_all, select_all};

use super::acquire::{Acquisition, LAST_ANSWER_TIME};
use super::guard::Guard;
use crate::lock::{ClaimMode, Error, Instant, Result};
use crate::store::Location;

/// The most locks that one call takes together.
pub const MAX_LOCKS_TOGETHER: usize = 32;

/// Takes all of `locks` by `end`, or none of them.
pub(super) async fn acquire(locks: Vec<Acquisition>, end: Option<Instant>) -> Result<Guard> {
    let locks = distinct(locks)?;
    let order = order(&locks, end).await?;
    loop {
        let mut held = Vec::new();
        let error = match take_in_order(&locks, &order, end, &mut held).await {
            Ok(()) => {
                held.sort_by_key(|(index, _)| *index);
                return Ok(Guard::together(held.into_iter().map(|(_, guard)| guard).collect()));
            }
            Err(error) => error,
        };
        let was_lost = matches!(error, Error::Lost(_) | Error::Revoked(_));
        // During an outage the guards are only dropped, since a release would take a lease to fail.
        if matches!(error, Error::NotAcquired(_)) {
            let host = &locks[0].shared.host;
            let releasing = join_all(held.into_iter().map(|(_, guard)| guard.release()));
            host.before(host.now() + LAST_ANSWER_TIME, releasing).await;
        }
        if !was_lost || end.is_some_and(|end| locks[0].shared.host.now() >= end) {
            return Err(error);
        }
    }
}

/// Fails as soon as a lock that was already taken is lost.
async fn take_in_order(
    locks: &[Acquisition],
    order: &[usize],
    end: Option<Instant>,
    held: &mut Vec<(usize, Guard)>,
) -> Result<()> {
    for &index in order {
        let losses: Vec<_> = held.iter().map(|(_, guard)| Box::pin(guard.lost())).collect();
        let any_lost = async {
            if losses.is_empty() {
                std::future::pending().await
            } else {
                select_all(losses).await.0
            }
        };
        tokio::select! {
            biased;
            error = any_lost => return Err(error),
            guard = locks[index].acquire_by(end) => held.push((index, guard?)),
        }
    }
    match held.iter().all(|(_, guard)| guard.is_held()) {
        true => Ok(()),
        false => Err(Error::Lost("it was not renewed during the wait for the others".into())),
    }
}

/// Keeps one claim for each key, since a second would wait for the first. A transfer from an
/// account to itself names its lock twice.
fn distinct(locks: Vec<Acquisition>) -> Result<Vec<Acquisition>> {
    let mut kept: Vec<Acquisition> = Vec::new();
    for lock in locks {
        if kept.first().is_some_and(|first| !Arc::ptr_eq(&first.shared, &lock.shared)) {
            return Err(Error::Invalid("locks taken together must come from one client".into()));
        }
        match kept.iter_mut().find(|other| other.key == lock.key) {
            Some(other) if other.request.permits != lock.request.permits => {
                let fault = format!("{} is named twice, with different permits", lock.key);
                return Err(Error::Invalid(fault));
            }
            Some(other) if other.request.mode == ClaimMode::Shared => *other = lock,
            Some(_) => {}
            None => kept.push(lock),
        }
        if kept.len() > MAX_LOCKS_TOGETHER {
            let fault = format!("at most {MAX_LOCKS_TOGETHER} locks can be taken together");
            return Err(Error::Invalid(fault));
        }
    }
    Ok(kept)
}

/// The indices of `locks`, in the order in which every caller takes them.
async fn order(locks: &[Acquisition], end: Option<Instant>) -> Result<Vec<usize>> {
    let has_one_name = locks.iter().all(|lock| lock.key.name() == locks[0].key.name());
    let mut located: Vec<(Location, Option<&str>, usize)> = Vec::new();
    for (index, lock) in locks.iter().enumerate() {
        let namesake = located.iter().find(|(.., at)| locks[*at].key.name() == lock.key.name());
        let location = match namesake {
            Some((location, ..)) => location.clone(),
            None if has_one_name => Location::default(),
            None => lock.through_outage(end, || lock.shared.claims.locate(&lock.key)).await?,
        };
        located.push((location, lock.key.tag(), index));
    }
    located.sort();
    match located.array_windows().find(|[a, b]| (&a.0, a.1) == (&b.0, b.1)) {
        Some([a, b]) => Err(Error::Invalid(format!(
            "{} and {} are the same lock: name only one",
            locks[a.2].key, locks[b.2].key
        ))),
        None => Ok(located.into_iter().map(|(.., index)| index).collect()),
    }
}
