//! The real engine, client and reconciler in virtual time, under seeded faults. A seed replays
//! exactly.
//!
//! `DLOCK_SEEDS=FROM..TO` chooses the seeds. With `DLOCK_PROMISE=NAME`, only that promise counts.

#[path = "../history/mod.rs"]
mod history;

mod checker;
mod claims;
mod crowd;
mod distance;
mod election;
mod foreign;
mod machine;
mod network;
mod once;
mod preemption;
mod priority;
mod shards;
mod store;
mod transfers;
mod workers;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use history::{Attempt, Violation};
use machine::World;
use parking_lot::Mutex;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use workers::Log;

/// One seed in this many runs the operator, which costs several times as much as programs alone.
const ELECTION_EVERY: u64 = 8;
/// The other costly workloads have every so many seeds too, each from its own first seed.
const DISTANCE_EVERY: u64 = 64;
const PRIORITY_EVERY: u64 = 64;
const TRANSFERS_EVERY: u64 = 64;
const PREEMPTION_EVERY: u64 = 64;
const LIBRARY_SHARDS_EVERY: u64 = 64;
const SHARDS_EVERY: u64 = 32;
const CROWD_EVERY: u64 = 32;
const ONCE_EVERY: u64 = 16;
const COMPATIBILITY_EVERY: u64 = 8;
const FAILURES_SHOWN: usize = 10;

#[derive(PartialEq)]
struct Run {
    history: Vec<Attempt>,
    /// What happened, for whoever reads a failure.
    events: Vec<String>,
    grants: usize,
    faults: usize,
    longest_idle: Duration,
}

impl Run {
    fn of(world: &World, log: &Log, faults: usize, longest_idle: Duration) -> Self {
        let history = log.history();
        let grants = history.iter().filter(|attempt| attempt.work.is_some()).count();
        Self { history, events: world.events(), grants, faults, longest_idle }
    }
}

fn is_election(seed: u64) -> bool {
    seed.is_multiple_of(ELECTION_EVERY)
}

fn has_shards(seed: u64) -> bool {
    seed % SHARDS_EVERY == 20
}

fn run(seed: u64) -> Run {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let world = World::new(seed);
        let _log = std::env::var("RUST_LOG").ok().map(|filter| log(&filter, &world));
        match is_election(seed) {
            true => {
                election::run(world, seed % (ELECTION_EVERY * 4) == ELECTION_EVERY, false).await
            }
            false if has_shards(seed) => {
                election::run(world, (seed / SHARDS_EVERY).is_multiple_of(4), true).await
            }
            false if seed % DISTANCE_EVERY == 1 => distance::run(world).await,
            false if seed % PRIORITY_EVERY == 33 => priority::run(world).await,
            false if seed % TRANSFERS_EVERY == 5 => transfers::run(world).await,
            false if seed % LIBRARY_SHARDS_EVERY == 37 => shards::run(world).await,
            false if seed % PREEMPTION_EVERY == 45 => preemption::run(world).await,
            false if seed % CROWD_EVERY == 2 => crowd::run(world).await,
            false if seed % ONCE_EVERY == 6 => once::run(world).await,
            false => claims::run(world, seed % COMPATIBILITY_EVERY == 3).await,
        }
    })
}

/// Prints the product's own log, in virtual time.
fn log(filter: &str, world: &Arc<World>) -> DefaultGuard {
    struct Clock(Arc<World>);
    impl FormatTime for Clock {
        fn format_time(&self, out: &mut Writer<'_>) -> std::fmt::Result {
            write!(out, "{:?}", self.0.now())
        }
    }
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_timer(Clock(world.clone()));
    tracing::subscriber::set_default(log.with_test_writer().finish())
}

fn seeds() -> Range<u64> {
    let chosen = std::env::var("DLOCK_SEEDS").unwrap_or_else(|_| "0..1000".into());
    let range = |(from, to): (&str, &str)| Some(from.trim().parse().ok()?..to.trim().parse().ok()?);
    let seeds = chosen.split_once("..").and_then(range).filter(|seeds| !seeds.is_empty());
    seeds.unwrap_or_else(|| {
        panic!("DLOCK_SEEDS must be FROM..TO, with FROM below TO, not {chosen:?}")
    })
}

/// What some seeds came to.
#[derive(Default)]
struct Tally {
    seeds: usize,
    grants: usize,
    faults: usize,
    /// Attempts that no fault touched.
    calm: usize,
    failures: Vec<String>,
}

impl Tally {
    fn add(&mut self, seed: u64, run: &Run, verdict: Result<(), Violation>) {
        self.seeds += 1;
        self.grants += run.grants;
        self.faults += run.faults;
        self.calm += run.history.iter().filter(|attempt| attempt.calm).count();
        let counts = |violation: &Violation| {
            let only = std::env::var("DLOCK_PROMISE").ok();
            only.is_none_or(|name| name == format!("{:?}", violation.promise))
        };
        self.failures.extend(verdict.err().filter(counts).map(|violation| {
            let events = run.events.join("\n  ");
            format!("DLOCK_SEEDS={seed}..{}: {violation}\nafter\n  {events}", seed + 1)
        }));
    }
}

#[test]
fn no_seed_of_programs_breaks_a_promise() {
    explore(seeds().filter(|seed| !is_election(*seed) && !has_shards(*seed)));
}

#[test]
fn no_seed_of_the_operator_breaks_a_promise() {
    explore(seeds().filter(|seed| is_election(*seed)));
}

#[test]
fn no_seed_with_shards_breaks_a_promise() {
    explore(seeds().filter(|seed| has_shards(*seed)));
}

fn explore(seeds: impl Iterator<Item = u64> + Send) {
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new(Tally::default()));
    let next = || seeds.lock().next().filter(|_| tally.lock().failures.len() < FAILURES_SHOWN);
    let take_seeds = || {
        while let Some(seed) = next() {
            let run = run(seed);
            let verdict = history::check(&run.history, run.longest_idle);
            tally.lock().add(seed, &run, verdict);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(take_seeds);
        }
    });
    let Tally { seeds, grants, faults, calm, failures } = tally.into_inner();
    assert!(failures.is_empty(), "of {seeds} seeds\n{}", failures.join("\n"));
    println!("{seeds} seeds: {grants} grants, {faults} faults, {calm} attempts that none touched");
    assert!(grants >= seeds);
}

/// Rare seeds that once broke a promise.
#[test]
fn known_seeds_keep_their_promises() {
    explore(
        [
            44, 63, 589, 960, 1160, 1502, 1653, 1760, 1860, 3387, 4463, 4766, 5088, 5474, 7897,
            8419, 11_072, 16_535, 26_620, 30_813, 38_812, 48_056, 53_520, 54_480, 59_722, 76_841,
            85_352, 87_752, 97_752,
        ]
        .into_iter(),
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in (1..8).chain([20, 37, 45, 52]).chain((0..10).map(|n| n * ELECTION_EVERY)) {
        assert!(run(seed) == run(seed), "seed {seed} differs");
    }
}
