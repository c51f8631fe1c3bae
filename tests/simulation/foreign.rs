//! Locks in another program's format, and that program.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dlock::Result;
use dlock::engine::with_compatibility;
use dlock::store::{
    Backend, Compatibility, ForeignHolder, ForeignLocks, ForeignOutcome as Outcome,
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::history::Attempt;
use crate::machine::{Machine, World};
use crate::network::{self, Path};
use crate::workers::Log;

/// The lock that both programs take.
pub const KEY: &str = "common";
/// How often dlock tries a foreign lock.
pub const POLL: Duration = Duration::from_millis(200);

/// Each lock's owner_value, and when it runs out. It loses nothing, since no pause would bind the other
/// program.
#[derive(Default)]
pub struct Table(Mutex<BTreeMap<String, (String, Duration)>>);

impl Table {
    pub fn wrap(
        self: &Arc<Self>,
        engine: Arc<dyn Backend>,
        machine: &Arc<Machine>,
    ) -> Arc<dyn Backend> {
        let locks = Connection { table: self.clone(), machine: machine.clone() };
        with_compatibility(engine, Compatibility::SetNX, Arc::new(locks), machine.host())
    }

    /// The other program takes the lock whenever it finds it free, until the storm ends.
    pub async fn compete(self: Arc<Self>, world: Arc<World>, ttl: Duration, log: Log) {
        let locks = Connection { table: self, machine: Machine::new(&world) };
        for turn in (0..).take_while(|_| world.is_stormy()) {
            let (owner_value, asked) = (format!("foreign {turn}"), world.now());
            let Ok(Ok(Outcome::Ours)) = timeout(ttl / 2, locks.take(KEY, &owner_value, ttl)).await
            else {
                sleep(world.part_of(ttl, 1..10)).await;
                continue;
            };
            let (key, worker) = (KEY.into(), owner_value.clone());
            let attempt =
                Attempt { key, worker, permits: 1, asked, foreign: true, ..Attempt::default() };
            let entry = log.begin(attempt, &locks.machine);
            entry.write(0);
            sleep(world.part_of(ttl, 1..45)).await;
            entry.write(0);
            // Now and then it dies with the lock.
            if world.percent(80) {
                let _ = timeout(ttl, locks.release(KEY, &owner_value, Duration::ZERO)).await;
            }
            sleep(world.part_of(ttl, 10..80)).await;
        }
    }
}

struct Connection {
    table: Arc<Table>,
    machine: Arc<Machine>,
}

/// A lock that has not run out: its owner_value, and how long it has left.
type Lock = Option<(String, Duration)>;

impl Connection {
    /// Makes one atomic change on the server, and says who has the lock afterwards.
    async fn change(
        &self,
        name: &str,
        change: impl Fn(&mut Lock) + Send + Sync + 'static,
    ) -> Result<Option<ForeignHolder>> {
        let (table, world, name) =
            (self.table.clone(), self.machine.world.clone(), name.to_owned());
        let serve = move || {
            let (mut locks, now) = (table.0.lock(), world.now());
            let live = locks.remove(&name).filter(|(_, end)| now < *end);
            let mut lock = live.map(|(owner_value, end)| (owner_value, end - now));
            change(&mut lock);
            let foreign_holder =
                lock.as_ref().map(|(owner_value, _)| ForeignHolder::new(owner_value, None));
            locks.extend(lock.map(|(owner_value, left)| (name.clone(), (owner_value, now + left))));
            std::future::ready(Ok(foreign_holder))
        };
        network::call(&self.machine, Path::Database, serve).await
    }

    async fn keep(
        &self,
        name: &str,
        owner_value: &str,
        ttl: Duration,
        takes: bool,
    ) -> Result<Outcome> {
        let ours = owner_value.to_owned();
        let change = move |lock: &mut Lock| match lock {
            Some((owner_value, left)) if *owner_value == ours => *left = ttl.max(*left),
            None if takes => *lock = Some((ours.clone(), ttl)),
            _ => {}
        };
        Ok(match self.change(name, change).await? {
            Some(foreign_holder) if foreign_holder.owner_value == owner_value => Outcome::Ours,
            other => Outcome::Missed(other),
        })
    }
}

#[async_trait]
impl ForeignLocks for Connection {
    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<Outcome> {
        self.keep(name, owner_value, ttl, true).await
    }

    async fn extend(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<Outcome> {
        self.keep(name, owner_value, ttl, false).await
    }

    async fn release(&self, name: &str, owner_value: &str, after: Duration) -> Result<()> {
        let ours = owner_value.to_owned();
        let change = move |lock: &mut Lock| {
            if let Some((_, left)) = lock.as_mut().filter(|(owner_value, _)| *owner_value == ours) {
                *left = after;
            }
        };
        self.change(name, change).await.map(drop)
    }

    async fn read_holder(&self, name: &str) -> Result<Option<ForeignHolder>> {
        self.change(name, |_| {}).await
    }
}
