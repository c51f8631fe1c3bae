//! The counts that show what a run did.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::history::Outcome;
use crate::locks::{ACCOUNT, CROWDED, ELECTED_SHARDS, FAR_LIBRARY, LockUse, PARTITIONS, permits};
use crate::settings::name;
use crate::support::Store;
use crate::trial::{INTERRUPTED, Record};

pub fn print(records: &[(Store, Record)]) {
    let line = |title: &str, cells: Vec<String>| {
        println!("{title:<32}{}", cells.iter().fold(String::new(), |l, c| format!("{l}{c:>12}")));
    };
    let row = |title: &str, count: &dyn Fn(&Record) -> usize| {
        line(title, records.iter().map(|(_, record)| count(record).to_string()).collect());
    };
    line("", records.iter().map(|(store, _)| name(*store)).collect());

    row("grants", &|record| record.grants.len());
    for way in LockUse::ALL {
        let title = format!("  {}", way.name());
        row(&title, &|record| record.grants.iter().filter(|g| g.claim.way == way).count());
    }
    row("  of all, shared", &|record| record.grants.iter().filter(|g| g.claim.shared).count());
    row("  of all, of a semaphore", &|record| {
        record.grants.iter().filter(|grant| permits(&grant.claim.lock) > 1).count()
    });
    row("  of all, with a slot", &|record| {
        record.grants.iter().filter(|grant| grant.claim.slot.is_some()).count()
    });
    for (title, lock) in [
        ("  of all, in a crowd", CROWDED),
        ("  of all, in a transfer", ACCOUNT),
        ("  of all, a library's shard", PARTITIONS),
        ("  of all, a pod's shard", ELECTED_SHARDS),
    ] {
        row(title, &|record| record.grants.iter().filter(|g| g.claim.lock == lock).count());
    }
    row("  of all, 150 ms away", &|record| {
        record.grants.iter().filter(|grant| grant.claim.worker == FAR_LIBRARY).count()
    });
    row("  of all, untouched by faults", &|record| record.grants.iter().filter(|g| g.calm).count());

    row("calls with --at-least", &|record| record.nightly_calls.len());
    let outcomes = |record: &Record, counts: fn(Outcome) -> bool| {
        record.nightly_calls.iter().flat_map(|call| call.once).filter(|o| counts(o.outcome)).count()
    };
    row("  succeeded", &|r| outcomes(r, |o| matches!(o, Outcome::Succeeded | Outcome::Recorded)));
    row("  skipped", &|record| outcomes(record, |o| matches!(o, Outcome::Skipped(_))));

    row("faults", &|record| record.episodes.len());
    let episodes = records.iter().flat_map(|(_, record)| &record.episodes);
    for kind in episodes.map(|e| (e.fault.target, e.fault.harm)).collect::<BTreeSet<_>>() {
        row(&format!("  {}: {}", kind.0.name(), kind.1.name()), &|record| {
            record.episodes.iter().filter(|e| (e.fault.target, e.fault.harm) == kind).count()
        });
    }

    row("rounds", &|record| record.recoveries.len());
    let slowest =
        |record: &Record| record.recoveries.iter().max().copied().unwrap_or(Duration::ZERO);
    line("slowest recovery", records.iter().map(|(_, r)| format!("{:.1?}", slowest(r))).collect());
    let verdict = |record: &Record| match &record.failure {
        None => "passed",
        Some(failure) if failure.message == INTERRUPTED => INTERRUPTED,
        Some(_) => "FAILED",
    };
    line("result", records.iter().map(|(_, record)| verdict(record).into()).collect());
}
