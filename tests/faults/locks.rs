//! The locks that are fought over, and the ways of taking them.

use std::fmt;
use std::time::Duration;

use itertools::Itertools;

use crate::driver::Language;
use crate::history::Attempt;
use crate::journal::now;

/// The library that is furthest from the backend.
pub const FAR_LIBRARY: &str = "library-far";

/// Of every lock, and also each backend's `maxLeaseDuration`.
pub const LEASE: Duration = Duration::from_secs(2);

pub const MUTEX: &str = "mutex";
pub const READ_WRITE: &str = "read-write";
pub const SEMAPHORE: &str = "semaphore";
/// The sidecars' lock.
pub const LEADER: &str = "leader";
pub const ELECTED: &str = "elected";
pub const ELECTED_PAIR: &str = "elected-pair";
/// The libraries' lock, on which they queue more claims than the engine reads whole.
pub const CROWDED: &str = "crowded";
/// The lock of the Python, Java and Go clients, on which their faults find them.
pub const CLIENTS: &str = "clients";
/// The lock of the job that must succeed once in each round.
pub const NIGHTLY: &str = "nightly";
/// The libraries take two of its tags together, in both orders at once.
pub const ACCOUNT: &str = "account";
/// Some of the libraries split its shards.
pub const PARTITIONS: &str = "partitions";
/// The operator spreads its shards over the pods.
pub const ELECTED_SHARDS: &str = "elected-shards";
pub const SHARDS: u32 = 3;
/// These are taken in every way but election.
pub const COMMON: [&str; 3] = [MUTEX, READ_WRITE, SEMAPHORE];

/// Without a tag, workers take them in this order. Most go for the mutex, so that it has a queue.
pub const ROTA: [&str; 4] = [MUTEX, READ_WRITE, MUTEX, SEMAPHORE];

pub fn permits(lock: &str) -> u32 {
    match lock {
        SEMAPHORE => 3,
        ELECTED_PAIR => 2,
        _ => 1,
    }
}

pub fn lease_text() -> String {
    format!("{}ms", LEASE.as_millis())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockUse {
    Library,
    ClaimApi,
    RunOnBackend,
    RunThroughOperator,
    Sidecar,
    HolderObject,
    ElectedPod,
    Python,
    Java,
    Go,
}

impl LockUse {
    pub const ALL: [Self; 10] = [
        Self::Library,
        Self::ClaimApi,
        Self::RunOnBackend,
        Self::RunThroughOperator,
        Self::Sidecar,
        Self::HolderObject,
        Self::ElectedPod,
        Self::Python,
        Self::Java,
        Self::Go,
    ];

    /// The language of the client, for a worker that is one of the drivers.
    pub fn language(self) -> Option<Language> {
        match self {
            Self::Python => Some(Language::Python),
            Self::Java => Some(Language::Java),
            Self::Go => Some(Language::Go),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Library => "library",
            Self::ClaimApi => "claim API",
            Self::RunOnBackend => "run --backend",
            Self::RunThroughOperator => "run --server",
            Self::Sidecar => "sidecar",
            Self::HolderObject => "holder object",
            Self::ElectedPod => "elected pod",
            Self::Python => "Python",
            Self::Java => "Java",
            Self::Go => "Go",
        }
    }
}

/// One request for a lock.
#[derive(Clone, Debug)]
pub struct Claim {
    pub worker: String,
    pub way: LockUse,
    pub lock: String,
    /// Tagged keys are for libraries, which hand them on far faster than a process starts.
    pub tag: Option<u32>,
    pub shared: bool,
    /// A time before the grant.
    pub asked: Duration,
    pub priority: i32,
    /// A time by which it was in the queue, if it was told so.
    pub queued: Option<Duration>,
    /// The number that it was given, on a semaphore.
    pub slot: Option<u32>,
}

impl Claim {
    pub fn new(worker: &str, way: LockUse, lock: &str) -> Self {
        let shared = lock == READ_WRITE && rand::random_bool(0.8);
        let (worker, lock) = (worker.into(), lock.into());
        let (tag, queued, slot) = (None, None, None);
        Self { worker, way, lock, tag, shared, asked: now(), priority: 0, queued, slot }
    }

    /// Notes the slot that the holder was told. Only a semaphore's slots exclude each other.
    pub fn in_slot(self, slot: u32) -> Self {
        Self { slot: (permits(&self.lock) > 1).then_some(slot), ..self }
    }

    pub fn key(&self) -> String {
        self.tag.map_or_else(|| self.lock.clone(), |tag| format!("{}#{tag}", self.lock))
    }

    pub fn attempt(&self) -> Attempt {
        Attempt {
            key: self.key(),
            worker: self.worker.clone(),
            shared: self.shared,
            permits: permits(&self.lock) as usize,
            asked: self.asked,
            priority: self.priority,
            queued: self.queued,
            slot: self.slot,
            ..Attempt::default()
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (worker, way, key, mode, asked, priority, queued, slot) =
            text.split(' ').collect_tuple()?;
        let (lock, tag) = key.split_once('#').unwrap_or((key, ""));
        Some(Self {
            worker: worker.into(),
            way: *LockUse::ALL.get(way.parse::<usize>().ok()?)?,
            lock: lock.into(),
            tag: tag.parse().ok(),
            shared: mode == "shared",
            asked: Duration::from_micros(asked.parse().ok()?),
            priority: priority.parse().ok()?,
            queued: queued.parse().ok().map(Duration::from_micros),
            slot: slot.parse().ok(),
        })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.shared { "shared" } else { "exclusive" };
        let (way, asked) = (self.way as usize, self.asked.as_micros());
        let queued = self.queued.map_or("-".into(), |time| time.as_micros().to_string());
        let slot = self.slot.map_or("-".into(), |slot| slot.to_string());
        let Self { worker, priority, .. } = self;
        write!(f, "{worker} {way} {} {mode} {asked} {priority} {queued} {slot}", self.key())
    }
}
