//! The history of one key: adding to it, and keeping it within its bounds.

use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::gap::{Gap, GapCause};
use super::row::{End, Moment, Row, cause};
use crate::lock::{Key, Token, WallTime};

/// The most grants in one history.
pub const MOST_ROWS: usize = 200;
/// The most bytes that one history's grants take up when stored.
pub const MOST_BYTES: usize = 32 * 1024;
const MOST_GAPS: usize = 16;
/// A grant that began less than this long before a [`HolderCheck`] may be newer than the record
/// that the check is from.
const RECORD_LAG: Duration = Duration::from_secs(1);

/// Names a history. All the locks of a namespace that have the same backend and key share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HistoryId {
    /// The locks' namespace.
    pub namespace: CompactString,
    /// Their `LockBackend`, or the name of the built-in backend.
    pub backend: CompactString,
    /// Their key. A key with a tag has no history.
    pub key: Key,
}

/// Who held one key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// The grants, in the order in which they were first reported.
    pub rows: Vec<Row>,
    /// Where grants may be missing.
    pub gaps: Vec<Gap>,
}

/// The holders in the first record that a reconciler read of a key.
#[derive(Clone, Debug)]
pub struct HolderCheck {
    /// When the record was read.
    pub at: WallTime,
    /// Each holder's token, and the time of its grant.
    pub holders: Vec<(Token, WallTime)>,
}

impl History {
    /// Adds a grant, or what `row` says of a grant that is known.
    pub fn add(&mut self, row: Row) {
        match self.rows.iter_mut().rfind(|known| known.is_reported_by(&row)) {
            Some(known) => known.join(row),
            None => self.rows.push(row),
        }
    }

    /// Adds a gap. Gaps with the same cause become one that covers both.
    pub fn add_gap(&mut self, gap: Gap) {
        match self.gaps.iter_mut().find(|known| known.cause == gap.cause) {
            Some(known) => known.cover(&gap),
            None => self.gaps.push(gap),
        }
        // Each replica that was killed leaves a gap of its own, so only those can be too many.
        while self.gaps.len() > MOST_GAPS
            && let Some(oldest) =
                self.gaps.iter().position(|gap| matches!(gap.cause, GapCause::Unwritten(_)))
        {
            let oldest = self.gaps.remove(oldest);
            self.add_gap(Gap { cause: GapCause::Unwatched, ..oldest });
        }
    }

    /// Adds all of `other`, which is newer.
    pub fn merge(&mut self, other: Self) {
        // What `other` has dropped may include the ends of grants that are open here. Those grants
        // are dropped too, or they would seem to last for ever.
        if let Some(gap) = other.gaps.iter().find(|gap| gap.cause == GapCause::Dropped) {
            let is_in_doubt = |row: &mut Row| {
                row.end.is_none()
                    && gap.reaches(row.since.time())
                    && !other.rows.iter().any(|later| row.is_reported_by(later))
            };
            let oldest = self.rows.extract_if(.., is_in_doubt).map(|row| row.since.time()).min();
            self.add_gap(Gap { since: oldest.unwrap_or(gap.since), ..gap.clone() });
        }
        other.rows.into_iter().for_each(|row| self.add(row));
        other.gaps.into_iter().for_each(|gap| self.add_gap(gap));
    }

    /// Whether the history lacks a holder that `check` found.
    pub fn lacks_holder(&self, check: &HolderCheck) -> bool {
        let mut settled = check.holders.iter().filter(|(_, since)| *since + RECORD_LAG < check.at);
        settled.any(|(token, _)| self.rows.iter().all(|row| row.token != *token))
    }

    /// Ends the grants that `check` found to be gone, and returns whether there were any.
    pub fn end_gone(&mut self, check: &HolderCheck) -> bool {
        let is_gone = |row: &Row| {
            row.end.is_none()
                && row.since.time() + RECORD_LAG < check.at
                && check.holders.iter().all(|(token, _)| *token != row.token)
        };
        let mut found = false;
        for row in self.rows.iter_mut().filter(|row| is_gone(row)) {
            row.end = Some(End::new(Moment::About(check.at), cause::UNKNOWN, None));
            found = true;
        }
        found
    }

    /// Drops grants until at most `most` are left.
    pub fn keep_rows(&mut self, most: usize) {
        while self.rows.len() > most {
            self.drop_oldest();
        }
    }

    /// Drops grants until the history may be stored.
    pub fn fit(&mut self) {
        self.keep_rows(MOST_ROWS);
        let size = |row: &Row| serde_json::to_vec(row).map_or(0, |json| json.len() + 1);
        let mut bytes: usize = self.rows.iter().map(size).sum();
        while bytes > MOST_BYTES
            && let Some(dropped) = self.drop_oldest()
        {
            bytes -= size(&dropped);
        }
    }

    /// Drops the grant that ended first, or the oldest if none has ended, and leaves a gap for it.
    fn drop_oldest(&mut self) -> Option<Row> {
        let until = |row: &Row| row.end.as_ref().map(|end| end.time.time());
        let age = |row: &Row| (row.end.is_none(), until(row), row.since.time());
        let (index, _) = self.rows.iter().enumerate().min_by_key(|(_, row)| age(row))?;
        let row = self.rows.remove(index);
        self.add_gap(Gap { cause: GapCause::Dropped, since: row.since.time(), until: until(&row) });
        Some(row)
    }
}
