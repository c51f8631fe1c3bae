//! Which faults come when. It all follows from the seed.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::locks::LEASE;
use crate::support::Store;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Backend,
    Library,
    Client,
    Run,
    Sidecar,
    Operator,
    ApiServer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Kill,
    KillWatchdog,
    Freeze,
    Partition,
    DropRequests,
    DropAnswers,
    Reset,
    /// Between the operator and the API server. Its other partitions are from the backend.
    PartitionFromApi,
    /// The primary is killed, and a replica that lags takes over.
    FailOver,
    /// A replica takes over while the primary lives on.
    Depose,
    /// An asynchronous replica is promoted, and the primary goes on confirming writes.
    Split,
    /// After a failover, the old primary starts again as a primary.
    Return,
    /// The primary starts again from a snapshot of its disk.
    Restore,
    StepClock,
}

impl Target {
    pub const ALL: [Self; 7] = [
        Self::Backend,
        Self::Library,
        Self::Client,
        Self::Run,
        Self::Sidecar,
        Self::Operator,
        Self::ApiServer,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Backend => "backend",
            Self::Library => "library",
            Self::Client => "client",
            Self::Run => "dlock run",
            Self::Sidecar => "sidecar",
            Self::Operator => "operator",
            Self::ApiServer => "API server",
        }
    }

    /// The harms that even the shortest run does to it, and those that a longer one adds.
    fn harms(self) -> (&'static [Harm], &'static [Harm]) {
        use Harm::*;
        match self {
            Self::Backend => {
                (&[FailOver, Depose], &[Split, Return, Restore, Kill, Freeze, StepClock])
            }
            Self::Library | Self::Client => {
                (&[Freeze], &[Kill, Partition, DropRequests, DropAnswers, Reset])
            }
            Self::Run => (&[Kill, Freeze], &[KillWatchdog, Partition, DropRequests, DropAnswers]),
            Self::Sidecar => (&[DropAnswers], &[Kill, Freeze, Partition]),
            Self::Operator => {
                (&[Kill, Freeze], &[StepClock, Partition, PartitionFromApi, DropAnswers])
            }
            Self::ApiServer => (&[Freeze], &[Kill]),
        }
    }

    /// Its chance of a fault in a round.
    fn odds(self) -> f64 {
        match self {
            Self::Library | Self::Client | Self::Run | Self::Sidecar => 1.0,
            Self::Operator => 0.9,
            Self::Backend => 0.65,
            Self::ApiServer => 0.15,
        }
    }
}

impl Harm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "killed",
            Self::KillWatchdog => "watchdog killed",
            Self::Freeze => "frozen",
            Self::Partition => "cut off",
            Self::DropRequests => "requests lost",
            Self::DropAnswers => "answers lost",
            Self::Reset => "refused",
            Self::PartitionFromApi => "cut off from API",
            Self::FailOver => "failed over",
            Self::Depose => "deposed",
            Self::Split => "two primaries",
            Self::Return => "old primary returned",
            Self::Restore => "snapshot restored",
            Self::StepClock => "clock stepped",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub target: Target,
    pub harm: Harm,
    /// From the start of its round.
    pub delay: Duration,
    pub length: Duration,
    /// Settles the choices that are left, such as the victim.
    pub dice: u32,
}

/// Deals each target's harms like cards, so that all come up before any comes again.
pub struct Plan {
    store: Store,
    is_thorough: bool,
    /// The harms that cannot be done here.
    impossible: Vec<(Target, Harm)>,
    random: StdRng,
    decks: BTreeMap<Target, Vec<Harm>>,
    /// The harms that are yet to be done for the first time, and must be.
    owed: Vec<(Target, Harm)>,
    rounds_without_empty_redis: u32,
}

/// A Redis that restarts pauses for 30 s, which would take up most of the run.
const ROUNDS_BETWEEN_EMPTY_REDIS: u32 = 15;

impl Plan {
    /// A `thorough` plan owes every harm.
    pub fn new(store: Store, seed: u64, thorough: bool, impossible: Vec<(Target, Harm)>) -> Self {
        let mut random = StdRng::seed_from_u64(seed ^ store as u64);
        let mut owed = Vec::new();
        for target in Target::ALL {
            let (basic, further) = target.harms();
            let harms = basic.iter().chain(further.iter().filter(|_| thorough));
            owed.extend(harms.map(|&harm| (target, harm)));
        }
        owed.retain(|kind| !impossible.contains(kind));
        owed.shuffle(&mut random);
        Self {
            store,
            is_thorough: thorough,
            impossible,
            random,
            decks: BTreeMap::new(),
            owed,
            rounds_without_empty_redis: 0,
        }
    }

    pub fn owes_faults(&self) -> bool {
        !self.owed.is_empty()
    }

    pub fn note_done(&mut self, fault: &Fault) {
        self.owed.retain(|&owed| owed != (fault.target, fault.harm));
    }

    /// Faults that overlap, at most one for each target.
    pub fn round(&mut self) -> Vec<Fault> {
        self.rounds_without_empty_redis += 1;
        let mut faults: Vec<Fault> = Vec::new();
        for target in Target::ALL {
            let forgets = |fault: &&Fault| matches!(fault.harm, Harm::FailOver | Harm::Restore);
            let failover = faults.iter().find(forgets).copied();
            let fault = match failover.filter(|_| target == Target::Library) {
                // A holder whose grant is lost and who cannot be told: what the pause is for.
                Some(failover) => {
                    Some(Fault { target, harm: Harm::Partition, length: LEASE * 2, ..failover })
                }
                None => self.deal(target).map(|harm| Fault {
                    target,
                    harm,
                    delay: LEASE.mul_f64(self.random.random_range(0.0..0.5)),
                    length: LEASE.mul_f64(self.random.random_range(0.3..2.0)),
                    dice: self.random.random(),
                }),
            };
            faults.extend(fault);
        }
        faults
    }

    fn deal(&mut self, target: Target) -> Option<Harm> {
        if let Some(&(_, harm)) = self.owed.iter().find(|(owed, _)| *owed == target) {
            return Some(harm);
        }
        if !self.is_thorough && self.owes_faults() || !self.random.random_bool(target.odds()) {
            return None;
        }
        let deck = self.decks.entry(target).or_default();
        if deck.is_empty() {
            let (basic, further) = target.harms();
            *deck = [basic, further].concat();
            deck.retain(|&harm| !self.impossible.contains(&(target, harm)));
            deck.shuffle(&mut self.random);
        }
        let harm = deck.pop()?;
        if (self.store, target) == (Store::Redis, Target::Backend)
            && matches!(harm, Harm::Kill | Harm::Restore)
        {
            if self.rounds_without_empty_redis < ROUNDS_BETWEEN_EMPTY_REDIS {
                return Some(Harm::FailOver);
            }
            self.rounds_without_empty_redis = 0;
        }
        Some(harm)
    }
}
