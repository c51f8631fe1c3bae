//! Making the tables.

use std::time::Duration;

use dlock::Error;
use dlock::store::{Outcome, mysql, postgres};
use futures::future::join_all;
use itertools::Itertools;
use tokio::time::timeout;

use crate::database::{Database, is_postgres};
use crate::process::{PATIENCE, Process, append, read, remove, written};
use crate::support::{Direction, Kind, Proxy, eventually, try_sql};

pub async fn first_uses_may_race(kind: Kind) {
    const PROCESSES: u64 = 24;
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let first_use = async |_| {
        let process = Process::new(&url);
        (process.step(append("a", "mine")).await, process.health().await)
    };
    let results = join_all((0..PROCESSES).map(first_use)).await;
    let ahead = |(outcome, _): &(Outcome, _)| match outcome {
        Outcome::Written(_, Some(ahead)) => ahead.len() as u64,
        other => panic!("{other:?}"),
    };
    // Each joined with one write, over the connection that it also made the tables with.
    assert!(results.iter().map(ahead).sorted().eq(0..PROCESSES));
    assert_eq!(proxy.connections(), PROCESSES);
    let schema = if is_postgres(kind) { postgres::SCHEMA } else { mysql::SCHEMA };
    let sent = proxy.bytes(Direction::ToServer) / PROCESSES;
    assert!(sent < schema.len() as u64 + 16 * 1024, "each sent {sent} bytes, and so tried often");
    for (_, health) in &results {
        assert_eq!((health, health.paused_for), (&results[0].1, None));
        assert_eq!(health.warnings, [""; 0]);
    }
    database.remove().await;
}

pub async fn a_user_who_may_not_create_tables_uses_the_printed_schema(kind: Kind) {
    let database = Database::create(kind).await;
    let (user, rows) = (&database.name, "SELECT, INSERT, UPDATE, DELETE");
    if !is_postgres(kind) {
        database.sql(&format!("GRANT {rows} ON {user}.* TO {user}")).await;
    }
    let process = Process::new(&database.user_url());
    let refusal = process.refusal().await;
    assert!(refusal.contains("dlock init"), "{refusal}");

    database.sql(if is_postgres(kind) { postgres::SCHEMA } else { mysql::SCHEMA }).await;
    database.grant_rows().await;
    let id = process.write(append("a", "held")).await;
    let outcomes = process.exchange(&[remove("a", &id), append("b", "held")]).await;
    assert!(outcomes[0] == Outcome::Removed && written(&outcomes[1]).position > id.position);

    let before = process.health().await;
    Process::new(&database.url).store.init().await.unwrap();
    assert_eq!(process.health().await, before);
    database.remove().await;
}

pub async fn a_newer_schema_is_refused(kind: Kind) {
    let database = Database::create(kind).await;
    let running = [Process::new(&database.url), Process::new(&database.url)];
    join_all(running.iter().map(Process::health)).await;
    database.sql("UPDATE dlock_state SET schema_version = 3").await;
    for (process, step) in running.iter().zip([append("a", "held"), read("a")]) {
        let error = process.store.exchange(0, &[step]).await.unwrap_err();
        assert!(matches!(&error, Error::Corrupt(why) if why.contains("version 3")), "{error:?}");
    }
    assert_eq!(database.sql("SELECT 1 FROM dlock_records").await, 0);
    database.remove().await;
}

pub async fn preparing_outlasts_an_exchange_that_is_dropped(kind: Kind) {
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let process = Process::new(&url);
    proxy.black_hole();
    let steps = [append("a", "held")];
    assert!(timeout(Duration::from_millis(250), process.store.exchange(0, &steps)).await.is_err());
    proxy.heal();
    let select = "SELECT 1 FROM dlock_state WHERE storage_id <> ''";
    let prepared =
        async || try_sql(&database.direct_url(), select).await.is_ok_and(|rows| rows == 1);
    eventually("the tables", PATIENCE, prepared).await;
    process.write(append("a", "held")).await;
    database.remove().await;
}
