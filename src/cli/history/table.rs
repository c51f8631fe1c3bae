//! A history for people: a row for each grant, and then what may be missing.

use itertools::Itertools;
use jiff::Timestamp;

use super::report::{GrantReport, HistoryReport};
use crate::api::LockMode;
use crate::cli::render::{GOOD, HEADING, PLAIN, WARNING, between, lay_out, paint};
use crate::lock::printable;

const COLUMNS: [&str; 10] =
    ["HOLDER", "MODE", "SLOT", "TOKEN", "FROM", "TO", "HELD", "CLUSTER", "POD", "WHY IT ENDED"];

pub fn render(report: &HistoryReport) -> String {
    let HistoryReport { key, backend, grants, gaps, notes, .. } = report;
    let count = match grants.len() {
        0 => "No grants".into(),
        1 => "1 grant".into(),
        many => format!("{many} grants"),
    };
    let summary = [(HEADING, format!("{count} of {key} on backend {backend}"))];
    let now = Timestamp::now();
    let style = |grant: &GrantReport| if grant.until.is_none() { GOOD } else { PLAIN };
    let rows: Vec<_> = grants.iter().map(|grant| (style(grant), cells(grant, now))).collect();
    let gaps = gaps.iter().map(|gap| (WARNING, format!("Warning: {}", gap.message)));
    let remarks = gaps.chain(notes.iter().map(|note| (PLAIN, format!("Note: {note}"))));
    let sections = [paint(summary), paint(lay_out(&COLUMNS, &rows)), paint(remarks)];
    sections.iter().filter(|section| !section.is_empty()).join("\n")
}

fn cells(grant: &GrantReport, now: Timestamp) -> [String; COLUMNS.len()] {
    let time = |time: Timestamp, is_estimate: bool| {
        format!("{}{time:.0}", if is_estimate { "~" } else { "" })
    };
    let cells = [
        grant.holder.clone(),
        if grant.mode == LockMode::Shared { "shared".into() } else { String::new() },
        grant.slot.map(|slot| slot.to_string()).unwrap_or_default(),
        grant.fencing_token.map(|token| token.to_string()).unwrap_or_default(),
        time(grant.since, grant.since_is_estimate),
        grant.until.map_or("now".into(), |until| time(until, grant.until_is_estimate)),
        between(grant.since, grant.until.unwrap_or(now)),
        grant.cluster.clone().unwrap_or_default(),
        grant.pod.clone().unwrap_or_default(),
        grant.cause.iter().chain(&grant.reason).join(": "),
    ];
    cells.map(|cell| printable(&cell).into_owned())
}
