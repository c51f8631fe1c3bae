//! Cycles that also take another program's lock, beside the same cycles without.

use sqlx::{Connection, MySqlConnection, PgConnection};

use super::contender::{Contender, race};
use super::{SEPARATE_KEYS, UNCONTENDED};
use crate::report::{Better, Report, Row, Target};
use crate::support::{Cluster, Store, unique};

const TABLE: &str = "CREATE TABLE IF NOT EXISTS bench_shedlock (name varchar(64) PRIMARY KEY, \
    lock_until timestamp(3) NOT NULL, locked_at timestamp(3) NOT NULL, \
    locked_by varchar(255) NOT NULL)";

pub async fn run(report: &mut Report) {
    let mut postgres = PgConnection::connect(&Store::Postgres.url()).await.unwrap();
    sqlx::query(TABLE).execute(&mut postgres).await.unwrap();
    let mut mysql = MySqlConnection::connect(&Store::MySql.url()).await.unwrap();
    sqlx::query(TABLE).execute(&mut mysql).await.unwrap();
    let namespace = Cluster::shared().await.namespace("bench").await;
    for (store, kind, table) in [
        (Store::Kubernetes, "ClientGo", ""),
        (Store::Postgres, "ShedLock", "bench_shedlock?zone=UTC"),
        (Store::MySql, "ShedLock", "bench_shedlock?zone=UTC"),
        (Store::Redis, "SetNX", ""),
        (Store::ZooKeeper, "Curator", ""),
    ] {
        // A ZooKeeper root is used either with Curator or without.
        let root = if store == Store::ZooKeeper { unique("-curator") } else { String::new() };
        let recipe = format!("dlock-compat:{kind}:{table}");
        let mut contenders = [
            Contender::rust(kind, &recipe, &(store.url() + &root)),
            Contender::rust("dlock alone", "dlock", &store.url()),
        ];
        for (load, shape) in [(SEPARATE_KEYS, "64 clients"), (UNCONTENDED, "one client")] {
            let results = race(&mut contenders, load, namespace.name()).await;
            let measure = format!("Cycles a second with compatibility: {shape}");
            let backend = format!("{}, {kind}", crate::label(store));
            let row = Row::new(&measure, &backend, Better::Higher, results[0].rate());
            let target = if load.clients > 1 { Target::TimesPeer(0.5) } else { Target::None };
            report.add(row.against("dlock alone", results[1].rate()).aiming_at(target));
        }
    }
}
