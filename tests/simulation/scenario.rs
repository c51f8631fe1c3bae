//! One run: a storm of faults, recovery, and then a calm in which fairness and speed are owed too.

use std::sync::Arc;
use std::time::Duration;

use dlock::Client;
use dlock::engine::Engine;
use dlock::host::Host;
use dlock::lock::{Key, Record, Ticket};
use dlock::store::{Backend, Feed};
use futures::FutureExt;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::history::Attempt;
use crate::machine::{Machine, World};
use crate::relay::{Relay, Replica, Replicas};
use crate::store::Database;
use crate::workers::{LOCKS, Log, Worker};

const WORKERS: usize = 4;
const STORM_LEASES: u32 = 6;
/// A lock that nobody can get for this long after the storm is stuck.
const RECOVERY: Duration = Duration::from_secs(50);

pub struct Run {
    pub history: Vec<Attempt>,
    pub faults: Vec<String>,
    pub longest_idle: Duration,
}

pub fn run(seed: u64) -> Run {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async { Scenario::new(seed).play().await })
}

struct Scenario {
    world: Arc<World>,
    lease: Duration,
    database: Arc<Database>,
    replicas: Replicas,
    workers: Vec<Worker>,
    log: Log,
    busy: TaskTracker,
    faults: Vec<String>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let world = World::new(seed);
        let lease = Duration::from_millis(*world.one_of(&[1000, 1500, 2000]));
        let feed =
            *world.one_of(&[Feed::Complete, Feed::Hints, Feed::Hints, Feed::Hints, Feed::None]);
        let busy = TaskTracker::new();
        busy.close();
        Self {
            database: Database::new(&world, feed, lease),
            faults: vec![format!("a lease of {lease:?}, and feed {feed:?}")],
            replicas: Replicas::default(),
            workers: Vec::new(),
            log: Log::default(),
            world,
            lease,
            busy,
        }
    }

    async fn play(mut self) -> Run {
        *self.replicas.lock() = vec![self.replica(), self.replica()];
        self.workers = (0..WORKERS).map(|index| self.worker(index)).collect();
        while self.world.now() < self.lease * STORM_LEASES {
            sleep(self.world.part_of(self.lease, 0..130)).await;
            let fault = self.strike();
            self.faults.push(format!("{:?}: {fault}", self.world.now()));
        }
        *self.world.stormy.lock() = false;
        if self.settle().await && self.clear_away_the_storm().await {
            self.calm().await;
        }
        let log = std::mem::take(&mut *self.log.0.lock());
        let excused = |(attempt, machine): (Attempt, Arc<Machine>)| match machine.is_dead() {
            true => Attempt { must_succeed: false, ..attempt },
            false => attempt,
        };
        let history = log.into_iter().map(excused).collect();
        self.machines().iter().for_each(|(_, machine)| machine.kill());
        Run { history, faults: self.faults, longest_idle: self.lease + Duration::from_millis(250) }
    }

    fn engine(&self, machine: &Arc<Machine>, serves_cluster: bool) -> Arc<dyn Backend> {
        Arc::new(Engine::start(self.database.connect(machine), machine.host(), serves_cluster))
    }

    fn replica(&self) -> Replica {
        let machine = Machine::new(&self.world);
        Replica { backend: self.engine(&machine, true), machine }
    }

    /// Starts a worker that takes turns for as long as the storm lasts.
    fn worker(&self, index: usize) -> Worker {
        let machine = Machine::new(&self.world);
        let client = match self.world.percent(50) {
            true => Client::on_host(self.engine(&machine, false), machine.host()),
            false => {
                let relay = Relay { caller: machine.clone(), replicas: self.replicas.clone() };
                Client::on_host(Arc::new(relay), machine.host())
            }
        };
        let worker = Worker {
            name: format!("worker {index}"),
            machine,
            client,
            lease: self.lease,
            log: self.log.clone(),
        };
        for _ in 0..self.world.pick(1..3) {
            self.start(&worker, |worker| async move {
                let world = &worker.machine.world;
                while *world.stormy.lock() {
                    worker.take_a_turn(false).await;
                    sleep(world.part_of(worker.lease, 1..60)).await;
                }
            });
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
            0 | 1 => {
                machine.freeze(span);
                format!("{name} is frozen for {span:?}")
            }
            2 | 3 => {
                let (mute, deaf) = *world.one_of(&[(true, true), (true, false), (false, true)]);
                let mut state = machine.state.lock();
                state.cannot_send_until = world.now() + span * u32::from(mute);
                state.cannot_hear_until = world.now() + span * u32::from(deaf);
                format!("{name} is cut off for {span:?} (mute: {mute}, deaf: {deaf})")
            }
            4 => {
                machine.kill();
                match index.checked_sub(WORKERS) {
                    Some(replica) => self.replicas.lock()[replica] = self.replica(),
                    None => self.workers[index] = self.worker(index),
                }
                format!("{name} is killed and replaced")
            }
            5 => {
                machine.state.lock().wall_offset_ms += world.pick(0..7_200_000);
                machine.state.lock().wall_offset_ms -= 3_600_000;
                format!("{name}'s wall clock steps")
            }
            6 => {
                self.database.state.lock().stalled_until = world.now() + span;
                format!("the database stalls for {span:?}")
            }
            7 => self.meddle(),
            _ if self.database.forgets() => {
                let lag = if world.percent(20) { Duration::from_secs(3600) } else { span };
                self.database.fail_over(lag);
                format!("a replica of the database that is {lag:?} behind is promoted")
            }
            _ => self.meddle(),
        }
    }

    /// An administrator revokes a holder, or a stranger who knows its id tries to release it.
    fn meddle(&self) -> String {
        let key = Key::new(None, self.world.one_of(&LOCKS).0, None).unwrap();
        let stored = self.database.state.lock().records.get(&key).cloned();
        let record = stored
            .map(|stored| Record::decode(&stored.value, stored.version).unwrap())
            .unwrap_or_default();
        let Some(victim) = record.holders().first().map(|claim| claim.request.clone()) else {
            return "nothing happens".into();
        };
        let Replica { machine, backend } = self.world.one_of(&self.replicas.lock()).clone();
        let revokes = self.world.percent(50);
        let story = format!(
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
        story
    }

    async fn settle(&mut self) -> bool {
        let settled = timeout(RECOVERY, self.busy.wait()).await.is_ok();
        for (key, stored) in self.database.state.lock().records.iter().filter(|_| !settled) {
            let record = Record::decode(&stored.value, stored.version);
            self.faults.push(format!("{key} is left as {record:?}"));
        }
        settled
    }

    /// Lets late messages arrive, and gets each lock past its pause and its dead claims.
    async fn clear_away_the_storm(&mut self) -> bool {
        sleep(Duration::from_secs(6)).await;
        for (key, _) in LOCKS {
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
        self.settle().await
    }

    /// Everybody queues, and one of them dies at some point.
    async fn calm(&mut self) {
        for worker in self.workers.iter().chain(&self.workers[..2]) {
            self.start(worker, |worker| async move { worker.take_a_turn(true).await });
            sleep(Duration::from_millis(self.world.pick(0..80))).await;
        }
        sleep(self.world.part_of(self.lease, 0..50)).await;
        let victim = self.world.one_of(&self.workers);
        victim.machine.kill();
        self.faults.push(format!("{:?}: in the calm, {} is killed", self.world.now(), victim.name));
        self.settle().await;
    }
}
