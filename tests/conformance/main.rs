//! The conformance suite of `src/conformance`, on each backend's real server.

#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;

use dlock::conformance::Fixture;
use dlock::store::{self, Config, Store};
use support::{Cluster, env};

fn at(url: &str, open: fn(&Config) -> dlock::Result<Arc<dyn Store>>) -> Fixture {
    let config = Config::new(url.parse().unwrap());
    Fixture::new(move || open(&config).unwrap())
}

async fn leases() -> Fixture {
    let (cluster, config) = (Cluster::shared().await, Config::new("kubernetes".parse().unwrap()));
    let (namespace, cluster) = (cluster.namespace("conformance").await, cluster.config());
    Fixture::new(move || store::kubernetes::open(&config, cluster.clone()).unwrap())
        .in_namespace(namespace.name())
}

macro_rules! conforms {
    ($backend:ident, $fixture:expr) => {
        mod $backend {
            use super::*;

            dlock::conformance_tests!($fixture);
        }
    };
}

conforms!(kubernetes, leases().await);
conforms!(postgres, at(&env::postgres_url(), store::postgres::open));
conforms!(pgbouncer, at(&env::pgbouncer_url(), store::postgres::open));
conforms!(mysql, at(&env::mysql_url(), store::mysql::open));
conforms!(mariadb, at(&env::mariadb_url(), store::mysql::open));
conforms!(redis, at(&env::redis_url(), store::redis::open));
conforms!(valkey, at(&env::valkey_url(), store::redis::open));
conforms!(zookeeper, at(&env::zookeeper_url(), store::zookeeper::open));
