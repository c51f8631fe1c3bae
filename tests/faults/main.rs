//! Real processes on each real backend, under random faults, judged by what holders really did.

#[path = "../history/mod.rs"]
mod history;
#[path = "../support/mod.rs"]
mod support;

mod backends;
mod bell;
mod cues;
mod harm;
mod holders;
mod journal;
mod judge;
mod locks;
mod marks;
mod network;
mod plan;
mod programs;
mod settings;
mod site;
mod table;
mod tenants;
mod timeline;
mod trial;
mod wishes;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, thread};

use itertools::Itertools;
use tokio::signal::unix::{SignalKind, signal};

use crate::settings::{Settings, name};
use crate::support::Store;
use crate::trial::{Failure, Record};

fn main() -> ExitCode {
    let arguments = std::env::args().skip(1).collect_vec();
    match &arguments[..] {
        [role, claim] if role == programs::COMMAND => programs::command(claim),
        [role, worker, namespace, job_length] if role == programs::LIBRARY => {
            programs::library(worker, namespace, job_length.parse().expect("a number"));
        }
        _ => match Settings::read(&arguments) {
            Ok(settings) if arguments.iter().any(|word| word == "--list") => {
                settings.stores.iter().for_each(|&store| println!("faults::{}: test", name(store)));
            }
            Ok(settings) if settings.stores.is_empty() => {}
            Ok(settings) => return run_side_by_side(&settings),
            Err(fault) => {
                eprintln!("{fault}");
                return ExitCode::from(2);
            }
        },
    }
    ExitCode::SUCCESS
}

fn run_side_by_side(settings: &Settings) -> ExitCode {
    let Settings { faults, grants, seed, .. } = settings;
    println!("At least {faults} faults and {grants} grants on each backend, with SEED={seed}");
    let began = journal::now();
    let records = thread::scope(|scope| {
        let start = |&store| (store, scope.spawn(move || run(store, settings)));
        let runs = settings.stores.iter().map(start).collect_vec();
        let finish = |(store, run): (_, thread::ScopedJoinHandle<_>)| {
            (store, run.join().unwrap_or_else(|_| failed("it panicked, as shown above")))
        };
        runs.into_iter().map(finish).collect_vec()
    });
    table::print(&records);
    println!("It took {:.0?}. Timelines and logs: {}", journal::now() - began, output().display());
    let is_clean = records.iter().all(|(_, record)| record.failure.is_none());
    if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// However it ends, dropping the run stops its processes and deletes their data.
#[tokio::main(flavor = "current_thread")]
async fn run(store: Store, settings: &Settings) -> Record {
    let directory = output().join(name(store));
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).expect("create the run's directory");
    let stops = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let [mut interrupt, mut terminate, mut hangup] = stops.map(|kind| signal(kind).unwrap());
    let record = tokio::select! {
        record = trial::run(store, settings, &directory) => record,
        _ = interrupt.recv() => return failed("interrupted"),
        _ = terminate.recv() => return failed("terminated"),
        _ = hangup.recv() => return failed("hung up"),
    };
    let title = format!("dlock on {store:?}, with leases of {:?}", locks::LEASE);
    fs::write(directory.join("timeline.svg"), timeline::draw(&title, &record)).expect("draw");
    if let Some(failure) = &record.failure {
        eprintln!("{store:?}, at {:.3?}: {}", failure.time, failure.message);
    }
    record
}

fn output() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("faults")
}

fn failed(message: &str) -> Record {
    let failure = Failure { message: message.into(), time: journal::now() };
    Record { failure: Some(failure), ..Record::default() }
}
