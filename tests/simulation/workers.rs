//! Programs that take locks and write to the shared log.

use std::sync::Arc;
use std::time::Duration;

use dlock::Client;
use dlock::client::{Progress, Tenure};
use dlock::host::Host;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::history::{Attempt, Work};
use crate::machine::Machine;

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
        let excused = |(attempt, machine): &(Attempt, Arc<Machine>)| Attempt {
            must_succeed: attempt.must_succeed && !machine.is_dead(),
            ..attempt.clone()
        };
        self.0.lock().iter().map(excused).collect()
    }
}

/// One attempt's lines in the log.
#[derive(Clone)]
pub struct Entry {
    log: Log,
    index: usize,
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

impl Worker {
    pub async fn work_through_the_storm(self) {
        let world = &self.machine.world;
        while world.is_stormy() {
            self.take_a_turn(false).await;
            sleep(world.part_of(self.lease, 1..60)).await;
        }
    }

    /// Takes one lock in some way, works, and lets go.
    pub async fn take_a_turn(&self, calm: bool) {
        let world = &self.machine.world;
        let &(key, permits) = world.one_of(&self.locks);
        let (shared, priority) = (permits == 1 && world.percent(20), i32::from(world.percent(20)));
        let patient = calm || world.percent(70);
        let attempt = Attempt {
            key: key.into(),
            worker: self.name.clone(),
            permits: permits as usize,
            asked: world.now(),
            must_succeed: patient,
            shared,
            priority,
            calm,
            ..Attempt::default()
        };
        let entry = self.log.begin(attempt, &self.machine);
        let mut lock = self
            .client
            .lock(key)
            .holder(&self.name)
            .lease(self.lease)
            .permits(permits)
            .priority(priority);
        if shared {
            lock = lock.shared();
        }
        if calm || world.percent(50) {
            let entry = entry.clone();
            lock = lock.on_progress(move |progress| {
                if let Progress::Waiting(_) = progress {
                    entry.update(|attempt| {
                        attempt.queued = attempt.queued.or(Some(entry.machine.world.now()))
                    });
                }
            });
        }
        let (host, limit) = (self.machine.host(), world.part_of(self.lease, 0..100));
        let acquired = match world.pick(0..3) {
            _ if patient => lock.acquire().await.ok(),
            0 => lock.try_acquire().await.ok(),
            1 => lock.acquire_within(limit).await.ok(),
            _ => host.before(host.now() + limit, lock.acquire()).await.and_then(Result::ok),
        };
        let Some(guard) = acquired else { return };
        let length = world.part_of(self.lease, if world.percent(30) { 30..200 } else { 1..20 });
        let _ = tokio::spawn(work(entry.clone(), guard.token(), guard.tenure(), length)).await;
        entry.update(|attempt| attempt.lost = !guard.is_held());
        match world.pick(0..10) {
            0..3 => drop(guard),
            3 if !calm => drop(guard.release_after(limit).await),
            _ => drop(guard.release().await),
        }
    }
}

/// The worst command: it ignores every warning and outlives a frozen or killed `dlock`,
/// until the watchdog's timer ends it.
async fn work(entry: Entry, token: u64, mut tenure: watch::Receiver<Tenure>, length: Duration) {
    const TIMER_SLACK: Duration = Duration::from_millis(2);
    let machine = entry.machine.clone();
    let done_at = machine.now() + length;
    loop {
        let end = done_at.min(tenure.borrow_and_update().deadline.stop_by);
        if machine.now() < end + TIMER_SLACK {
            entry.write(token);
        }
        if machine.now() >= end {
            return;
        }
        tokio::select! {
            biased;
            Ok(()) = tenure.changed() => {}
            () = machine.sleep_until(end) => {}
        }
    }
}
