//! More claims on one key than the engine reads whole: with priorities, readers and give-ups, and
//! with several processes that die at once.

use std::sync::Arc;
use std::time::Duration;

use dlock::host::Host;
use futures::FutureExt;
use itertools::Itertools;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::Run;
use crate::machine::{Place, World};
use crate::store::Database;
use crate::workers::{AttemptPlan, Log, WaitPolicy, Worker};

const KEY: &str = "crowded";
const LEASE: Duration = Duration::from_secs(2);
/// A crowd that has not been served by then is stuck.
const RECOVERY: Duration = Duration::from_secs(90);
const HANDOVER: Duration = Duration::from_millis(500);

/// What may fail, beside the processes that die.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FaultProfile {
    Nothing,
    /// Half of the processes. The others are still owed their locks and places.
    Others,
    /// Any process, and the database.
    Everything,
}

struct Crowd {
    world: Arc<World>,
    weather: FaultProfile,
    database: Arc<Database>,
    workers: Vec<Worker>,
    busy: TaskTracker,
}

pub async fn run(world: Arc<World>) -> Run {
    use FaultProfile::*;
    let weather = *world.one_of(&[Nothing, Nothing, Others, Everything]);
    *world.stormy.lock() = weather != Nothing;
    let (database, log) = (Database::any(&world, LEASE), Log::default());
    let claims = world.pick(20..36) as usize;
    let processes = *world.one_of(&[5, claims, claims]);
    world.tell(&format!("{claims} claims from {processes} processes; {weather:?} fails"));
    let worker = |index: usize| {
        let spared = weather == Nothing || weather == Others && index.is_multiple_of(2);
        let place = Place { distance: None, spared };
        Worker::direct(&world, &database, place, format!("worker {index}"), LEASE, &log)
    };
    let workers = (0..processes).map(worker).collect();
    let crowd = Crowd { world, weather, database, workers, busy: TaskTracker::new() };

    crowd.gather(claims).await;
    let (faults, deaths) = crowd.suffer().await;
    *crowd.world.stormy.lock() = false;
    crowd.busy.close();
    if timeout(RECOVERY, crowd.busy.wait()).await.is_err() {
        crowd.database.tell_what_is_left();
    }
    // In a long queue, a dead waiter may be watched only once it is near the front. Those that died
    // together must not cost a lease each.
    let longest_idle = HANDOVER + if deaths { LEASE * 2 } else { Duration::ZERO };
    Run::of(&crowd.world, &log, faults, longest_idle)
}

impl Crowd {
    /// The first claims hold for long enough that the others all wait.
    async fn gather(&self, claims: usize) {
        let world = &self.world;
        let (permits, readers) = *world.one_of(&[(1, 0), (1, 30), (1, 80), (3, 0), (18, 0)]);
        let (urgent, impatient) = (*world.one_of(&[0, 15]), *world.one_of(&[0, 25]));
        world.tell(&format!(
            "{permits} permits; {readers}% share, {urgent}% are urgent, {impatient}% give up"
        ));
        for (index, worker) in self.workers.iter().cycle().take(claims).enumerate() {
            let limit = world.part_of(LEASE, 20..200);
            let turn = match index < permits as usize {
                true => AttemptPlan {
                    permits,
                    ..AttemptPlan::plain(KEY, world.part_of(LEASE, 90..150))
                },
                false => AttemptPlan {
                    permits,
                    shared: world.percent(readers),
                    priority: if world.percent(urgent) { world.pick(1..3) as i32 } else { 0 },
                    patience: match world.percent(impatient) {
                        true => *world
                            .one_of(&[WaitPolicy::GivesUp(limit), WaitPolicy::WalksAway(limit)]),
                        false => WaitPolicy::Endless,
                    },
                    ..AttemptPlan::plain(KEY, world.part_of(LEASE, 0..3))
                },
            };
            let claimant = worker.clone();
            let taking = self.busy.track_future(async move { claimant.take(turn).await });
            worker.machine.spawn(taking.boxed());
            sleep(Duration::from_millis(world.pick(0..50))).await;
        }
    }

    /// Says how many faults there were, and whether any process died.
    async fn suffer(&self) -> (usize, bool) {
        let world = &self.world;
        let mut faults = 0;
        let exposed = self.workers.iter().filter(|w| !w.machine.place.spared).collect_vec();
        while !exposed.is_empty() && faults < 4 {
            sleep(world.part_of(LEASE, 0..40)).await;
            let victim = world.one_of::<&Worker>(&exposed);
            world.tell(&victim.suffer(&self.database, self.weather == FaultProfile::Everything));
            faults += 1;
        }
        if world.percent(40) {
            return (faults, false);
        }
        sleep(world.part_of(LEASE, 0..100)).await;
        // Neighbours in the queue may have been watching only each other.
        let first = if world.percent(40) { 0 } else { world.pick(0..self.workers.len() as u64) };
        let count = world.pick(2..self.workers.len() as u64 * 2 / 3 + 1);
        let victims = self.workers.iter().skip(first as usize).take(count as usize);
        for victim in victims {
            victim.machine.kill();
            world.tell(&format!("{} is killed", victim.name));
            faults += 1;
        }
        (faults, true)
    }
}
