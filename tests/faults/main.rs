//! Real processes on each real backend, under random faults, judged by what holders really did.

#[path = "../clients/driver.rs"]
mod driver;
#[path = "../history/mod.rs"]
mod history;
#[path = "../support/mod.rs"]
mod support;

mod backends;
mod bell;
mod clients;
mod cues;
mod harm;
mod health;
mod holders;
mod journal;
mod judge;
mod locks;
mod marks;
mod network;
mod nightly;
mod plan;
mod programs;
mod settings;
mod site;
mod table;
mod tenants;
mod timeline;
mod trial;
mod wishes;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, thread};

use futures::future::select_all;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::locks::LockUse;
use crate::settings::{Settings, name};
use crate::support::Store;
use crate::trial::Record;

fn main() -> ExitCode {
    let arguments = std::env::args().skip(1).collect_vec();
    match &arguments[..] {
        [role, claim] if role == programs::COMMAND => programs::command(claim),
        [role, ending] if role == nightly::JOB => nightly::job(ending),
        [role, worker, namespace] if role == programs::LIBRARY => {
            programs::library(worker, namespace);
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
    dlock::store::install_crypto();
    // Building a driver during a run would stall that run's workers.
    for language in LockUse::ALL.into_iter().filter_map(LockUse::language) {
        language.driver();
    }
    let began = journal::now();
    let (waiting, records) = (Mutex::new(settings.stores.iter()), Mutex::new(Vec::new()));
    let (next, stop) = (|| waiting.lock().next(), stop_signal());
    thread::scope(|scope| {
        for _ in 0..settings.at_once.min(settings.stores.len()) {
            scope.spawn(|| {
                while let Some(&store) = next() {
                    let record = catch_unwind(AssertUnwindSafe(|| run(store, settings, &stop)));
                    let record =
                        record.unwrap_or_else(|_| Record::failed("it panicked, as shown above"));
                    records.lock().push((store, record));
                }
            });
        }
    });
    let mut records = records.into_inner();
    records.sort_by_key(|(store, _)| *store as usize);
    table::print(&records);
    println!("It took {:.0?}. Timelines and logs: {}", journal::now() - began, output().display());
    let is_clean = records.iter().all(|(_, record)| record.failure.is_none());
    if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// However it ends, dropping the run stops its processes and deletes their data.
#[tokio::main(flavor = "current_thread")]
async fn run(store: Store, settings: &Settings, stop: &CancellationToken) -> Record {
    let directory = output().join(name(store));
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).expect("create the run's directory");
    let record = trial::run(store, settings, &directory, stop).await;
    let title = format!("dlock on {store:?}, with leases of {:?}", locks::LEASE);
    fs::write(directory.join("timeline.svg"), timeline::draw(&title, &record)).expect("draw");
    if let Some(failure) = &record.failure {
        eprintln!("{store:?}, at {:.3?}: {}", failure.time, failure.message);
    } else {
        println!(
            "{store:?}: passed {} faults, {} grants",
            record.episodes.len(),
            record.grants.len()
        );
    }
    record
}

fn stop_signal() -> CancellationToken {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals = runtime.block_on(async { kinds.map(|kind| signal(kind).unwrap()) });
    let stop = CancellationToken::new();
    let on_signal = stop.clone().drop_guard();
    thread::spawn(move || {
        runtime.block_on(select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))));
        drop(on_signal);
    });
    stop
}

fn output() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("faults")
}
