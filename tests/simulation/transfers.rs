//! Programs that take two or three locks together, in any order. A deadlock leaves them unserved.

use std::sync::Arc;
use std::time::Duration;

use dlock::Lock;
use dlock::host::Host;
use futures::FutureExt;
use futures::future::join_all;
use itertools::Itertools;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::Run;
use crate::history::Attempt;
use crate::machine::{Place, World};
use crate::store::Database;
use crate::workers::{Log, Worker, lock_for, work};

/// Locks are ordered by name and by tag, so both differ.
const LOCKS: [(&str, Option<&str>); 4] =
    [("account", Some("9")), ("account", Some("10")), ("account", None), ("ledger", None)];
const LEASE: Duration = Duration::from_secs(2);
const WORKERS: usize = 4;
const TRANSFERS_EACH: usize = 5;
/// Programs that have not been served by then wait for each other.
const RECOVERY: Duration = Duration::from_secs(120);

pub async fn run(world: Arc<World>) -> Run {
    let spared_workers = *world.one_of(&[0, 0, 2, WORKERS]);
    world.tell(&format!("{spared_workers} workers are spared"));
    let (database, log) = (Database::any(&world, LEASE), Log::default());
    let worker = |index: usize| {
        let place = Place { distance: None, spared: index < spared_workers };
        Worker::direct(&world, &database, place, format!("worker {index}"), LEASE, &log)
    };
    let (workers, busy) = ((0..WORKERS).map(worker).collect_vec(), TaskTracker::new());
    for worker in workers.iter().chain(&workers) {
        let caller = worker.clone();
        let transfers = busy.track_future(async move {
            for _ in 0..TRANSFERS_EACH {
                transfer(&caller).await;
            }
        });
        worker.machine.spawn(transfers.boxed());
    }
    let exposed = &workers[spared_workers..];
    let faults = if exposed.is_empty() { 0 } else { 6 };
    for _ in 0..faults {
        sleep(world.part_of(LEASE, 0..100)).await;
        let victim = world.one_of(exposed);
        if world.percent(15) {
            victim.machine.kill();
            world.tell(&format!("{} is killed", victim.name));
        } else {
            world.tell(&victim.suffer(&database, spared_workers == 0));
        }
    }
    *world.stormy.lock() = false;
    busy.close();
    if timeout(RECOVERY, busy.wait()).await.is_err() {
        database.tell_what_is_left();
    }
    // A lock stands idle while its holder waits for the next one.
    Run::of(&world, &log, faults, Duration::MAX)
}

async fn transfer(Worker { name, machine, client, log, .. }: &Worker) {
    let world = &machine.world;
    let chosen = std::iter::repeat_with(|| *world.one_of(&LOCKS)).unique();
    let keys = chosen.take(world.pick(2..4) as usize);
    let keys = keys.map(|(name, tag)| dlock::Key::new(None, name, tag).unwrap()).collect_vec();
    let limit = world.percent(20).then(|| world.part_of(LEASE, 0..100));
    let attempt = |key: &dlock::Key| Attempt {
        key: key.as_stored().into(),
        worker: name.clone(),
        permits: 1,
        asked: world.now(),
        must_succeed: limit.is_none(),
        calm: machine.place.spared,
        ..Attempt::default()
    };
    let entries = keys.iter().map(|key| log.begin(attempt(key), machine)).collect_vec();
    let locks = keys.iter().map(|key| lock_for(client, key.as_stored()).holder(name).lease(LEASE));
    let all = locks.reduce(Lock::and).unwrap();
    let guard = match limit {
        Some(limit) => all.acquire_within(limit).await,
        None => all.acquire().await,
    };
    let Ok(guard) = guard else { return };
    assert!(guard.tokens().map(|(key, _)| key).eq(&keys), "{guard:?} is not for {keys:?}");
    let length = world.part_of(LEASE, if world.percent(15) { 50..150 } else { 1..10 });
    let working = entries.iter().zip(guard.tokens()).map(|(entry, (_, token))| {
        tokio::spawn(work(entry.clone(), token, guard.lease_state(), length))
    });
    join_all(working.collect_vec()).await;
    entries.iter().for_each(|entry| entry.update(|attempt| attempt.lost = !guard.is_held()));
    let _ = guard.release().await;
}
