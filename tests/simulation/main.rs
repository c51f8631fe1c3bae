//! The real engine and client in virtual time, under seeded faults. A seed replays exactly.
//!
//! `DLOCK_SEEDS=FROM..TO` chooses the seeds.

#[path = "../history/mod.rs"]
mod history;

mod checker;
mod machine;
mod network;
mod relay;
mod scenario;
mod store;
mod workers;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

fn seeds() -> Range<u64> {
    let chosen = std::env::var("DLOCK_SEEDS").unwrap_or_else(|_| "0..1000".into());
    let (from, to) = chosen.split_once("..").expect("DLOCK_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn no_seed_breaks_a_promise() {
    let seeds = seeds();
    let (next, grants, faults) =
        (AtomicU64::new(seeds.start), AtomicUsize::new(0), AtomicUsize::new(0));
    let explore = || {
        while let seed = next.fetch_add(1, Relaxed)
            && seed < seeds.end
        {
            let run = scenario::run(seed);
            if let Err(violation) = history::check(&run.history, run.longest_idle) {
                next.store(seeds.end, Relaxed);
                panic!(
                    "DLOCK_SEEDS={seed}..{}: {violation}\nafter\n  {}",
                    seed + 1,
                    run.faults.join("\n  ")
                );
            }
            grants.fetch_add(
                run.history.iter().filter(|attempt| attempt.work.is_some()).count(),
                Relaxed,
            );
            faults.fetch_add(run.faults.len(), Relaxed);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(explore);
        }
    });
    let (grants, faults) = (grants.into_inner(), faults.into_inner());
    println!("seeds {seeds:?}: {grants} grants, {faults} faults, no broken promise");
    assert!(grants > seeds.count());
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..12 {
        assert!(scenario::run(seed).history == scenario::run(seed).history, "seed {seed} differs");
    }
}
