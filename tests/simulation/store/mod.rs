//! A simulated database that fails over and forgets, and the store that talks to it.
//!
//! The store does the least that [`dlock::store::Store`] allows, and panics if the engine asks for
//! more.

mod connection;
mod feed;
mod table;

use std::sync::{Arc, Weak};
use std::time::Duration;

use dlock::Result;
use dlock::engine::{Engine, record_of};
use dlock::lock::{Key, Record, Token, Version};
use dlock::store::{
    Action, Backend, Capabilities, ChangeFeed, Entry, EntryId, Notify, Outcome, Read, Step,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use self::connection::Connection;
use self::table::Table;
use crate::machine::{Machine, World};
use crate::network::Path;

pub struct Database {
    world: Arc<World>,
    path: Path,
    shape: Capabilities,
    max_lease: Duration,
    /// Whether news of a write names its version.
    tells_versions: bool,
    /// Whether a process gets hints of its own writes.
    echoes: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    table: Table,
    stalled_until: Duration,
    epoch_start: Token,
    paused: bool,
    failovers: usize,
    connections: Vec<Weak<Connection>>,
}

/// What the server answers.
struct Served {
    outcomes: Vec<Result<Outcome>>,
    /// For each step, the newest write that it reflects.
    as_of: Vec<Version>,
    epoch_start: Token,
    paused: bool,
}

impl Database {
    pub fn new(world: &Arc<World>, path: Path, feed: ChangeFeed, max_lease: Duration) -> Arc<Self> {
        let shape = Capabilities {
            lanes: world.pick(1..3) as usize,
            max_batch: 8,
            max_positions: *world.one_of(&[1, 3, 8]),
            reads_head: world.percent(60),
            fixed_order: None,
            feed,
        };
        world.tell(&format!("{path:?} has {shape:?}"));
        Arc::new(Self {
            world: world.clone(),
            path,
            shape,
            max_lease,
            tells_versions: world.percent(70),
            echoes: feed == ChangeFeed::Complete || world.percent(50),
            state: Mutex::default(),
        })
    }

    /// A database with any feed, whose longest lease is `lease`.
    pub fn any(world: &Arc<World>, lease: Duration) -> Arc<Self> {
        let feed = match world.pick(0..8) {
            0 => ChangeFeed::None,
            1 | 2 => ChangeFeed::Complete,
            _ => ChangeFeed::Hints,
        };
        world.tell(&format!("a lease of {lease:?}"));
        Self::new(world, Path::Database, feed, lease)
    }

    /// The real engine on `machine`, connected to this.
    pub fn engine(
        self: &Arc<Self>,
        machine: &Arc<Machine>,
        serves_cluster: bool,
    ) -> Arc<dyn Backend> {
        let connection = Connection::new(self, machine);
        self.state.lock().connections.push(Arc::downgrade(&connection));
        Arc::new(Engine::start(connection, machine.host(), serves_cluster))
    }

    pub fn feed(&self) -> ChangeFeed {
        self.shape.feed
    }

    /// The API server, whose feed is complete, never loses a write.
    pub fn forgets(&self) -> bool {
        self.shape.feed != ChangeFeed::Complete
    }

    pub fn failovers(&self) -> usize {
        self.state.lock().failovers
    }

    /// Notes every queue, for whoever reads a failure.
    pub fn tell_what_is_left(&self) {
        let keys = self.state.lock().table.keys();
        for key in keys {
            self.world.tell(&format!("{key} is left as {:?}", self.record(&key)));
        }
    }

    pub fn record(&self, key: &Key) -> Record {
        record_of(self.state.lock().table.read(key, &Read::ALL)).unwrap()
    }

    pub fn stall(&self, span: Duration) -> String {
        self.state.lock().stalled_until = self.world.now() + span;
        format!("the database stalls for {span:?}")
    }

    /// Promotes a replica that is `lag` behind, or now and then an empty one.
    pub fn fail_over(&self, lag: Duration) -> String {
        let lag = if self.world.percent(20) { Duration::from_secs(3600) } else { lag };
        let mut state = self.state.lock();
        state.table.lose_writes_since(self.world.now().saturating_sub(lag));
        (state.epoch_start, state.paused) = (state.table.version(), true);
        state.failovers += 1;
        self.announce_new_epoch(&state);
        format!("a replica of the database that is {lag:?} behind is promoted")
    }

    /// `seen` is the newest write that the caller knows of. `watched_epoch` is one whose whole pause
    /// the caller has watched go by.
    async fn serve(
        &self,
        caller: &Connection,
        steps: &[Step],
        mut seen: Version,
        watched_epoch: Option<Token>,
    ) -> Served {
        let stall = self.state.lock().stalled_until.saturating_sub(self.world.now());
        if !stall.is_zero() {
            sleep(stall).await;
        }
        let (mut outcomes, mut as_of) = (Vec::new(), Vec::new());
        for step in steps {
            let outcome = match &step.action {
                Action::Read(read) => self
                    .read(caller, &step.key, read, &mut seen)
                    .await
                    .map_or(Outcome::Missed, Outcome::Read),
                action => {
                    let mut outcome = self.write(caller, step);
                    seen = self.state.lock().table.version();
                    if let Action::Append { ahead_after: Some(after), .. } = *action
                        && let Outcome::Written(id, _) = &outcome
                    {
                        self.let_others_in().await;
                        let read = Read { after, ..Read::ALL };
                        if let Some(entries) = self.read(caller, &step.key, &read, &mut seen).await
                        {
                            outcome = Outcome::appended(id.clone(), entries);
                        }
                    }
                    outcome
                }
            };
            tracing::debug!("{}: {}", step.key, table::describe(&step.action, &outcome));
            outcomes.push(Ok(outcome));
            as_of.push(seen);
            self.let_others_in().await;
        }
        let mut state = self.state.lock();
        state.paused &= watched_epoch != Some(state.epoch_start);
        Served { outcomes, as_of, epoch_start: state.epoch_start, paused: state.paused }
    }

    /// On Kubernetes each step is a request of its own, so other processes' steps come in between.
    async fn let_others_in(&self) {
        if self.shape.feed == ChangeFeed::Complete && self.world.percent(30) {
            sleep(Duration::from_millis(self.world.pick(1..4))).await;
        }
    }

    /// `None` if an entry went to the back during the read.
    async fn read(
        &self,
        caller: &Connection,
        key: &Key,
        read: &Read,
        seen: &mut Version,
    ) -> Option<Vec<Entry>> {
        let complete = self.shape.feed == ChangeFeed::Complete;
        let mut entries = {
            let table = &self.state.lock().table;
            // On ZooKeeper, a read to the end misses if an entry moves within a round trip of it.
            let window = table.last_moved_at(key).zip(caller.machine.place.distance);
            let is_disturbed =
                window.is_some_and(|(at, distance)| self.world.now() < at + distance);
            if complete && read.up_to == Read::END && read.limit.is_none() && is_disturbed {
                return None;
            }
            if read.fresh || !complete || self.world.percent(50) {
                *seen = table.version();
            }
            table.read_as_of(key, read, *seen)
        };
        if let Some(known) = read.known.as_ref().filter(|_| complete) {
            entries.retain(|entry| known.iter().any(|id| id.position == entry.id.position));
        }
        // ZooKeeper lists a key's entries, and then reads each by itself.
        if complete && read.limit.is_none() && entries.len() > 1 && self.world.percent(20) {
            let later = entries.split_off(self.world.pick(1..entries.len() as u64) as usize);
            sleep(Duration::from_millis(self.world.pick(1..4))).await;
            let table = &self.state.lock().table;
            let listed = entries.len() + later.len();
            entries.extend(later.iter().filter_map(|entry| table.get(key, entry.id.position)));
            if entries.len() < listed && read.up_to == Read::END && table.moved_since(key, *seen) {
                return None;
            }
        }
        Some(entries)
    }

    fn write(&self, caller: &Connection, step: &Step) -> Outcome {
        let (key, now, mut state) = (&step.key, self.world.now(), self.state.lock());
        let table = &mut state.table;
        let (removed, written): (_, Option<EntryId>) = match &step.action {
            Action::Update(id, _) | Action::MoveBack(id, _) | Action::Remove(id)
                if table.get(key, id.position).is_none_or(|entry| entry.id != *id) =>
            {
                return Outcome::Missed;
            }
            Action::Append { value, .. } => {
                self.world.note_join(&value.request);
                (None, Some(table.put(key, None, value, now)))
            }
            Action::Update(id, value) => {
                (None, Some(table.put(key, Some(id.position), value, now)))
            }
            Action::MoveBack(id, value) => {
                (Some(id.position), Some(table.move_back(key, id.position, value, now)))
            }
            Action::Remove(id) => {
                table.remove(key, id.position, now);
                (Some(id.position), None)
            }
            Action::Read(_) => unreachable!("a read is no write"),
        };
        let queued = table.count(key) > usize::from(written.is_some());
        let announced = match (self.shape.feed, step.notify) {
            (ChangeFeed::Complete, _) | (ChangeFeed::Hints, Notify::Always) => true,
            (ChangeFeed::Hints, Notify::IfQueued) => queued,
            _ => false,
        };
        if announced {
            let removed = removed.map(|position| (position, None));
            let written = written.as_ref().map(|id| (id.position, Some(id.version)));
            for (position, version) in removed.into_iter().chain(written) {
                self.announce(&state, caller, key, position, version);
            }
        }
        written.map_or(Outcome::Removed, |id| Outcome::Written(id, None))
    }
}
