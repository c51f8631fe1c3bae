//! What the reconciler adds to the log of grants and to the histories.

use std::collections::HashMap;

use super::cluster_state::ClusterState;
use super::location::{LockId, LockLocation};
use super::term::Term;
use super::tracked_lock::TrackedLock;
use crate::catalog::{Catalog, LockName};
use crate::history::{
    End, Gap, GapCause, GrantEvent, History, HistoryId, HolderCheck, Moment, Row, cause,
};
use crate::lock::{Claim, Ending, Record, Token, WallTime, detail};
use crate::operator::cause::Cause;
use crate::operator::plan::HolderChange;
use crate::operator::spec::LockKind;
use crate::operator::topics::Topic;

fn history_id(namespace: &str, location: &LockLocation) -> HistoryId {
    let LockLocation { name, key, .. } = location;
    HistoryId { namespace: namespace.into(), backend: name.clone(), key: key.clone() }
}

/// Logs the changes that a plan found among the lock's own claims, and gives the history their
/// causes.
pub fn note_changes(changes: &[HolderChange], tracked: &TrackedLock, catalog: &Catalog) {
    let Some(location) = tracked.location.as_ref().filter(|_| !changes.is_empty()) else { return };
    let id = history_id(&tracked.spec.namespace, location);
    let (now, wall) = (catalog.host().now(), catalog.host().wall());
    let log = |event, row: &Row| {
        catalog.grant_log.write(event, (tracked.spec.object_name(), &id), row, now)
    };
    // The claim API logs its own claims, since it sees every one. It cannot know that the
    // reconciler has released the claim of a stopped pod.
    let is_claimed = matches!(tracked.spec.kind, LockKind::Claimed);
    for change in changes {
        match change {
            HolderChange::Granted { .. } if is_claimed => {}
            HolderChange::Granted { holder, token, slot, .. } => {
                let row = Row { slot: *slot, ..Row::new(*token, holder, Moment::About(wall)) };
                log(GrantEvent::Granted, &row);
            }
            HolderChange::Ended { holder, token, cause, reason, .. } => {
                let end = End::new(Moment::About(wall), cause.name(), reason.as_deref());
                let row = Row { end: Some(end), ..Row::new(*token, holder, Moment::About(wall)) };
                if !is_claimed || *cause == Cause::PodStopped {
                    log(event_of(*cause), &row);
                }
                catalog.history_backlog.add_seen(&id, History { rows: vec![row], gaps: vec![] });
            }
        }
    }
}

/// Logs that a stopped pod's tagged claim was released, if it held. No plan follows such a claim.
pub fn log_stopped_pod(claim: &Claim, lock: &LockName, location: &LockLocation, catalog: &Catalog) {
    if claim.holding.is_none() || claim.ending().is_some() {
        return;
    }
    let time = Moment::At(catalog.host().wall());
    let end = Some(End::new(time, Cause::PodStopped.name(), None));
    let row = Row { end, ..Row::of(claim, &catalog.cluster().name, time) };
    let lock = (lock.name.as_str(), &history_id(&lock.namespace, location));
    catalog.grant_log.write(GrantEvent::Released, lock, &row, catalog.host().now());
}

fn event_of(cause: Cause) -> GrantEvent {
    match cause {
        Cause::Revoked => GrantEvent::Revoked,
        cause if cause.is_loss() => GrantEvent::Lost,
        _ => GrantEvent::Released,
    }
}

impl Term {
    /// Adds to the history how the holders in `record` differ from those in the lock's last record.
    /// This sees more than plans do: every record, and the claims of other clusters and programs.
    pub(super) fn note_holders(&self, id: LockId, record: &Record, state: &ClusterState) {
        let (Some(tracked), Some(work)) = (state.tracked_locks.get(&id), self.work.get(&id)) else {
            return;
        };
        let Some(location) = &tracked.location else { return };
        let (catalog, namespace) = (&state.catalog, &tracked.spec.namespace);
        let mut comparison = Comparison {
            cluster: &catalog.cluster().name,
            now: catalog.host().wall(),
            seen: History::default(),
        };
        let history = history_id(namespace, location);
        if let Some(earlier) = &work.record {
            comparison.compare(earlier, record);
            if comparison.seen != History::default() {
                catalog.history_backlog.add_seen(&history, comparison.seen);
            }
            return;
        }
        let is_followed = self.interested.get(Topic::key(&location.key)).any(|other| {
            let same_history = |other: &TrackedLock| {
                other.location == tracked.location && other.spec.namespace == *namespace
            };
            self.work.get(other).is_some_and(|work| work.record.is_some())
                && state.tracked_locks.get(other).is_some_and(same_history)
        });
        if !is_followed {
            comparison.compare(&Record::default(), record);
            let holders = record.holders().iter().map(|claim| (name(claim).0, granted_at(claim)));
            let check = HolderCheck { at: comparison.now, holders: holders.collect() };
            catalog.history_backlog.add_check(&history, comparison.seen, check);
        }
    }
}

/// Finds the grants that began and ended between two records of one key.
struct Comparison<'a> {
    cluster: &'a str,
    now: WallTime,
    seen: History,
}

impl Comparison<'_> {
    fn compare(&mut self, earlier: &Record, record: &Record) {
        let mut gone: HashMap<_, _> = earlier.holders().iter().map(|c| (name(c), c)).collect();
        let mut first_grant = self.now;
        for claim in record.holders() {
            let before = gone.remove(&name(claim));
            if before.is_some_and(|before| is_kept(before) == is_kept(claim)) {
                continue;
            }
            // A grant that needs no write has no time of its own. Its claim's time may be that of a
            // renewal while it waited.
            let has_waited = || earlier.waiters().iter().any(|waiter| waiter.id() == claim.id());
            let since = match claim.request.heartbeat {
                Some(_) => Moment::At(granted_at(claim)),
                None if claim.is_foreign() || has_waited() => Moment::About(self.now),
                None => Moment::About(granted_at(claim)),
            };
            first_grant = first_grant.min(since.time());
            let finished = End::new(Moment::At(claim.renewed_at), cause::RELEASED, None);
            self.add(claim, since, is_kept(claim).then_some(finished));
        }
        for claim in earlier.holders().iter().filter(|c| gone.contains_key(&name(c)) && !is_kept(c))
        {
            // A holder is taken to have left before its successor came.
            let time = Moment::About(first_grant.max(claim.renewed_at).min(self.now));
            let end = match claim.ending() {
                Some(Ending::Revoked(reason)) => End::new(time, cause::REVOKED, Some(reason)),
                // Only the plan of the lock that made such a claim knows why it ended.
                _ if claim.request.heartbeat.is_some() => End::new(time, cause::UNKNOWN, None),
                _ if claim.looks_dead(self.now) => End::new(time, cause::NOT_RENEWED, None),
                _ => End::new(time, cause::RELEASED, None),
            };
            let since = match claim.request.heartbeat {
                Some(_) => Moment::At(granted_at(claim)),
                None if claim.is_foreign() || granted_at(claim) == claim.renewed_at => time,
                None => Moment::About(granted_at(claim)),
            };
            self.add(claim, since, Some(end));
        }
    }

    fn add(&mut self, claim: &Claim, since: Moment, end: Option<End>) {
        let row = Row { end, ..Row::of(claim, self.cluster, since) };
        if row.cluster.is_some() || claim.request.detail(detail::LOCK_UID).is_none() {
            // The gap takes the grant's time, so that a new reconciler's report changes nothing.
            let time = row.end.as_ref().map_or(since, |end| end.time).time();
            self.seen.add_gap(Gap { cause: GapCause::Sampled, since: time, until: Some(time) });
        }
        self.seen.add(row);
    }
}

/// Tells a key's grants apart. Foreign holders have no token, and differ only in name.
fn name(claim: &Claim) -> (Token, &str) {
    (claim.token().unwrap_or(0), &claim.request.holder)
}

fn granted_at(claim: &Claim) -> WallTime {
    claim.holding.as_ref().map_or(claim.renewed_at, |holding| holding.since)
}

/// Whether the holder has finished, and only keeps the lock taken.
fn is_kept(claim: &Claim) -> bool {
    matches!(claim.ending(), Some(Ending::KeptUntil(_)))
}
