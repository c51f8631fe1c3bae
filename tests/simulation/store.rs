//! A simulated database that fails over and forgets, and the store that talks to it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use dlock::Result;
use dlock::engine::Engine;
use dlock::host::Host;
use dlock::lock::{Key, Record, Version};
use dlock::store::{
    Backend, Change, ChangeSink, Feed, Health, Outcome, PauseTimer, RecordStore, Shape, Step,
    Stored, Write, Written,
};
use futures::stream::{self, BoxStream, StreamExt};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::machine::{Machine, World};
use crate::network::{self, Path};

pub struct Database {
    world: Arc<World>,
    path: Path,
    shape: Shape,
    max_lease: Duration,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub records: BTreeMap<Key, Stored>,
    stalled_until: Duration,
    /// What each write replaced, and when.
    undo: Vec<(Duration, Key, Option<Stored>)>,
    version: Version,
    epoch_start: Version,
    paused: bool,
    listeners: Vec<Weak<Connection>>,
}

impl Database {
    pub fn new(world: &Arc<World>, path: Path, feed: Feed, max_lease: Duration) -> Arc<Self> {
        let shape = Shape {
            lanes: world.pick(1..3) as usize,
            max_batch: 8,
            max_record_bytes: 1 << 16,
            feed,
        };
        Arc::new(Self { world: world.clone(), path, shape, max_lease, state: Mutex::default() })
    }

    /// The real engine on `machine`, connected to this.
    pub fn engine(
        self: &Arc<Self>,
        machine: &Arc<Machine>,
        serves_cluster: bool,
    ) -> Arc<dyn Backend> {
        let connection = Arc::new(Connection {
            database: self.clone(),
            machine: machine.clone(),
            sink: OnceLock::new(),
            pause: PauseTimer::default(),
        });
        self.state.lock().listeners.push(Arc::downgrade(&connection));
        Arc::new(Engine::start(connection, machine.host(), serves_cluster))
    }

    pub fn feed(&self) -> Feed {
        self.shape.feed
    }

    /// The API server, whose feed is complete, never loses a write.
    pub fn forgets(&self) -> bool {
        self.shape.feed != Feed::Complete
    }

    pub fn record(&self, key: &Key) -> Record {
        let stored = self.state.lock().records.get(key).cloned();
        stored
            .map(|stored| Record::decode(&stored.value, stored.version).unwrap())
            .unwrap_or_default()
    }

    pub fn stall(&self, span: Duration) -> String {
        self.state.lock().stalled_until = self.world.now() + span;
        format!("the database stalls for {span:?}")
    }

    /// Promotes a replica that is `lag` behind, or now and then an empty one.
    pub fn fail_over(&self, lag: Duration) -> String {
        let lag = if self.world.percent(20) { Duration::from_secs(3600) } else { lag };
        let mut state = self.state.lock();
        let now = self.world.now();
        while let Some((_, key, before)) = state.undo.pop_if(|(time, ..)| *time + lag > now) {
            match before {
                Some(stored) => state.records.insert(key, stored),
                None => state.records.remove(&key),
            };
        }
        state.version += 1_000_000;
        (state.epoch_start, state.paused) = (state.version, true);
        self.announce(&state, &Change::Resync);
        format!("a replica of the database that is {lag:?} behind is promoted")
    }

    fn serve(
        &self,
        steps: &[Step],
        watched_epoch: Option<Version>,
    ) -> (Vec<Result<Outcome>>, Version) {
        let mut state = self.state.lock();
        state.paused &= watched_epoch != Some(state.epoch_start);
        state.version += 1;
        let mut serve = |step: &Step| match (step, state.records.get(step.key()).cloned()) {
            (Step::Write(write), current)
                if current.as_ref().map(|stored| stored.version) == write.expected =>
            {
                Ok(self.write(&mut state, write, current))
            }
            (_, current) => Ok(Outcome::Current(current)),
        };
        (steps.iter().map(&mut serve).collect(), state.epoch_start)
    }

    fn write(&self, state: &mut State, write: &Write, current: Option<Stored>) -> Outcome {
        if write.grants && state.paused {
            return Outcome::Paused(self.max_lease);
        }
        let (key, version) = (write.key.clone(), state.version);
        tracing::debug!("{key} at {version}: {}", describe(write, version));
        state.undo.push((self.world.now(), key.clone(), current));
        match write.value.clone() {
            Some(value) => state.records.insert(key.clone(), Stored { version, value }),
            None => state.records.remove(&key),
        };
        if write.notify || self.shape.feed == Feed::Complete {
            self.announce(state, &Change::Written(key, version, write.value.clone()));
        }
        Outcome::Written(Written {
            version,
            epoch_start: state.epoch_start,
            max_lease: self.max_lease,
        })
    }

    fn announce(&self, state: &State, change: &Change) {
        let listeners = state.listeners.iter().filter(|_| self.shape.feed != Feed::None);
        for listener in
            listeners.filter_map(Weak::upgrade).filter(|listener| !listener.machine.is_dead())
        {
            let (mut change, complete) = (change.clone(), self.shape.feed == Feed::Complete);
            tokio::spawn(async move {
                while !network::carry(&listener.machine, listener.database.path, false).await {
                    if !complete {
                        return;
                    }
                    change = Change::Resync;
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
                listener.sink.get().unwrap()(change);
            });
        }
    }
}

fn describe(write: &Write, version: Version) -> String {
    let record = write.value.as_ref().map(|value| Record::decode(value, version).unwrap());
    let claims = record.iter().flat_map(|record| &record.claims);
    claims.map(|c| format!("{} ({:.4}) {:?}", c.request.holder, c.id(), c.token())).join(", ")
}

struct Connection {
    database: Arc<Database>,
    machine: Arc<Machine>,
    sink: OnceLock<ChangeSink>,
    pause: PauseTimer,
}

impl Connection {
    async fn send(
        &self,
        steps: &[Step],
        watched_epoch: Option<Version>,
    ) -> Result<(Vec<Result<Outcome>>, Version)> {
        let (database, steps) = (self.database.clone(), Arc::<[Step]>::from(steps));
        let serve = move || {
            let (database, steps) = (database.clone(), steps.clone());
            async move {
                let stall =
                    database.state.lock().stalled_until.saturating_sub(database.world.now());
                if !stall.is_zero() {
                    tokio::time::sleep(stall).await;
                }
                Ok(database.serve(&steps, watched_epoch))
            }
        };
        network::call(&self.machine, self.database.path, serve).await
    }
}

#[async_trait]
impl RecordStore for Connection {
    fn shape(&self) -> Shape {
        self.database.shape
    }

    fn report_to(&self, sink: ChangeSink) {
        let _ = self.sink.set(sink);
    }

    fn set_interest(&self, _: &Key, _: bool) {}

    async fn max_lease(&self) -> Result<Duration> {
        Ok(self.database.max_lease)
    }

    async fn exchange(&self, _: usize, steps: &[Step]) -> Result<Vec<Result<Outcome>>> {
        let (mut outcomes, epoch) = self.send(steps, None).await?;
        for outcome in &mut outcomes {
            if let Ok(Outcome::Paused(left)) = outcome {
                *left = self.pause.remaining(&epoch.to_string(), *left, self.machine.now());
                if left.is_zero() {
                    self.send(&[], Some(epoch)).await?;
                }
            }
        }
        Ok(outcomes)
    }

    fn list(&self, _: &str) -> BoxStream<'static, Result<(Key, Result<Stored>)>> {
        let records = self.database.state.lock().records.clone();
        stream::iter(records).map(|(key, stored)| Ok((key, Ok(stored)))).boxed()
    }

    async fn health(&self) -> Result<Health> {
        self.send(&[], None).await?;
        Ok(Health {
            server_version: "simulated".into(),
            storage_id: "simulated".into(),
            max_lease: self.database.max_lease,
            paused_for: None,
            warnings: Vec::new(),
        })
    }

    async fn init(&self) -> Result<()> {
        unreachable!("nobody asks")
    }

    async fn flush(&self) {}
}
