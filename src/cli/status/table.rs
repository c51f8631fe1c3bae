//! A report for people: the summary, a row for each claim, and what is wrong.

use anstyle::Style;
use itertools::Itertools;
use jiff::Timestamp;

use super::report::{BackendReport, ClaimDetails, LockReport, ReportedState, StatusReport};
use crate::api::wire::Mode;
use crate::cli::render::{BAD, GOOD, HEADING, PLAIN, WARNING, between, lay_out, paint};
use crate::lock::printable;

const COLUMNS: [&str; 12] = [
    "NAMESPACE",
    "LOCK",
    "KEY",
    "TAG",
    "STATE",
    "NAME",
    "OBJECT",
    "TOKEN",
    "SINCE",
    "RENEWED",
    "CLUSTER",
    "POD",
];

type TableRow = (Style, [String; COLUMNS.len()]);

pub fn render(report: &StatusReport, now: Timestamp) -> String {
    let head = [(HEADING, summary(report))].into_iter();
    let head = head.chain(report.backends.iter().map(|backend| health(backend, now)));
    let rows: Vec<_> = report.locks.iter().flat_map(|lock| rows(lock, now)).collect();
    let sections = [paint(head), paint(lay_out(&COLUMNS, &rows)), paint(remarks(report))];
    sections.iter().filter(|section| !section.is_empty()).join("\n")
}

fn summary(report: &StatusReport) -> String {
    let count =
        |test: fn(&LockReport) -> bool| report.locks.iter().filter(|lock| test(lock)).count();
    let locks = match report.locks.len() {
        0 if !report.problems.is_empty() => return "No locks could be read".into(),
        0 => return "No locks".into(),
        1 => "1 lock".into(),
        many => format!("{many} locks"),
    };
    let held = count(|lock| !lock.holders.is_empty());
    let waiting: usize = report.locks.iter().map(|lock| lock.waiters).sum();
    let standbys = report.locks.iter().flat_map(|lock| lock.standbys.iter().flatten()).count();
    let others = [
        (standbys, "on standby"),
        (count(|lock| lock.state == ReportedState::Unknown), "unknown"),
        (count(|lock| lock.not_ready.is_some()), "not ready"),
    ];
    let others = others.iter().filter(|(count, _)| *count > 0);
    let others = others.map(|(count, what)| format!(", {count} {what}")).join("");
    format!("{locks}: {held} held, {waiting} waiting{others}")
}

fn health(backend: &BackendReport, now: Timestamp) -> (Style, String) {
    let (style, state) =
        match (&backend.not_ready, backend.paused_until.filter(|&until| until > now)) {
            (Some(cause), _) => (BAD, format!("not ready: {cause}")),
            (None, Some(until)) => {
                (WARNING, format!("grants are paused for {}", between(now, until)))
            }
            (None, None) => (GOOD, "ready".into()),
        };
    let version = backend.server_version.as_ref().map(|version| format!(" ({version})"));
    (style, format!("Backend {}{}: {state}", backend.name, version.unwrap_or_default()))
}

fn rows(lock: &LockReport, now: Timestamp) -> Vec<TableRow> {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let ago = |time: Option<Timestamp>| time.map(|time| between(time, now) + " ago");
    // The key and the object are shown only where the lock's name does not give them.
    let prefix = lock.namespace.as_ref().map(|namespace| format!("{namespace}/"));
    let key = lock.key.as_deref().unwrap_or(&lock.name);
    let key = prefix.and_then(|prefix| key.strip_prefix(&prefix)).unwrap_or(key);
    let row = |style, state: String, claim: &ClaimDetails| {
        let shared = if claim.mode == Mode::Shared { ", shared" } else { "" };
        let slot = claim.slot.map(|slot| format!(", slot {slot}")).unwrap_or_default();
        let cells = [
            text(&lock.namespace),
            lock.name.clone(),
            if key == lock.name { String::new() } else { key.to_owned() },
            text(&lock.tag),
            state + shared + &slot,
            claim.name.clone(),
            if lock.objects.len() > 1 { text(&claim.object) } else { String::new() },
            text(&claim.fencing_token.map(|token| token.to_string())),
            text(&ago(claim.since)),
            text(&ago(claim.renewed_at)),
            text(&claim.cluster),
            text(&claim.pod),
        ];
        (style, cells.map(|cell| printable(&cell).into_owned()))
    };
    let mut rows = Vec::new();
    for claim in &lock.holders {
        rows.push(match (&claim.revoked, claim.kept_until) {
            (Some(_), _) => row(BAD, "revoked".into(), claim),
            (_, Some(until)) if until > now => {
                row(PLAIN, format!("kept for {}", between(now, until)), claim)
            }
            (_, Some(_)) => row(PLAIN, "finished".into(), claim),
            _ if let Some(until) = claim.held_until => match until > now {
                true => row(GOOD, format!("held for {}", between(now, until)), claim),
                false => row(PLAIN, "expired".into(), claim),
            },
            _ if claim.overdue => row(WARNING, "held, overdue".into(), claim),
            _ => row(GOOD, "held".into(), claim),
        });
    }
    if rows.is_empty() {
        let (style, state) = match lock.state {
            ReportedState::Free if lock.not_ready.is_some() => (BAD, "not ready"),
            ReportedState::Free => (PLAIN, "free"),
            ReportedState::TagsHeld => (GOOD, "tags held"),
            ReportedState::Held | ReportedState::Unknown => (WARNING, "unknown"),
        };
        rows.push(row(style, state.into(), &ClaimDetails::default()));
    }
    for claim in &lock.queue {
        let place = claim.position.map(|position| format!(" #{position}"));
        rows.push(row(PLAIN, format!("waiting{}", text(&place)), claim));
    }
    if lock.waiters > lock.queue.len() {
        let more = if lock.queue.is_empty() { "" } else { " more" };
        let state = format!("{}{more} waiting", lock.waiters - lock.queue.len());
        rows.push(row(PLAIN, state, &ClaimDetails::default()));
    }
    for standby in lock.standbys.iter().flatten() {
        let (name, object) = (standby.name.clone(), Some(standby.object.clone()));
        rows.push(row(
            PLAIN,
            "standby".into(),
            &ClaimDetails { name, object, ..ClaimDetails::default() },
        ));
    }
    rows
}

fn remarks(report: &StatusReport) -> Vec<(Style, String)> {
    let mut lines: Vec<_> =
        report.notes.iter().map(|note| (PLAIN, format!("Note: {note}"))).collect();
    for backend in &report.backends {
        lines.extend(
            backend
                .warnings
                .iter()
                .map(|warning| (WARNING, format!("Warning: {}: {warning}", backend.name))),
        );
    }
    for lock in &report.locks {
        let name = lock.namespace.iter().chain([&lock.name]).join("/");
        for claim in &lock.holders {
            let revoked = claim.revoked.iter();
            lines.extend(
                revoked
                    .map(|reason| (BAD, format!("Revoked: {name} from {}: {reason}", claim.name))),
            );
        }
        for object in lock.objects.iter().filter(|_| lock.tag.is_none()) {
            let name = format!("{}/{}", object.namespace, object.name);
            lines.extend(
                object.not_ready.iter().map(|cause| (BAD, format!("Not ready: {name}: {cause}"))),
            );
        }
    }
    lines.extend(report.problems.iter().map(|problem| (BAD, format!("Error: {problem}"))));
    lines
}
