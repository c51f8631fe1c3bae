//! What `dlock history` shows, in the form that `-o json` prints.

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use crate::api::{DistributedLock, HolderStatus, LockMode};
use crate::catalog::BUILT_IN;
use crate::history::lease::StoredHistory;
use crate::history::{Gap, GapCause, MOST_BYTES, MOST_ROWS, Moment, Row};
use crate::lock::{Slot, Token, WallTime};

/// These grants can be missing from any history without leaving a gap.
const ALWAYS: &str = "a short grant can be missing if its holder did not use this namespace's \
                      DistributedLocks, or if a replica stopped before it could write it";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HistoryReport {
    pub namespace: String,
    pub key: String,
    pub backend: String,
    /// The oldest comes first.
    pub grants: Vec<GrantReport>,
    pub gaps: Vec<GapReport>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantReport {
    pub holder: String,
    pub fencing_token: Option<Token>,
    pub mode: LockMode,
    pub slot: Option<Slot>,
    pub since: Timestamp,
    pub since_is_estimate: bool,
    pub until: Option<Timestamp>,
    pub until_is_estimate: bool,
    pub cause: Option<String>,
    pub reason: Option<String>,
    pub cluster: Option<String>,
    pub pod: Option<String>,
}

#[derive(Serialize)]
pub struct GapReport {
    pub cause: &'static str,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    pub message: String,
}

impl HistoryReport {
    pub fn of_lock(
        lock: &DistributedLock,
        stored: Option<StoredHistory>,
        since: Option<Timestamp>,
    ) -> Self {
        let mut report = Self {
            namespace: lock.namespace().unwrap_or_default(),
            key: lock.backend_key(),
            backend: lock.backend().unwrap_or(BUILT_IN).to_owned(),
            grants: Vec::new(),
            gaps: Vec::new(),
            notes: Vec::new(),
        };
        let rows = stored.as_ref().map_or(&[][..], |stored| &stored.history.rows[..]);
        let is_listed = |token| rows.iter().any(|row| row.token == token);
        let shown = lock.status.as_ref().map_or(&[][..], |status| &status.holders[..]);
        let unlisted = shown.iter().filter(|holder| !is_listed(holder.fencing_token));
        report.grants.extend(unlisted.map(GrantReport::from));
        if !report.grants.is_empty() {
            report.note(
                "the lock's status has a holder that the history lacks, so others may be missing \
                 too. If this lasts, see the operator's log",
            );
        }
        let is_shown = |token| shown.iter().any(|holder| holder.fencing_token == token);
        if rows.iter().any(|row| row.end.is_none() && !is_shown(row.token)) {
            report
                .note("the lock's status lacks a holder that is listed here, so it may have left");
        }
        if lock.spec.shards.is_some() {
            report.note("shards have no history: their grants are in the operator's log");
        }
        if lock.status.is_none() {
            report.note("the operator has not reported on this lock; is the operator running?");
        }
        report.fill_in(stored, since);
        report
    }

    /// `others` are the same key's histories on other backends.
    pub fn of_deleted_lock(
        stored: StoredHistory,
        others: &[StoredHistory],
        since: Option<Timestamp>,
    ) -> Self {
        let mut report = Self {
            namespace: stored.id.namespace.to_string(),
            key: stored.id.key.name().to_owned(),
            backend: stored.id.backend.to_string(),
            grants: Vec::new(),
            gaps: Vec::new(),
            notes: Vec::new(),
        };
        report.note("no DistributedLock has this key now, so the operator no longer follows it");
        for other in others {
            let backend = &other.id.backend;
            report.note(&format!("the key has an older history on backend {backend}, not shown"));
        }
        report.fill_in(Some(stored), since);
        report
    }

    fn note(&mut self, note: &str) {
        self.notes.push(note.to_owned());
    }

    fn fill_in(&mut self, stored: Option<StoredHistory>, since: Option<Timestamp>) {
        let since = since.map(WallTime::from).unwrap_or_default();
        if let Some(StoredHistory { began, history, .. }) = stored {
            let reaches = |row: &&Row| row.end.as_ref().is_none_or(|end| end.time.time() >= since);
            self.grants.extend(history.rows.iter().filter(reaches).map(GrantReport::from));
            self.gaps
                .extend(history.gaps.iter().filter(|gap| gap.reaches(since)).map(GapReport::from));
            if began > since {
                self.note(&format!("this history was begun at {:.0}", began.timestamp()));
            }
        } else {
            self.note("the operator has written no history for this key");
        }
        // Tokens give the true order even if the replicas' clocks differ.
        match self.grants.iter().all(|grant| grant.fencing_token.is_some()) {
            true => self.grants.sort_by_key(|grant| grant.fencing_token),
            false => self.grants.sort_by_key(|grant| grant.since),
        }
        self.note(ALWAYS);
    }
}

impl From<&Row> for GrantReport {
    fn from(row: &Row) -> Self {
        let end = row.end.as_ref();
        Self {
            holder: row.holder.to_string(),
            fencing_token: (row.token != 0).then_some(row.token),
            mode: if row.shared { LockMode::Shared } else { LockMode::Exclusive },
            slot: row.slot,
            since: row.since.time().timestamp(),
            since_is_estimate: matches!(row.since, Moment::About(_)),
            until: end.map(|end| end.time.time().timestamp()),
            until_is_estimate: end.is_some_and(|end| matches!(end.time, Moment::About(_))),
            cause: end.map(|end| end.cause.to_string()),
            reason: end.and_then(|end| end.reason.as_deref()).map(str::to_owned),
            cluster: row.cluster.as_deref().map(str::to_owned),
            pod: row.pod.as_deref().map(str::to_owned),
        }
    }
}

impl From<&HolderStatus> for GrantReport {
    fn from(holder: &HolderStatus) -> Self {
        let row =
            Row::new(holder.fencing_token, &holder.name, Moment::About(holder.since.0.into()));
        Self { mode: holder.mode, slot: holder.slot, ..Self::from(&row) }
    }
}

impl From<&Gap> for GapReport {
    fn from(gap: &Gap) -> Self {
        let (since, until) = (gap.since.timestamp(), gap.until.map(WallTime::timestamp));
        let end = until.map_or("now".into(), |until| format!("{until:.0}"));
        let span = format!("from {since:.0} to {end}");
        let (cause, message) = match &gap.cause {
            GapCause::Dropped => {
                let bounds = format!("{MOST_ROWS} grants or {} KiB", MOST_BYTES / 1024);
                ("Dropped", format!("grants {span} were dropped: a history keeps at most {bounds}"))
            }
            GapCause::Sampled => (
                "Sampled",
                format!(
                    "holders that do not use this operator were seen {span}, and it can miss \
                     their short grants"
                ),
            ),
            GapCause::Unwatched => (
                "Unwatched",
                format!("grants {span} may be missing: no replica wrote down what happened"),
            ),
            GapCause::Damaged => {
                ("Damaged", format!("grants before {end} are missing: the history was damaged"))
            }
            GapCause::Unwritten(replica) => (
                "Unwritten",
                format!(
                    "replica {replica} may have made grants after {since:.0} that it has not \
                     written"
                ),
            ),
        };
        Self { cause, since, until, message }
    }
}
