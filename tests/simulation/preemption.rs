//! Holders that would never let go, and waiters that ask to preempt them. Nothing fails. Only the
//! waiter that has a higher priority and stays may stop a holder: one, and not before its time.

use std::sync::Arc;
use std::time::Duration;

use dlock::host::Host;
use futures::FutureExt;
use tokio::time::sleep;

use crate::Run;
use crate::machine::{Place, World};
use crate::store::Database;
use crate::workers::{AttemptPlan, Log, WaitPolicy, Worker};

const KEY: &str = "region";
const LEASE: Duration = Duration::from_secs(2);
const FOR_EVER: Duration = Duration::from_secs(3600);
/// The round trips of a revocation and of a handover, 150 ms from the database.
const HANDOVER: Duration = Duration::from_millis(1500);

pub async fn run(world: Arc<World>) -> Run {
    *world.stormy.lock() = false;
    let (database, log) = (Database::any(&world, LEASE), Log::default());
    let (permits, after) = (*world.one_of(&[1, 1, 3]), world.part_of(LEASE, 60..200));
    world.tell(&format!("{permits} permits; waiters preempt after {after:?}"));
    let mut machines = Vec::new();
    let mut start = |name: String, priority, patience| {
        let distance = Some(Duration::from_millis(*world.one_of(&[1, 40, 150])));
        let place = Place { distance, spared: true };
        let worker = Worker::direct(&world, &database, place, name, LEASE, &log);
        let (machine, preempt_after) = (worker.machine.clone(), Some(after));
        let plain = AttemptPlan::plain(KEY, FOR_EVER);
        let turn = AttemptPlan { permits, priority, patience, preempt_after, ..plain };
        machine.spawn(async move { worker.take(turn).await }.boxed());
        machines.push(machine);
    };
    (0..permits).for_each(|index| start(format!("holder {index}"), 0, WaitPolicy::Endless));
    sleep(LEASE).await;
    start("equal".into(), 0, WaitPolicy::WalksAway(after * 8 + LEASE * 8));
    for index in 0..2 {
        start(format!("fickle {index}"), 1, WaitPolicy::WalksAway(after / 2));
        sleep(after + LEASE).await;
    }
    let due = world.now() + after.mul_f64(0.98);
    start("preferred".into(), 1, WaitPolicy::Endless);
    sleep(after + LEASE + HANDOVER).await;
    let served_by = world.now();
    sleep(after + LEASE).await;

    let mut run = Run::of(&world, &log, 0, Duration::MAX);
    machines.iter().for_each(|machine| machine.kill());
    let stopped_in_time = |work: crate::history::Work| work.last_write >= due;
    let preempted = run.history.iter_mut().find(|a| a.lost && a.work.is_some_and(stopped_in_time));
    preempted.into_iter().for_each(|holder| holder.calm = false);
    let preferred = run.history.last_mut().unwrap();
    preferred.work = preferred.work.filter(|work| work.first_write <= served_by);
    run
}
