//! What only PostgreSQL has.

use dlock::store::{Change, Step, Write};

use crate::database::Database;
use crate::process::{PATIENCE, Process, grant, key, write};
use crate::support::{Kind, eventually};

pub async fn a_waiting_process_learns_of_writes(kind: Kind) {
    let database = Database::create(kind).await;
    let (waiter, writer) = (Process::new(&database.url), Process::new(&database.url));
    let touched = |change: &Change| matches!(change, Change::Touched(k) if *k == key("a"));
    let announce = async |expected, value| {
        let step = Step::Write(Write { notify: true, ..write("a", expected, value) });
        writer.write(step).await.version
    };
    waiter.health().await;
    waiter.store.set_interest(&key("a"), true);
    waiter.hears(touched).await;
    if kind == Kind::Pgbouncer {
        // Nothing gets through the pooler, so it goes on polling.
        announce(None, Some("first")).await;
        waiter.hears(touched).await;
        waiter.hears(touched).await;
        return database.remove().await;
    }

    let listeners = "FROM pg_stat_activity WHERE datname = current_database() \
                     AND query ~ '^LISTEN \"dlock_[0-9a-f]{32}' AND state = 'idle'";
    for _connection in 0..2 {
        let listens = async || database.sql(&format!("SELECT {listeners}")).await == 1;
        eventually("the listener", PATIENCE, listens).await;
        let version = announce(None, Some("first")).await;
        waiter
            .hears(|c| matches!(c, Change::Written(_, v, Some(r)) if *v == version && r == "first"))
            .await;
        let too_long = "x".repeat(8000);
        let version = writer
            .write(Step::Write(Write {
                notify: true,
                ..write("a", Some(version), Some(&too_long))
            }))
            .await
            .version;
        waiter.hears(touched).await;
        announce(Some(version), None).await;
        waiter.hears(|change| matches!(change, Change::Written(_, _, None))).await;
        database.sql(&format!("SELECT pg_terminate_backend(pid, 30000) {listeners}")).await;
    }
    database.remove().await;
}

pub async fn each_schema_has_its_own_locks(kind: Kind) {
    let database = Database::create(kind).await;
    database.sql(r#"CREATE SCHEMA locks; CREATE SCHEMA "It's""#).await;
    for (parameter, schema) in
        [("locks", "locks"), ("%22It's%22", r#""It's""#), ("public", "public")]
    {
        let process = Process::new(&format!("jdbc:{}?currentSchema={parameter}", database.url));
        process.write(grant("a")).await;
        assert_eq!(database.sql(&format!("SELECT FROM {schema}.dlock_records")).await, 1);
    }
    let refusal = Process::new(&format!("{}?currentSchema=absent", database.url)).refusal().await;
    assert!(refusal.contains("schema"), "{refusal}");
    database.remove().await;
}
