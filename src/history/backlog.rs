//! What one replica has yet to write to the histories, and whose turn it is. Nothing here does I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::Mutex;

use super::gap::{Gap, GapCause};
use super::key_history::{History, HistoryId, HolderCheck, MOST_ROWS};
use super::row::Row;
use crate::engine::fair_queue::FairQueue;
use crate::lock::{Instant, WallTime};

/// The least time between two writes of one history by one replica.
const REST: Duration = Duration::from_secs(2);
/// How long a namespace's writes wait after one of them has failed.
const BACK_OFF: Duration = Duration::from_secs(5);
/// How long a replica's [`GapCause::Unwritten`] covers. A replica that lives writes again sooner.
const UNWRITTEN_SPAN: Duration = Duration::from_secs(600);
/// While a namespace has more unwritten grants than this, each of its keys keeps only the last few.
const MOST_ROWS_PER_NAMESPACE: usize = 10_000;
const FEW_ROWS: usize = 2;
/// This is above the default limit on locks, so only locks that come and go can reach it.
const MOST_KEYS_PER_NAMESPACE: usize = 25_000;

/// What has happened to one key since this replica last wrote its history.
#[derive(Clone, Debug, Default)]
pub struct Unwritten {
    changes: History,
    check: Option<HolderCheck>,
    /// Whether the claim API reported some of the changes. No other replica may know of those.
    is_from_api: bool,
}

/// The changes that one replica has yet to write. Reporting one only takes a mutex.
#[derive(Default)]
pub struct Backlog(Mutex<State>);

#[derive(Default)]
struct State {
    namespaces: HashMap<CompactString, NamespaceBacklog>,
    changed: FairQueue<CompactString, HistoryId>,
    /// The keys that only need a [`HolderCheck`]. A new reconciler asks for one on every key, and
    /// real changes must not wait behind those.
    unchanged: FairQueue<CompactString, HistoryId>,
    resting: BTreeSet<(Instant, HistoryId)>,
}

#[derive(Default)]
struct NamespaceBacklog {
    keys: HashMap<HistoryId, KeyBacklog>,
    rows: usize,
    paused_until: Instant,
    /// How many reports were refused because there were too many keys.
    refused: u64,
}

#[derive(Default)]
struct KeyBacklog {
    unwritten: Unwritten,
    turn: Turn,
    /// Whether the stored history may have this replica's [`GapCause::Unwritten`].
    has_gap: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    #[default]
    None,
    Unchanged,
    Changed,
    /// The history is being written, or was written a moment ago.
    Taken,
}

impl Unwritten {
    fn is_empty(&self) -> bool {
        self.changes == History::default() && self.check.is_none()
    }

    /// Applies the changes to `history`. `written` is when that was last stored, if it was.
    /// `is_last` says that `replica` will answer no more claims.
    pub fn apply(
        &self,
        (history, written): (&mut History, Option<WallTime>),
        (replica, is_last): (&str, bool),
        now: WallTime,
    ) {
        let lacks_holder = self.check.as_ref().is_some_and(|check| history.lacks_holder(check));
        history.merge(self.changes.clone());
        if let Some(check) = &self.check {
            let has_ended_unseen = history.end_gone(check);
            if let Some(written) = written.filter(|_| lacks_holder || has_ended_unseen) {
                let (since, until) = (written.min(check.at), Some(check.at));
                history.add_gap(Gap { cause: GapCause::Unwatched, since, until });
            }
        }
        let cause = GapCause::Unwritten(replica.into());
        history.gaps.retain(|gap| gap.cause != cause);
        if self.is_from_api && !is_last {
            history.add_gap(Gap { cause, since: now, until: Some(now + UNWRITTEN_SPAN) });
        }
        history.fit();
    }
}

impl Backlog {
    /// Reports a grant that the claim API has made or seen end.
    pub fn add_answered(&self, id: &HistoryId, row: Row) {
        self.0.lock().change(id, Turn::Changed, |unwritten| {
            unwritten.is_from_api = true;
            unwritten.changes.add(row);
        });
    }

    /// Reports what the reconciler has seen.
    pub fn add_seen(&self, id: &HistoryId, seen: History) {
        self.0.lock().change(id, Turn::Changed, |unwritten| unwritten.changes.merge(seen));
    }

    /// Reports the first record that the reconciler has read of a key.
    pub fn add_check(&self, id: &HistoryId, seen: History, check: HolderCheck) {
        self.0.lock().change(id, Turn::Unchanged, |unwritten| {
            unwritten.changes.merge(seen);
            unwritten.check = Some(check);
        });
    }

    /// Takes the next history to write. Namespaces take turns. The caller must then call
    /// [`Backlog::written`] or [`Backlog::failed`].
    pub fn take(&self, now: Instant) -> Option<(HistoryId, Unwritten)> {
        let state = &mut *self.0.lock();
        state.end_rests(now);
        loop {
            let State { namespaces, changed, unchanged, .. } = state;
            let may_write = |namespace: &CompactString| {
                namespaces.get(namespace).is_none_or(|backlog| backlog.paused_until <= now)
            };
            let id = changed.pop_among(may_write).or_else(|| unchanged.pop_among(may_write))?;
            // A key that changes while it waits for its check is in both queues.
            if let Some(namespace) = namespaces.get_mut(&id.namespace)
                && let Some(key) = namespace.keys.get_mut(&id).filter(|key| key.turn != Turn::Taken)
            {
                let unwritten = std::mem::take(&mut key.unwritten);
                (key.turn, key.has_gap) = (Turn::Taken, unwritten.is_from_api);
                namespace.rows -= unwritten.changes.rows.len();
                return Some((id, unwritten));
            }
        }
    }

    /// Notes that what was taken for `id` is stored.
    pub fn written(&self, id: HistoryId, now: Instant) {
        self.0.lock().resting.insert((now + REST, id));
    }

    /// Puts back what was taken for `id`, and holds its namespace's writes back for a while.
    pub fn failed(&self, id: HistoryId, taken: Unwritten, now: Instant) {
        let mut state = self.0.lock();
        state.change(&id, Turn::Changed, |unwritten| {
            let newer = std::mem::replace(unwritten, taken);
            unwritten.changes.merge(newer.changes);
            unwritten.check = newer.check.or(unwritten.check.take());
            unwritten.is_from_api |= newer.is_from_api;
        });
        if let Some(namespace) = state.namespaces.get_mut(&id.namespace) {
            namespace.paused_until = now + BACK_OFF;
            namespace.keys.entry(id.clone()).and_modify(|key| key.has_gap = true);
        }
        state.resting.insert((now + REST, id));
    }

    /// Ends every rest and pause, because the replica is about to stop.
    pub fn hurry(&self) {
        let mut state = self.0.lock();
        state.end_rests(Instant(Duration::MAX));
        state.namespaces.values_mut().for_each(|backlog| backlog.paused_until = Instant::default());
    }

    /// How many grants are unwritten.
    pub fn rows(&self) -> usize {
        self.0.lock().namespaces.values().map(|namespace| namespace.rows).sum()
    }

    /// The namespaces whose reports were refused since the last call, and how many.
    pub fn take_refused(&self) -> Vec<(CompactString, u64)> {
        let mut state = self.0.lock();
        let full = state.namespaces.iter_mut().filter(|(_, backlog)| backlog.refused > 0);
        full.map(|(name, backlog)| (name.clone(), std::mem::take(&mut backlog.refused))).collect()
    }
}

impl State {
    fn change(&mut self, id: &HistoryId, turn: Turn, change: impl FnOnce(&mut Unwritten)) {
        if id.key.tag().is_some() {
            return;
        }
        let namespace = self.namespaces.entry(id.namespace.clone()).or_default();
        if namespace.keys.len() >= MOST_KEYS_PER_NAMESPACE && !namespace.keys.contains_key(id) {
            namespace.refused += 1;
            return;
        }
        let key = namespace.keys.entry(id.clone()).or_default();
        namespace.rows -= key.unwritten.changes.rows.len();
        change(&mut key.unwritten);
        let changes = &mut key.unwritten.changes;
        let room = MOST_ROWS_PER_NAMESPACE.saturating_sub(namespace.rows);
        changes.keep_rows(room.clamp(FEW_ROWS, MOST_ROWS));
        // Most keys have one unwritten grant. Left to grow, the list would make room for four.
        if changes.rows.len() <= FEW_ROWS {
            changes.rows.shrink_to_fit();
        }
        namespace.rows += changes.rows.len();
        if key.turn < turn {
            key.turn = turn;
            let queue = if turn == Turn::Changed { &mut self.changed } else { &mut self.unchanged };
            queue.push(id.namespace.clone(), id.clone());
        }
    }

    /// Queues the keys that have rested and have more to write, and forgets the others.
    fn end_rests(&mut self, now: Instant) {
        while self.resting.first().is_some_and(|(until, _)| *until <= now)
            && let Some((_, id)) = self.resting.pop_first()
        {
            let Some(namespace) = self.namespaces.get_mut(&id.namespace) else { continue };
            match namespace.keys.get_mut(&id) {
                Some(key) if key.has_gap || !key.unwritten.is_empty() => {
                    key.turn = Turn::Changed;
                    self.changed.push(id.namespace.clone(), id);
                }
                _ => {
                    namespace.keys.remove(&id);
                    if namespace.keys.is_empty() {
                        self.namespaces.remove(&id.namespace);
                    }
                }
            }
        }
    }
}
