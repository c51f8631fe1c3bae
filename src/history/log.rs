//! One log line for each grant and each end of one, within a limit for each namespace.

use std::collections::HashMap;
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::Mutex;

use super::key_history::HistoryId;
use super::row::Row;
use crate::lock::{Instant, printable};

/// The target of these lines, by which a log filter can select them.
const TARGET: &str = "dlock::grants";
/// The limit is on the lines in a window of this length.
const WINDOW: Duration = Duration::from_secs(10);

/// What a line reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrantEvent {
    /// A claim got the lock.
    Granted,
    /// A grant ended in good order.
    Released,
    /// A grant ended before its holder had finished.
    Lost,
    /// A grant was revoked.
    Revoked,
    /// A claim was released through a replica that had not seen it, and so cannot say if it held.
    Left,
}

/// How many lines of each kind were left out of one window.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeftOut {
    /// Lines for [`GrantEvent::Granted`].
    pub granted: u64,
    /// Lines for [`GrantEvent::Released`] and [`GrantEvent::Left`].
    pub released: u64,
    /// Lines for [`GrantEvent::Lost`].
    pub lost: u64,
    /// Lines for [`GrantEvent::Revoked`].
    pub revoked: u64,
}

/// Writes the lines.
pub struct GrantLog(Mutex<State>);

struct State {
    limit: usize,
    windows: HashMap<CompactString, Window>,
}

#[derive(Default)]
struct Window {
    began: Instant,
    routine_lines: usize,
    /// Losses and revocations have a limit of their own, so that a busy lock cannot hide them.
    loss_lines: usize,
    left_out: LeftOut,
}

impl Default for GrantLog {
    fn default() -> Self {
        Self(Mutex::new(State { limit: Self::DEFAULT_LIMIT, windows: HashMap::new() }))
    }
}

impl GrantLog {
    /// The limit until [`GrantLog::set_limit`] is called.
    pub const DEFAULT_LIMIT: usize = 1000;

    /// Sets how many lines a namespace gets in one window.
    pub fn set_limit(&self, lines: usize) {
        self.0.lock().limit = lines;
    }

    /// Logs `event` for a grant of the DistributedLock named `lock`. Returns false if the line was
    /// left out.
    pub fn write(
        &self,
        event: GrantEvent,
        (lock, id): (&str, &HistoryId),
        row: &Row,
        now: Instant,
    ) -> bool {
        if !self.admit(event, &id.namespace, now) {
            return false;
        }
        let end = row.end.as_ref();
        let holder = Some(printable(&row.holder)).filter(|holder| !holder.is_empty());
        let (key, tag) = (printable(id.key.name()), id.key.tag().map(printable));
        let pod = row.pod.as_deref().map(printable);
        let reason = end.and_then(|end| end.reason.as_deref()).map(printable);
        tracing::info!(
            target: TARGET,
            lock = %format_args!("{}/{lock}", id.namespace),
            backend = id.backend.as_str(),
            key = &*key,
            tag = tag.as_deref(),
            holder = holder.as_deref(),
            pod = pod.as_deref(),
            token = (row.token != 0).then_some(row.token),
            slot = row.slot,
            cause = end.map(|end| end.cause.as_str()),
            reason = reason.as_deref(),
            "{}",
            event.name()
        );
        true
    }

    /// Ends the windows that are over at `now`. Logs and returns what was left out of them.
    pub fn end_windows(&self, now: Instant) -> Vec<(CompactString, LeftOut)> {
        let mut state = self.0.lock();
        let over = state.windows.extract_if(|_, window| window.began + WINDOW <= now);
        let mut ended: Vec<_> = over.map(|(name, window)| (name, window.left_out)).collect();
        drop(state);
        ended.retain(|(_, left_out)| *left_out != LeftOut::default());
        for (namespace, LeftOut { granted, released, lost, revoked }) in &ended {
            tracing::warn!(
                target: TARGET,
                namespace = namespace.as_str(),
                granted,
                released,
                lost,
                revoked,
                "lines were left out: raise --max-grant-lines-per-namespace to see them all"
            );
        }
        ended
    }

    fn admit(&self, event: GrantEvent, namespace: &str, now: Instant) -> bool {
        let State { limit, windows } = &mut *self.0.lock();
        let begin = || Window { began: now, ..Window::default() };
        let Window { routine_lines, loss_lines, left_out, .. } =
            windows.entry(namespace.into()).or_insert_with(begin);
        let (lines, left_out) = match event {
            GrantEvent::Granted => (routine_lines, &mut left_out.granted),
            GrantEvent::Released | GrantEvent::Left => (routine_lines, &mut left_out.released),
            GrantEvent::Lost => (loss_lines, &mut left_out.lost),
            GrantEvent::Revoked => (loss_lines, &mut left_out.revoked),
        };
        let has_room = *lines < *limit;
        *lines += usize::from(has_room);
        *left_out += u64::from(!has_room);
        has_room
    }
}

impl GrantEvent {
    fn name(self) -> &'static str {
        match self {
            Self::Granted => "granted",
            Self::Released => "released",
            Self::Lost => "lost",
            Self::Revoked => "revoked",
            Self::Left => "left",
        }
    }
}
