//! Acquire-and-release cycles through each library.

pub mod compat;
pub mod contender;
mod features;
pub mod java;
pub mod python;
mod recipes;
pub mod worker;

use self::contender::{Contender, Load, Rounds, race};
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, env, unique};

pub const SEPARATE_KEYS: Load = Load { processes: 1, clients: 64, one_key: false };
pub const ONE_KEY: Load = Load { processes: 4, clients: 4, one_key: true };
const PAIR: Load = Load { processes: 2, clients: 1, one_key: true };
pub const UNCONTENDED: Load = Load { processes: 1, clients: 1, one_key: false };

/// What a peer is compared for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It serves waiters in order.
    Fair,
    /// Its waiters poll, and whoever asks first wins.
    Unfair,
    /// It keeps nothing durable and has no lease, so it is shown without a target.
    Reference,
}

pub async fn redis(report: &mut Report) {
    let url = env::redis_url();
    let peers = vec![
        (Role::Unfair, Contender::rust("SET NX PX", "set-nx", &url)),
        (Role::Unfair, Contender::python("redis-py", "redis_py.py", &[&url])),
    ];
    compare(report, "Redis", &url, &unique("bench"), peers).await;
}

pub async fn postgres(report: &mut Report) {
    sql(report, "PostgreSQL", "postgres", &env::postgres_url()).await;
}

pub async fn mysql(report: &mut Report) {
    sql(report, "MySQL", "mysql", &env::mysql_url()).await;
}

async fn sql(report: &mut Report, backend: &str, dialect: &str, url: &str) {
    let peers = vec![
        (Role::Unfair, Contender::rust("lock table", &format!("{dialect}-table"), url)),
        (Role::Reference, Contender::rust("advisory lock", &format!("{dialect}-advisory"), url)),
    ];
    compare(report, backend, url, &unique("bench"), peers).await;
}

pub async fn zookeeper(report: &mut Report) {
    let url = env::zookeeper_url();
    let prefix = unique("bench");
    let in_rust = || (Role::Fair, Contender::rust("zookeeper-client", "zookeeper-client", &url));
    let peers = vec![in_rust(), (Role::Fair, Contender::java("Curator", "curator", &url))];
    compare(report, "ZooKeeper", &url, &prefix, peers).await;
    // That peer cannot wait for its release, so here dlock does not either.
    let dropping = Contender::rust("dlock", "dlock-dropping", &url);
    compare_with(report, "ZooKeeper, guard dropped", dropping, &prefix, vec![in_rust()]).await;
}

pub async fn kubernetes(report: &mut Report) {
    let namespace = Cluster::shared().await.namespace("bench").await;
    compare(report, "Kubernetes", "kubernetes", namespace.name(), Vec::new()).await;
}

async fn compare(
    report: &mut Report,
    backend: &str,
    url: &str,
    prefix: &str,
    peers: Vec<(Role, Contender)>,
) {
    compare_with(report, backend, Contender::rust("dlock", "dlock", url), prefix, peers).await;
    features::run(report, backend, url, prefix).await;
}

async fn compare_with(
    report: &mut Report,
    backend: &str,
    dlock: Contender,
    prefix: &str,
    peers: Vec<(Role, Contender)>,
) {
    let (roles, mut contenders): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
    contenders.insert(0, dlock);
    let names: Vec<_> = contenders[1..].iter().map(|peer| peer.name.clone()).collect();
    let mut add =
        |measure: &str, better, figures: Vec<Samples>, target: &dyn Fn(Role) -> Target| {
            let row = || Row::new(measure, backend, better, figures[0].clone());
            for ((name, role), figure) in names.iter().zip(&roles).zip(&figures[1..]) {
                let target = if *role == Role::Reference { Target::None } else { target(*role) };
                report.add(row().against(name, figure.clone()).aiming_at(target));
            }
            if names.is_empty() {
                report.add(row());
            }
        };
    let each =
        |results: &[Rounds], figure: fn(&Rounds) -> Samples| results.iter().map(figure).collect();

    let results = race(&mut contenders, SEPARATE_KEYS, prefix).await;
    add(
        "Cycles a second: 64 clients on separate keys",
        Better::Higher,
        each(&results, Rounds::rate),
        &|_| Target::TimesPeer(2.0),
    );
    let results = race(&mut contenders, UNCONTENDED, prefix).await;
    add(
        "One uncontended cycle, in µs",
        Better::Lower,
        each(&results, Rounds::cycle_micros),
        &|_| Target::TimesPeer(0.8),
    );
    let results = race(&mut contenders, ONE_KEY, prefix).await;
    let if_fair = |role| if role == Role::Fair { Target::TimesPeer(2.0) } else { Target::None };
    add(
        "Cycles a second: 16 clients in 4 processes on one key",
        Better::Higher,
        each(&results, Rounds::rate),
        &if_fair,
    );
    add(
        "The p99 wait on that key, in ms",
        Better::Lower,
        each(&results, |r| r.wait_millis(0.99)),
        &|_| Target::TimesPeer(2.0),
    );
    let results = race(&mut contenders, PAIR, prefix).await;
    add(
        "The longest wait of two processes that take turns on one key, in ms",
        Better::Lower,
        each(&results, |r| r.wait_millis(1.0)),
        &|_| Target::None,
    );
}
