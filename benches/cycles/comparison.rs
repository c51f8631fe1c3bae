//! The loads under which dlock and its peers on one server are compared, and the targets.

use super::contender::{Contender, Load, Rounds, race};
use super::{ONE_KEY, SEPARATE_KEYS, UNCONTENDED};
use crate::report::{Better, Report, Row, Samples, Target};

const PAIR: Load = Load { processes: 2, clients: 1, one_key: true };
const EIGHT_PROCESSES: Load = Load { processes: 8, clients: 8, one_key: false };

/// What a peer is compared for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It serves waiters in order.
    Fair,
    /// Its waiters poll, and whoever asks first wins.
    Unfair,
    /// It does another job, and so is shown without a target: it has no lease, or it bypasses the
    /// API server.
    Reference,
}

pub struct Comparison<'a> {
    report: &'a mut Report,
    backend: &'a str,
    prefix: String,
    /// dlock, and then the peers.
    contenders: Vec<Contender>,
    roles: Vec<Role>,
    results: Vec<Rounds>,
}

impl<'a> Comparison<'a> {
    pub fn new(
        report: &'a mut Report,
        backend: &'a str,
        prefix: &str,
        dlock: Contender,
        peers: Vec<(Role, Contender)>,
    ) -> Self {
        let (roles, mut contenders): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
        contenders.insert(0, dlock);
        Self { report, backend, prefix: prefix.into(), contenders, roles, results: Vec::new() }
    }

    /// `lead` is the target on separate keys.
    pub async fn on_loopback(&mut self, lead: f64) {
        use Better::{Higher, Lower};
        self.race(SEPARATE_KEYS).await;
        let measure = "Cycles a second: 64 clients on separate keys";
        self.add(measure, Higher, Rounds::rate, |_| Some(lead));
        self.race(UNCONTENDED).await;
        self.add("One uncontended cycle, in µs", Lower, Rounds::cycle_micros, |_| {
            Some(1.0 / 1.25)
        });
        self.race(ONE_KEY).await;
        let measure = "Cycles a second: 16 clients in 4 processes on one key";
        self.add(measure, Higher, Rounds::rate, |role| (role == Role::Fair).then_some(1.5));
        self.add("The p99 wait on that key, in ms", Lower, |r| r.wait_millis(0.99), |_| Some(2.0));
        self.race(PAIR).await;
        let measure = "The longest wait of two processes that take turns on one key, in ms";
        self.add(measure, Lower, |rounds| rounds.wait_millis(1.0), |_| None);
        self.race(EIGHT_PROCESSES).await;
        let measure = "Cycles a second: 64 clients in 8 processes, on separate keys";
        self.add(measure, Higher, Rounds::rate, |_| Some(lead));
    }

    pub async fn at_a_distance(&mut self, lead: f64) {
        self.race(SEPARATE_KEYS).await;
        let measure = "Cycles a second at 1 ms: 64 clients on separate keys";
        self.add(measure, Better::Higher, Rounds::rate, |_| Some(lead));
        self.race(UNCONTENDED).await;
        let measure = "One uncontended cycle at 1 ms, in µs";
        self.add(measure, Better::Lower, Rounds::cycle_micros, |_| Some(1.0 / 1.1));
    }

    async fn race(&mut self, load: Load) {
        self.results = race(&mut self.contenders, load, &self.prefix).await;
    }

    /// Reports one figure of the last race. `target` says how many times as good as a peer dlock
    /// should be.
    fn add(
        &mut self,
        measure: &str,
        better: Better,
        figure: fn(&Rounds) -> Samples,
        target: impl Fn(Role) -> Option<f64>,
    ) {
        let row = || Row::new(measure, self.backend, better, figure(&self.results[0]));
        let peers = self.contenders.iter().zip(&self.results).skip(1);
        for ((peer, rounds), &role) in peers.zip(&self.roles) {
            let target = target(role).filter(|_| role != Role::Reference);
            let row = row().against(&peer.name, figure(rounds));
            self.report.add(row.aiming_at(target.map_or(Target::None, Target::TimesPeer)));
        }
    }
}
