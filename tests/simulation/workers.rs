//! Programs that take locks and write to the shared log.

use std::sync::Arc;
use std::time::Duration;

use dlock::client::LeaseState;
use dlock::host::Host;
use dlock::{Client, Guard, Key, Lock};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::history::{Attempt, Work};
use crate::machine::{ATTEMPT, Machine, Place, World};
use crate::store::Database;
use crate::{foreign, network};

/// How many of its round trips a caller may need to get into the queue. Some may go by while its
/// process finishes earlier exchanges.
const ROUND_TRIPS_TO_JOIN: u32 = 3;
/// What the server and a replica in between may add to that.
const SERVING_TIME: Duration = Duration::from_millis(100);

type Attempts = Vec<(Attempt, Arc<Machine>)>;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Attempts>>);

impl Log {
    pub fn begin(&self, attempt: Attempt, machine: &Arc<Machine>) -> Entry {
        let mut attempts = self.0.lock();
        attempts.push((attempt, machine.clone()));
        Entry { log: self.clone(), index: attempts.len() - 1, machine: machine.clone() }
    }

    /// Nothing is owed to a process that has died.
    pub fn history(&self) -> Vec<Attempt> {
        let excused = |(index, (attempt, machine)): (usize, &(Attempt, Arc<Machine>))| Attempt {
            queued: machine.world.joined_at(index),
            must_succeed: attempt.must_succeed && !machine.is_dead(),
            must_join_by: attempt.must_join_by.filter(|_| !machine.is_dead()),
            ..attempt.clone()
        };
        self.0.lock().iter().enumerate().map(excused).collect()
    }
}

/// One attempt's lines in the log.
#[derive(Clone)]
pub struct Entry {
    log: Log,
    pub index: usize,
    machine: Arc<Machine>,
}

impl Entry {
    pub fn update(&self, change: impl FnOnce(&mut Attempt)) {
        change(&mut self.log.0.lock()[self.index].0);
    }

    pub fn write(&self, token: u64) {
        let now = self.machine.world.now();
        self.update(|attempt| {
            attempt
                .work
                .get_or_insert(Work { token, first_write: now, last_write: now })
                .last_write = now;
        });
    }
}

#[derive(Clone)]
pub struct Worker {
    pub name: String,
    pub machine: Arc<Machine>,
    pub client: Client,
    /// The keys that it takes, and their permits.
    pub locks: Vec<(&'static str, u32)>,
    pub lease: Duration,
    pub log: Log,
}

/// The lock with this stored key, which may have a tag.
pub fn lock_for(client: &Client, stored: &str) -> Lock {
    let key = Key::from_stored(stored);
    key.tag().into_iter().fold(client.lock(key.name()), Lock::tag)
}

/// How one attempt goes.
#[derive(Clone, Copy)]
pub struct AttemptPlan {
    pub key: &'static str,
    pub permits: u32,
    pub shared: bool,
    pub priority: i32,
    pub preempt_after: Option<Duration>,
    pub patience: WaitPolicy,
    /// Whether it asks to be told when it is in the queue, which changes how it joins.
    pub reports: bool,
    /// How long it works.
    pub length: Duration,
    pub ending: Ending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPolicy {
    Endless,
    /// It only tries.
    None,
    GivesUp(Duration),
    /// It drops the call half-way.
    WalksAway(Duration),
}

#[derive(Clone, Copy)]
pub enum Ending {
    Release,
    Drop,
    KeepFor(Duration),
}

impl AttemptPlan {
    /// An exclusive claim on a mutex, which waits for as long as it takes.
    pub fn plain(key: &'static str, length: Duration) -> Self {
        let (patience, ending) = (WaitPolicy::Endless, Ending::Release);
        Self {
            key,
            permits: 1,
            shared: false,
            priority: 0,
            preempt_after: None,
            patience,
            reports: true,
            length,
            ending,
        }
    }
}

impl Worker {
    /// A process with an engine of its own, and no locks to choose from.
    pub fn direct(
        world: &Arc<World>,
        database: &Arc<Database>,
        place: Place,
        name: String,
        lease: Duration,
        log: &Log,
    ) -> Self {
        let machine = Machine::at(world, place);
        let client = Client::on_host(database.engine(&machine, false), machine.host());
        Self { name, machine, client, locks: Vec::new(), lease, log: log.clone() }
    }

    /// Freezes this worker or cuts it off. With `strikes_database`, it may stall the database or
    /// fail it over instead. Says what happened.
    pub fn suffer(&self, database: &Arc<Database>, strikes_database: bool) -> String {
        let Self { name, machine, .. } = self;
        let span = machine.world.part_of(self.lease, 10..200);
        match (strikes_database, machine.world.pick(0..6)) {
            (true, 0) => database.stall(span),
            (true, 1 | 2) if database.forgets() => database.fail_over(span),
            (_, 0..4) => format!("{name} {}", network::cut_off(machine, network::PATHS, span)),
            _ => {
                machine.freeze(span);
                format!("{name} is frozen for {span:?}")
            }
        }
    }

    pub async fn work_through_the_storm(self) {
        let world = &self.machine.world;
        while world.is_stormy() {
            self.take(self.any_turn()).await;
            sleep(world.part_of(self.lease, 1..60)).await;
        }
    }

    /// One of its locks, in some way.
    pub fn any_turn(&self) -> AttemptPlan {
        let world = &self.machine.world;
        let &(key, permits) = world.one_of(&self.locks);
        let (stormy, limit) = (world.is_stormy(), world.part_of(self.lease, 0..100));
        AttemptPlan {
            key,
            permits,
            shared: permits == 1 && key != foreign::KEY && world.percent(20),
            priority: i32::from(world.percent(20)),
            preempt_after: None,
            patience: match world.pick(0..10) {
                0 if stormy => WaitPolicy::None,
                1 if stormy => WaitPolicy::GivesUp(limit),
                2 if stormy => WaitPolicy::WalksAway(limit),
                _ => WaitPolicy::Endless,
            },
            reports: !stormy || world.percent(50),
            length: world.part_of(self.lease, if world.percent(30) { 30..200 } else { 1..20 }),
            ending: match world.pick(0..10) {
                0..3 => Ending::Drop,
                3 if stormy => Ending::KeepFor(limit),
                _ => Ending::Release,
            },
        }
    }

    /// Takes the lock, works, and lets go. After the storm, no machine has an excuse.
    pub async fn take(&self, turn: AttemptPlan) {
        let entry = self.log.begin(self.attempt(&turn), &self.machine);
        let Some(guard) = self.acquire(&turn, &entry).await else { return };
        entry.update(|attempt| attempt.slot = (turn.permits > 1).then(|| guard.slot()));
        let _ = tokio::spawn(work(entry.clone(), guard.token(), guard.lease_state(), turn.length))
            .await;
        entry.update(|attempt| attempt.lost = !guard.is_held());
        match turn.ending {
            Ending::Release => drop(guard.release().await),
            Ending::Drop => drop(guard),
            Ending::KeepFor(span) => drop(guard.release_after(span).await),
        }
    }

    fn attempt(&self, turn: &AttemptPlan) -> Attempt {
        let (asked, stormy) = (self.machine.world.now(), self.machine.world.is_stormy());
        let time_to_join = network::round_trip(&self.machine) * ROUND_TRIPS_TO_JOIN + SERVING_TIME;
        let stays = match turn.patience {
            WaitPolicy::Endless => true,
            WaitPolicy::None => false,
            WaitPolicy::GivesUp(limit) | WaitPolicy::WalksAway(limit) => limit > time_to_join * 2,
        };
        let must_join_by = stays.then_some(asked + time_to_join);
        Attempt {
            key: turn.key.into(),
            worker: self.name.clone(),
            permits: turn.permits as usize,
            shared: turn.shared,
            priority: turn.priority,
            asked,
            must_join_by,
            must_lead_by: must_join_by.map(|joined| joined + self.lease / 2),
            must_succeed: turn.patience == WaitPolicy::Endless,
            calm: !stormy || self.machine.place.spared,
            behind_faults: stormy,
            ..Attempt::default()
        }
    }

    async fn acquire(&self, turn: &AttemptPlan, entry: &Entry) -> Option<Guard> {
        let mut lock = lock_for(&self.client, turn.key).holder(&self.name).lease(self.lease);
        lock = lock.permits(turn.permits).priority(turn.priority);
        if turn.shared {
            lock = lock.shared();
        }
        lock = turn.preempt_after.into_iter().fold(lock, Lock::preempt_after);
        // A caller that only tries keeps no place in the queue.
        if turn.patience != WaitPolicy::None {
            lock = lock.detail(ATTEMPT, &entry.index.to_string());
        }
        if turn.reports {
            lock = lock.on_progress(|_| {});
        }
        let host = self.machine.host();
        let (guard, limit) = match turn.patience {
            WaitPolicy::Endless => return lock.acquire().await.ok(),
            WaitPolicy::None => return lock.try_acquire().await.ok(),
            WaitPolicy::GivesUp(limit) => (lock.acquire_within(limit).await.ok(), limit),
            WaitPolicy::WalksAway(limit) => {
                (host.before(host.now() + limit, lock.acquire()).await.and_then(Result::ok), limit)
            }
        };
        // Its clock may run a little fast.
        entry.update(|attempt| {
            attempt.gave_up = guard.is_none().then(|| attempt.asked + limit * 49 / 50);
        });
        guard
    }
}

/// The worst command: it ignores every warning and outlives a frozen or killed `dlock`,
/// until the watchdog's timer ends it.
pub async fn work(
    entry: Entry,
    token: u64,
    mut lease_state: watch::Receiver<LeaseState>,
    length: Duration,
) {
    const TIMER_SLACK: Duration = Duration::from_millis(2);
    let machine = entry.machine.clone();
    let done_at = machine.now() + length;
    loop {
        let end = done_at.min(lease_state.borrow_and_update().deadline.stop_by);
        if machine.now() < end + TIMER_SLACK {
            entry.write(token);
        }
        if machine.now() >= end {
            return;
        }
        tokio::select! {
            biased;
            Ok(()) = lease_state.changed() => {}
            () = machine.sleep_until(end) => {}
        }
    }
}
