//! Acquire-and-release cycles through each library.

mod comparison;
pub mod compat;
pub mod contender;
mod distance;
mod features;
pub mod java;
pub mod python;
mod recipes;
pub mod worker;

use self::comparison::{Comparison, Role};
use self::contender::{Contender, Load};
use crate::report::Report;
use crate::support::{Cluster, env, unique};

pub const SEPARATE_KEYS: Load = Load { processes: 1, clients: 64, one_key: false };
pub const ONE_KEY: Load = Load { processes: 4, clients: 4, one_key: true };
pub const UNCONTENDED: Load = Load { processes: 1, clients: 1, one_key: false };

/// Makes the peers for the server that a URL names.
type Peers<'a> = &'a dyn Fn(&str) -> Vec<(Role, Contender)>;

pub async fn redis(report: &mut Report) {
    let peers = |url: &str| {
        vec![
            (Role::Unfair, Contender::rust("SET NX PX", "set-nx", url)),
            (Role::Unfair, Contender::python("redis-py", "redis_py.py", &[url])),
        ]
    };
    compare(report, "Redis", &env::redis_url(), 2.0, &peers).await;
}

pub async fn postgres(report: &mut Report) {
    compare(report, "PostgreSQL", &env::postgres_url(), 5.0, &|url| sql("postgres", url)).await;
}

pub async fn mysql(report: &mut Report) {
    compare(report, "MySQL", &env::mysql_url(), 4.0, &|url| sql("mysql", url)).await;
}

fn sql(dialect: &str, url: &str) -> Vec<(Role, Contender)> {
    vec![
        (Role::Unfair, Contender::rust("lock table", &format!("{dialect}-table"), url)),
        (Role::Reference, Contender::rust("advisory lock", &format!("{dialect}-advisory"), url)),
    ]
}

pub async fn zookeeper(report: &mut Report) {
    let url = env::zookeeper_url();
    let in_rust =
        |url: &str| (Role::Fair, Contender::rust("zookeeper-client", "zookeeper-client", url));
    let peers =
        |url: &str| vec![in_rust(url), (Role::Fair, Contender::java("Curator", "curator", url))];
    compare(report, "ZooKeeper", &url, 2.5, &peers).await;
    // That peer cannot wait for its release, so here dlock does not either.
    let dropping = Contender::rust("dlock", "dlock-dropping", &url);
    let backend = "ZooKeeper, guard dropped";
    let mut comparison =
        Comparison::new(report, backend, &unique("bench"), dropping, vec![in_rust(&url)]);
    comparison.on_loopback(2.5).await;
}

pub async fn kubernetes(report: &mut Report) {
    let (backend, url) = ("Kubernetes", "kubernetes");
    let namespace = Cluster::shared().await.namespace("bench").await;
    let dlock = Contender::rust("dlock", "dlock", url);
    let peers = vec![(Role::Reference, Contender::etcd("etcd's Go mutex"))];
    Comparison::new(report, backend, namespace.name(), dlock, peers).on_loopback(1.0).await;
    features::run(report, backend, url, namespace.name()).await;
}

/// `lead` is the target on separate keys: how many times a peer's cycles dlock should make.
async fn compare(report: &mut Report, backend: &str, url: &str, lead: f64, peers: Peers<'_>) {
    let (prefix, far) = (unique("bench"), distance::relay_to(url));
    let dlock = |url| Contender::rust("dlock", "dlock", url);
    Comparison::new(report, backend, &prefix, dlock(url), peers(url)).on_loopback(lead).await;
    Comparison::new(report, backend, &prefix, dlock(&far), peers(&far)).at_a_distance(lead).await;
    features::run(report, backend, url, &prefix).await;
}
