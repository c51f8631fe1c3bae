//! Making the tables.

use std::time::Duration;

use dlock::Error;
use dlock::store::{Outcome, mysql, postgres};
use futures::future::join_all;
use tokio::time::timeout;

use crate::database::{Database, is_postgres};
use crate::process::{PATIENCE, Process, grant, read, swap};
use crate::support::{Kind, Proxy, eventually, try_sql};

pub async fn first_uses_may_race(kind: Kind) {
    let database = Database::create(kind).await;
    let first_use = async |_| {
        let process = Process::new(&database.url);
        (process.step(grant("a")).await, process.health().await)
    };
    let results = join_all((0..8).map(first_use)).await;
    let winners = results.iter().filter(|(outcome, _)| matches!(outcome, Outcome::Written(_)));
    assert_eq!(winners.count(), 1);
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

    if is_postgres(kind) {
        database.sql(postgres::SCHEMA).await;
        let comments = postgres::SCHEMA.lines().filter_map(|line| line.strip_prefix("--   "));
        let grants: String = comments.filter(|line| line.starts_with("GRANT")).collect();
        database.sql(&grants.replace("the_user", user)).await;
    } else {
        database.sql(mysql::SCHEMA).await;
    }
    let version = process.write(grant("a")).await.version;
    let outcomes = process.exchange(&[swap("a", Some(version), None), grant("b")]).await;
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Outcome::Written(_))));

    let before = process.health().await;
    Process::new(&database.url).store.init().await.unwrap();
    assert_eq!(process.health().await, before);
    database.remove().await;
}

pub async fn a_newer_schema_is_refused(kind: Kind) {
    let database = Database::create(kind).await;
    let running = [Process::new(&database.url), Process::new(&database.url)];
    join_all(running.iter().map(Process::health)).await;
    database.sql("UPDATE dlock_state SET schema_version = 2").await;
    for (process, step) in running.iter().zip([grant("a"), read("a")]) {
        let error = process.store.exchange(0, &[step]).await.unwrap_err();
        assert!(matches!(&error, Error::Corrupt(why) if why.contains("version 2")), "{error:?}");
    }
    assert_eq!(database.sql("SELECT 1 FROM dlock_records").await, 0);
    database.remove().await;
}

pub async fn preparing_outlasts_an_exchange_that_is_dropped(kind: Kind) {
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let process = Process::new(&url);
    proxy.black_hole();
    let steps = [grant("a")];
    assert!(timeout(Duration::from_millis(250), process.store.exchange(0, &steps)).await.is_err());
    proxy.heal();
    let select = "SELECT 1 FROM dlock_state WHERE storage_id <> ''";
    let prepared =
        async || try_sql(&database.direct_url(), select).await.is_ok_and(|rows| rows == 1);
    eventually("the tables", PATIENCE, prepared).await;
    process.write(grant("a")).await;
    database.remove().await;
}
