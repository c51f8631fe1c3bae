//! Simulated machines: each has its own clocks, and can be frozen, cut off or killed.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use dlock::host::Host;
use dlock::lock::{Instant, Request, WallTime};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::network::{Outage, PATHS, Path};

/// The detail in which a claim gives its attempt's number in the log.
pub const ATTEMPT: &str = "attempt";

/// True time and chance, which all machines share.
pub struct World {
    start: tokio::time::Instant,
    chance: Mutex<SmallRng>,
    events: Mutex<Vec<String>>,
    /// When the database first took each attempt's claim.
    joins: Mutex<BTreeMap<usize, Duration>>,
    /// Whether faults still strike.
    pub stormy: Mutex<bool>,
    /// Where messages are lost, repeated and held up meanwhile.
    pub lossy: Mutex<&'static [Path]>,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        let chance = SmallRng::seed_from_u64(seed).into();
        let start = tokio::time::Instant::now();
        Arc::new(Self {
            start,
            chance,
            events: Mutex::default(),
            joins: Mutex::default(),
            stormy: true.into(),
            lossy: PATHS.into(),
        })
    }

    /// Notes what happens, for whoever reads a failure.
    pub fn tell(&self, what: &str) {
        tracing::info!("{what}");
        self.events.lock().push(format!("{:?}: {what}", self.now()));
    }

    pub fn events(&self) -> Vec<String> {
        self.events.lock().clone()
    }

    pub fn note_join(&self, request: &Request) {
        if let Some(attempt) = request.detail(ATTEMPT) {
            self.joins.lock().entry(attempt.parse().unwrap()).or_insert(self.now());
        }
    }

    pub fn joined_at(&self, attempt: usize) -> Option<Duration> {
        self.joins.lock().get(&attempt).copied()
    }

    pub fn is_stormy(&self) -> bool {
        *self.stormy.lock()
    }

    pub fn is_lossy(&self, path: Path) -> bool {
        self.is_stormy() && self.lossy.lock().contains(&path)
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn pick(&self, range: Range<u64>) -> u64 {
        self.chance.lock().random_range(range)
    }

    pub fn one_of<'a, T>(&self, items: &'a [T]) -> &'a T {
        &items[self.pick(0..items.len() as u64) as usize]
    }

    pub fn percent(&self, chance: u64) -> bool {
        self.pick(0..100) < chance
    }

    /// Between these many hundredths of `whole`.
    pub fn part_of(&self, whole: Duration, percent: Range<u64>) -> Duration {
        whole * self.pick(percent.start * 10..percent.end * 10) as u32 / 1000
    }
}

pub struct Machine {
    pub world: Arc<World>,
    boot: Duration,
    rate: f64,
    pub place: Place,
    pub state: Arc<Mutex<State>>,
}

/// Where a machine stands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// The round trip to any server. Without one, each message takes a few milliseconds.
    pub distance: Option<Duration>,
    /// No message of its own is lost or held up, and no fault strikes it but death.
    pub spared: bool,
}

#[derive(Default)]
pub struct State {
    pub outages: [Outage; PATHS.len()],
    wall_offset_ms: u64,
    dead: bool,
    freezes: u32,
    sleepers: Vec<Waker>,
}

impl Machine {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Self::at(world, Place::default())
    }

    pub fn at(world: &Arc<World>, place: Place) -> Arc<Self> {
        let state =
            State { wall_offset_ms: 1_800_000_000_000 + world.pick(0..200), ..State::default() };
        Arc::new(Self {
            world: world.clone(),
            boot: Duration::from_secs(world.pick(100..100_000)),
            // Any two clocks are within the 2% that dlock allows for.
            rate: 0.991 + world.pick(0..19) as f64 / 1000.0,
            place,
            state: Arc::new(state.into()),
        })
    }

    pub fn host(self: &Arc<Self>) -> Arc<dyn Host> {
        self.clone()
    }

    /// Its tasks stop, and its clocks go on.
    pub fn freeze(&self, duration: Duration) {
        let state = self.state.clone();
        state.lock().freezes += 1;
        tokio::spawn(async move {
            tokio::time::sleep(duration).await;
            let mut state = state.lock();
            state.freezes -= 1;
            state.sleepers.drain(..).for_each(Waker::wake);
        });
    }

    /// Moves the wall clock by up to an hour either way.
    pub fn step_wall_clock(&self) {
        let mut state = self.state.lock();
        state.wall_offset_ms = state.wall_offset_ms + self.world.pick(0..7_200_000) - 3_600_000;
    }

    pub fn kill(&self) {
        self.state.lock().dead = true;
    }

    pub fn is_dead(&self) -> bool {
        self.state.lock().dead
    }
}

impl Host for Machine {
    fn now(&self) -> Instant {
        Instant(self.boot + self.world.now().mul_f64(self.rate))
    }

    fn wall(&self) -> WallTime {
        WallTime(self.state.lock().wall_offset_ms) + self.world.now()
    }

    fn random(&self) -> u64 {
        self.world.pick(0..u64::MAX)
    }

    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        if self.is_dead() {
            return;
        }
        let state = self.state.clone();
        tokio::spawn(poll_fn(move |context| {
            {
                let mut state = state.lock();
                if state.dead {
                    return Poll::Ready(());
                }
                if state.freezes > 0 {
                    state.sleepers.push(context.waker().clone());
                    return Poll::Pending;
                }
            }
            task.as_mut().poll(context)
        }));
    }

    fn sleep_until(&self, time: Instant) -> tokio::time::Sleep {
        let left = (time - self.now()).min(Duration::from_secs(86_400));
        let rounding = Duration::from_micros(u64::from(!left.is_zero()));
        tokio::time::sleep(left.div_f64(self.rate) + rounding)
    }
}
