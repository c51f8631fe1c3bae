//! Acquire-and-release cycles through each library.

pub mod contender;
mod recipes;
pub mod worker;

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};

use self::contender::{Contender, Load, Rounds, race};
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, env, unique};

pub const SEPARATE_KEYS: Load = Load { processes: 1, clients: 64, one_key: false };
pub const ONE_KEY: Load = Load { processes: 4, clients: 4, one_key: true };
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
        (Role::Unfair, Contender::python("redis-py", "redis_py.py", &url)),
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
    let peers = vec![
        (Role::Fair, Contender::rust("zookeeper-client", "zookeeper-client", &url)),
        (Role::Fair, Contender::curator(&url)),
    ];
    compare(report, "ZooKeeper", &url, &unique("bench"), peers).await;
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
    let (roles, mut contenders): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
    contenders.insert(0, Contender::rust("dlock", "dlock", url));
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
    add(
        "The longest wait on that key, in ms",
        Better::Lower,
        each(&results, |r| r.wait_millis(1.0)),
        &|_| Target::None,
    );

    contenders.truncate(1);
    long_queue(report, backend, &mut contenders, prefix).await;
    features(report, backend, url, prefix).await;
}

async fn long_queue(report: &mut Report, backend: &str, dlock: &mut [Contender], prefix: &str) {
    let waiters = |count: usize| Load { processes: 2, clients: count / 2, one_key: true };
    let few = race(dlock, waiters(10), prefix).await[0].cycle_micros();
    let many = race(dlock, waiters(1000), prefix).await[0].cycle_micros();
    let row = Row::new(
        "A handover with 1,000 waiters in 2 processes, in µs",
        backend,
        Better::Lower,
        many,
    );
    report.add(row.against("dlock with 10", few).aiming_at(Target::TimesPeer(1.0 / 3.0)));
}

async fn features(report: &mut Report, backend: &str, url: &str, prefix: &str) {
    for (recipe, load, measure) in [
        ("dlock-semaphore", ONE_KEY, "Cycles a second: 16 clients on a semaphore of 4"),
        ("dlock-shared", ONE_KEY, "Cycles a second: 16 shared clients on one key"),
    ] {
        let rate = race(&mut [Contender::rust("dlock", recipe, url)], load, prefix).await[0].rate();
        report.add(Row::new(measure, backend, Better::Higher, rate));
    }
    // Each held tag costs a write every ten seconds, which bounds how many an API server can keep.
    let sizes: &[usize] = if url == "kubernetes" { &[1_000] } else { &[10_000, 100_000] };
    for &tags in sizes {
        let row = Row::new(
            "Cycles a second: many tags held at once",
            &format!("{backend}, {tags} tags"),
            Better::Higher,
            many_tags(url, prefix, tags).await,
        );
        report.add(row);
    }
}

async fn many_tags(url: &str, prefix: &str, tags: usize) -> Samples {
    const AT_ONCE: usize = 256;
    let client = dlock::Client::connect(url).await.unwrap().in_namespace(prefix);
    let started = Instant::now();
    let lock =
        |tag: usize| client.lock("orders").tag(&tag.to_string()).lease(Duration::from_secs(30));
    let guards: Vec<_> = stream::iter(0..tags)
        .map(|tag| lock(tag).acquire())
        .buffer_unordered(AT_ONCE)
        .collect()
        .await;
    let release = async |guard: dlock::Result<dlock::Guard>| {
        let guard = guard.unwrap();
        assert!(guard.is_held(), "a tag was lost");
        guard.release().await.unwrap();
    };
    stream::iter(guards).for_each_concurrent(AT_ONCE, release).await;
    let rate = tags as f64 / started.elapsed().as_secs_f64();
    client.flush().await;
    Samples(vec![rate])
}
