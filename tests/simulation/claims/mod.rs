//! Programs that claim locks: a storm of faults, recovery, and then a calm in which fairness and
//! speed are owed to all. Workers that the storm spares are owed their locks and places throughout.

mod relay;
mod straggler;

use std::sync::Arc;
use std::time::Duration;

use dlock::Client;
use dlock::host::Host;
use dlock::lock::{Key, Ticket};
use dlock::store::Backend;
use futures::FutureExt;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use self::relay::{Relay, Replica, Replicas};
use crate::history::Attempt;
use crate::machine::{Machine, Place, World};
use crate::network::{self, PATHS};
use crate::store::Database;
use crate::workers::{Log, Worker};
use crate::{Run, foreign};

/// The locks, and their permits.
const LOCKS: [(&str, u32); 3] = [("mutex", 1), ("mutex", 1), ("pool", 2)];
/// What comes of meddling with a lock that nobody holds.
const NOTHING: &str = "nothing happens";
const WORKERS: usize = 4;
const STORM_LEASES: u32 = 4;
/// The longest that the engine waits for an answer that a fault has swallowed.
const AFTERMATH: Duration = Duration::from_secs(10);
/// A lock that nobody can get for this long after the storm is stuck.
const RECOVERY: Duration = Duration::from_secs(50);

/// With `compatibility`, the one lock is shared with a program that locks another way.
pub async fn run(world: Arc<World>, compatibility: bool) -> Run {
    Scenario::new(world, compatibility).play().await
}

struct Scenario {
    world: Arc<World>,
    lease: Duration,
    database: Arc<Database>,
    foreign: Option<Arc<foreign::Table>>,
    locks: &'static [(&'static str, u32)],
    /// No fault strikes the first so many workers, nor the database if there are any.
    spared_workers: usize,
    spares_replicas: bool,
    /// The workers' round trips, if they differ.
    distances: &'static [u64],
    replicas: Replicas,
    workers: Vec<Worker>,
    log: Log,
    busy: TaskTracker,
}

impl Scenario {
    fn new(world: Arc<World>, compatibility: bool) -> Self {
        let lease = Duration::from_millis(*world.one_of(&[1000, 1500, 2000]));
        let spared_workers = *world.one_of(&[0, 0, 0, 1, 2]);
        let spares_replicas = spared_workers > 0 && world.percent(30);
        let distances: &[u64] = match world.percent(30) {
            false => &[],
            true if lease < Duration::from_secs(2) => &[1, 40],
            true => &[1, 40, 150],
        };
        world.tell(&format!("{spared_workers} workers are spared; replicas: {spares_replicas}"));
        let busy = TaskTracker::new();
        busy.close();
        Self {
            database: Database::any(&world, lease),
            foreign: compatibility.then(Arc::default),
            locks: if compatibility { &[(foreign::KEY, 1)] } else { &LOCKS },
            replicas: Replicas::default(),
            workers: Vec::new(),
            log: Log::default(),
            spared_workers,
            spares_replicas,
            distances,
            world,
            lease,
            busy,
        }
    }

    async fn play(mut self) -> Run {
        *self.replicas.lock() = vec![self.replica(), self.replica()];
        self.workers = (0..WORKERS).map(|index| self.worker(index)).collect();
        if let Some(table) = &self.foreign {
            self.busy.spawn(table.clone().compete(
                self.world.clone(),
                self.lease,
                self.log.clone(),
            ));
        }
        let mut faults = 0;
        while self.world.now() < self.lease * STORM_LEASES {
            sleep(self.world.part_of(self.lease, 0..100)).await;
            let fault = self.strike();
            self.world.tell(&fault);
            faults += usize::from(fault != NOTHING);
        }
        *self.world.stormy.lock() = false;
        let mut longest_idle = self.lease + Duration::from_millis(250);
        // A far waiter sees a last renewal late, and needs round trips to remove the dead claim,
        // to see that it holds and to take a foreign lock.
        longest_idle += Duration::from_millis(self.distances.last().unwrap_or(&0) * 4);
        if self.foreign.is_some() {
            longest_idle += foreign::POLL;
        }
        if self.settle().await && self.clear_away_the_storm().await && self.calm().await > 1 {
            // A holder and a waiter died together. Nobody announces a waiter's renewals, so
            // those behind it may have seen its last one only at their own next.
            longest_idle += self.lease / 3;
        }
        let run = Run::of(&self.world, &self.log, faults, longest_idle);
        self.machines().iter().for_each(|(_, machine)| machine.kill());
        run
    }

    fn backend(&self, machine: &Arc<Machine>, serves_cluster: bool) -> Arc<dyn Backend> {
        let engine = self.database.engine(machine, serves_cluster);
        match &self.foreign {
            Some(table) => table.wrap(engine, machine),
            None => engine,
        }
    }

    fn replica(&self) -> Replica {
        let machine =
            Machine::at(&self.world, Place { spared: self.spares_replicas, distance: None });
        Replica { backend: self.backend(&machine, true), machine }
    }

    /// Starts a worker that takes turns for as long as the storm lasts.
    fn worker(&self, index: usize) -> Worker {
        let distance = (!self.distances.is_empty()).then(|| *self.world.one_of(self.distances));
        let (distance, spared) = (distance.map(Duration::from_millis), index < self.spared_workers);
        let machine = Machine::at(&self.world, Place { distance, spared });
        let is_direct = spared && !self.spares_replicas || self.world.percent(50);
        self.world.tell(&format!("worker {index} is {distance:?} away; direct: {is_direct}"));
        let client = match is_direct {
            true => Client::on_host(self.backend(&machine, false), machine.host()),
            false => {
                let relay = Relay { caller: machine.clone(), replicas: self.replicas.clone() };
                Client::on_host(Arc::new(relay), machine.host())
            }
        };
        let worker = Worker {
            name: format!("worker {index}"),
            machine,
            client,
            locks: self.locks.into(),
            lease: self.lease,
            log: self.log.clone(),
        };
        for _ in 0..self.world.pick(1..3) {
            self.start(&worker, Worker::work_through_the_storm);
        }
        worker
    }

    fn start<Job: Future<Output = ()> + Send + 'static>(
        &self,
        worker: &Worker,
        job: impl FnOnce(Worker) -> Job,
    ) {
        worker.machine.spawn(self.busy.track_future(job(worker.clone())).boxed());
    }

    fn machines(&self) -> Vec<(String, Arc<Machine>)> {
        let replicas = self.replicas.lock();
        let replicas = replicas
            .iter()
            .enumerate()
            .map(|(index, r)| (format!("replica {index}"), r.machine.clone()));
        self.workers
            .iter()
            .map(|worker| (worker.name.clone(), worker.machine.clone()))
            .chain(replicas)
            .collect()
    }

    fn strike(&mut self) -> String {
        let (world, machines) = (self.world.clone(), self.machines());
        let index = world.pick(0..machines.len() as u64) as usize;
        let (name, machine) = &machines[index];
        let span = world.part_of(self.lease, 10..250);
        match world.pick(0..10) {
            // Neither a stranger nor the wall clock is an excuse for losing a lock.
            0..5 if machine.place.spared => self.meddle(),
            6.. if self.spared_workers > 0 => self.meddle(),
            0 | 1 => {
                machine.freeze(span);
                format!("{name} is frozen for {span:?}")
            }
            2 | 3 => format!("{name} {}", network::cut_off(machine, PATHS, span)),
            4 => {
                machine.kill();
                match index.checked_sub(WORKERS) {
                    Some(replica) => self.replicas.lock()[replica] = self.replica(),
                    None => self.workers[index] = self.worker(index),
                }
                format!("{name} is killed and replaced")
            }
            5 => {
                machine.step_wall_clock();
                format!("{name}'s wall clock steps")
            }
            6 => self.database.stall(span),
            7 => self.meddle(),
            _ if self.database.forgets() => self.database.fail_over(span),
            _ => self.meddle(),
        }
    }

    /// An administrator revokes a holder, or a stranger who knows its id tries to release it.
    fn meddle(&self) -> String {
        let key = Key::new(None, self.world.one_of(self.locks).0, None).unwrap();
        let record = self.database.record(&key);
        let Some(victim) = record.holders().first().map(|claim| claim.request.clone()) else {
            return NOTHING.into();
        };
        let Replica { machine, backend } = self.world.one_of(&self.replicas.lock()).clone();
        let spared = &self.workers[..self.spared_workers];
        let revokes = self.world.percent(50) && spared.iter().all(|w| w.name != victim.holder);
        let description = format!(
            "{} on {key} is {}",
            victim.holder,
            if revokes { "revoked" } else { "released by a stranger" }
        );
        machine.spawn(Box::pin(async move {
            let forged = Ticket { owner: "stranger".into(), ..victim.ticket.clone() };
            let _ = match revokes {
                true => backend.revoke(&key, &victim.holder, "simulated").await,
                false => backend.release(&key, &forged, None).await,
            };
        }));
        description
    }

    async fn settle(&mut self) -> bool {
        let settled = timeout(RECOVERY, self.busy.wait()).await.is_ok();
        if !settled {
            self.database.tell_what_is_left();
        }
        settled
    }

    /// Lets late messages arrive and lost ones time out, and gets each lock past its pause and its
    /// dead claims.
    /// A straggler comes only now, since a failover could rightly bring its claim back.
    async fn clear_away_the_storm(&mut self) -> bool {
        sleep(AFTERMATH).await;
        for &(key, _) in self.locks {
            self.start(&self.workers[0], |worker| async move {
                let asked = worker.machine.world.now();
                let attempt = Attempt {
                    key: key.into(),
                    permits: 1,
                    asked,
                    must_succeed: true,
                    ..Attempt::default()
                };
                let entry = worker.log.begin(attempt, &worker.machine);
                let guard = worker.client.lock(key).lease(worker.lease).acquire().await.unwrap();
                entry.write(guard.token());
            });
        }
        let backend = self.replicas.lock()[0].backend.clone();
        self.start(&self.workers[1], |rival| straggler::straggle(backend, rival));
        self.settle().await
    }

    /// Everybody queues, and one of them dies at some point. Says how many turns died with it.
    async fn calm(&mut self) -> usize {
        let turns = [&self.workers[..], &self.workers[..2]].concat();
        for worker in &turns {
            self.start(worker, |worker| async move { worker.take(worker.any_turn()).await });
            sleep(Duration::from_millis(self.world.pick(0..80))).await;
        }
        sleep(self.world.part_of(self.lease, 0..50)).await;
        let victim = self.world.one_of(&self.workers);
        victim.machine.kill();
        self.world.tell(&format!("in the calm, {} is killed", victim.name));
        let died = turns.iter().filter(|worker| worker.name == victim.name).count();
        self.settle().await;
        died
    }
}
