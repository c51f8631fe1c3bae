//! Refusing, by name, the servers that speak the protocol and cannot keep locks safely.

use crate::lock::{Error, Result};

/// Words in a server's description, and the name of a set-up that has several writable primaries.
const SEVERAL_PRIMARIES: [(&str, &str); 5] = [
    ("+galera", "Galera"),
    ("+multi-primary", "multi-primary Group Replication"),
    ("+bdr", "EDB Postgres Distributed"),
    ("+pgactive", "pgactive"),
    ("+spock", "pgEdge Spock"),
];

/// Words in a server's description, and the name of a product that only imitates the protocol.
const LOOK_ALIKES: [(&str, &str); 13] = [
    ("cockroachdb", "CockroachDB"),
    ("-yb-", "YugabyteDB"),
    ("redshift", "Redshift"),
    ("greenplum", "Greenplum"),
    ("cratedb", "CrateDB"),
    ("materialize", "Materialize"),
    ("risingwave", "RisingWave"),
    ("tidb", "TiDB"),
    ("vitess", "Vitess"),
    ("oceanbase", "OceanBase"),
    ("singlestore", "SingleStore"),
    ("memsql", "SingleStore"),
    ("dolt", "Dolt"),
];

/// `description` is the server's version, followed by a word for any replication that it shows.
pub fn check(description: &str) -> Result<()> {
    let description = description.to_lowercase();
    let find = |list: &[(&str, &'static str)]| {
        list.iter().find(|(word, _)| description.contains(word)).map(|(_, name)| *name)
    };
    if let Some(name) = find(&SEVERAL_PRIMARIES) {
        return Err(Error::refused(format!(
            "{name} is not supported: several of its servers take writes, so two could grant the \
             same lock; use a database with one primary, or another backend"
        )));
    }
    find(&LOOK_ALIKES).map_or(Ok(()), |name| {
        Err(Error::refused(format!(
            "{name} is not supported: dlock relies on the locks, counters and failover of \
             PostgreSQL, MySQL or MariaDB itself; use one of those, or another backend"
        )))
    })
}
