//! Pacing one lock's status and Events, and counting it in the metrics.

use std::time::Duration;

use compact_str::CompactString;

use super::write_limiter::WriteClass;
use crate::api::DistributedLockStatus;
use crate::api::condition::READY;
use crate::lock::{Instant, Record, Token};
use crate::operator::events::{Event, PendingEvents};
use crate::operator::measures;
use crate::operator::plan::{AcquiredState, HolderChange, Plan, ShownStatus};
use crate::operator::spec::{LockKind, LockSpec};
use crate::operator::status;

/// Delays a routine status write, so that a quick handover ends before its first step is written.
const DEBOUNCE: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct Reporting {
    pub transitions: u64,
    highest_token: Token,
    status_not_before: Instant,
    stale_since: Option<Instant>,
    pending_events: PendingEvents,
    events_not_before: Instant,
    counted: Option<GaugeGuard>,
}

/// When a status that is out of date should be written.
pub enum StatusDue {
    Now(WriteClass),
    At(Instant),
}

/// The least time between two status writes, and between two batches of Events.
fn intervals(kind: &LockKind) -> (Duration, Duration) {
    match kind {
        LockKind::Claimed => (Duration::from_secs(1), Duration::from_secs(10)),
        _ => (Duration::from_millis(200), Duration::from_secs(1)),
    }
}

fn is_ready(status: &DistributedLockStatus) -> bool {
    status.conditions.iter().any(|condition| condition.type_ == READY && condition.status == "True")
}

impl Reporting {
    pub fn new(status: Option<&DistributedLockStatus>) -> Self {
        let tokens = status.iter().flat_map(|s| &s.holders).map(|holder| holder.fencing_token);
        Self {
            transitions: status.map_or(0, |status| status.transitions),
            highest_token: tokens.max().unwrap_or(0),
            ..Self::default()
        }
    }

    pub fn count_transitions(&mut self, record: &Record, plan: &Plan) {
        let known = self.highest_token;
        let tokens = status::visible(record.holders(), plan).filter_map(|claim| claim.token());
        for token in tokens.filter(|token| *token > known) {
            self.transitions += 1;
            self.highest_token = self.highest_token.max(token);
        }
    }

    /// Says when to write `new`, or returns `None` if the object already has that status.
    pub fn status_due(
        &mut self,
        (old, new): (&DistributedLockStatus, &DistributedLockStatus),
        (kind, acquired_state): (&LockKind, &AcquiredState),
        now: Instant,
    ) -> Option<StatusDue> {
        if old == new {
            self.stale_since = None;
            return None;
        }
        let is_urgent = match kind {
            // A holder acts on `Acquired`. It also needs to know at once when `Ready` turns false,
            // because a revocation or a loss of data could then go unreported.
            LockKind::Named(_) => {
                status::shown(old) != status::shown(new)
                    || status::is_acquired(old) && is_ready(old) && !is_ready(new)
            }
            LockKind::Elected(_) => {
                *acquired_state == AcquiredState::Unavailable
                    && matches!(status::shown(old), ShownStatus::Acquired(_))
            }
            LockKind::Claimed => false,
        };
        let due = self.status_not_before.max(*self.stale_since.get_or_insert(now) + DEBOUNCE);
        Some(match is_urgent {
            true => StatusDue::Now(WriteClass::Urgent),
            false if now >= due => StatusDue::Now(WriteClass::Routine),
            false => StatusDue::At(due),
        })
    }

    pub fn wrote_status(&mut self, kind: &LockKind, now: Instant) {
        (self.status_not_before, self.stale_since) = (now + intervals(kind).0, None);
    }

    pub fn note(&mut self, note: HolderChange, spec: &LockSpec, backend: &str) {
        // The claim API measures waits and holds for its own claims, because the records that we
        // see of a busy lock show only some of them.
        match (&note, &spec.kind) {
            (HolderChange::Granted { .. }, LockKind::Claimed) => {}
            (HolderChange::Granted { waited, .. }, _) => {
                measures::WAIT.with_label_values(&[backend]).observe(waited.as_secs_f64());
            }
            (HolderChange::Ended { cause, held, .. }, kind) => {
                measures::HANDOVERS.with_label_values(&[backend, cause.name()]).inc();
                measures::LOSSES.with_label_values(&[backend]).inc_by(cause.is_loss().into());
                if !matches!(kind, LockKind::Claimed) {
                    measures::HOLD.with_label_values(&[backend]).observe(held.as_secs_f64());
                }
            }
        }
        self.pending_events.add(note);
    }

    /// Returns the Events to send now. If they have to wait, returns when they are due instead.
    pub fn events_due(&mut self, spec: &LockSpec, now: Instant) -> (Vec<Event>, Option<Instant>) {
        if self.pending_events.is_empty() || now < self.events_not_before {
            return (
                Vec::new(),
                (!self.pending_events.is_empty()).then_some(self.events_not_before),
            );
        }
        self.events_not_before = now + intervals(&spec.kind).1;
        (std::mem::take(&mut self.pending_events).into_events(spec), None)
    }

    pub fn count(&mut self, backend: &str, is_ready: bool, (holders, waiters): (usize, usize)) {
        // Create the counter at zero, because Prometheus sees no increase in a counter whose first
        // value is already above zero.
        measures::LOSSES.with_label_values(&[backend]);
        let share = GaugeShare { backend: backend.into(), is_ready, holders, waiters };
        if self.counted.as_ref().is_none_or(|counted| counted.0 != share) {
            share.add(1);
            self.counted = Some(GaugeGuard(share));
        }
    }

    pub fn stop_counting(&mut self) {
        self.counted = None;
    }
}

/// What one lock adds to the gauges.
#[derive(PartialEq)]
struct GaugeShare {
    backend: CompactString,
    is_ready: bool,
    holders: usize,
    waiters: usize,
}

/// A share that is in the gauges until this is dropped.
struct GaugeGuard(GaugeShare);

impl GaugeShare {
    fn add(&self, sign: i64) {
        let (backend, ready) =
            (self.backend.as_str(), if self.is_ready { "true" } else { "false" });
        measures::LOCKS.with_label_values(&[backend, ready]).add(sign);
        measures::HOLDERS.with_label_values(&[backend]).add(sign * self.holders as i64);
        measures::WAITERS.with_label_values(&[backend]).add(sign * self.waiters as i64);
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.add(-1);
    }
}
