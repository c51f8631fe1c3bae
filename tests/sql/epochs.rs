//! Pauses, with the marker made to look as it does after a failover.

use std::time::{Duration, Instant};

use dlock::store::{Change, Outcome};

use crate::database::Database;
use crate::process::{PATIENCE, Process, config, grant, swap, written};
use crate::support::{Kind, eventually};

const LIMIT: Duration = Duration::from_secs(4);
const LOWERED: Duration = Duration::from_secs(1);

pub async fn a_pause_refuses_only_grants_and_covers_a_lowered_limit(kind: Kind) {
    let database = Database::create(kind).await;
    let process = Process::with(&config(&database.url, Some(LIMIT)));
    let old = process.write(grant("held")).await;
    assert_eq!(old.max_lease, LIMIT);
    Process::with(&config(&database.url, Some(LOWERED))).health().await;
    assert_eq!(Process::new(&database.url).store.max_lease().await, Ok(LOWERED));

    let failed_over = Instant::now();
    database.sql("UPDATE dlock_state SET server = 'another', revision = 1").await;
    let newcomer = Process::new(&database.url);
    let outcomes =
        newcomer.exchange(&[grant("new"), swap("held", Some(old.version), Some("on"))]).await;
    assert!(matches!(outcomes[0], Outcome::Paused(_)), "{outcomes:?}");
    let renewed = written(&outcomes[1]);
    assert!(old.version < renewed.epoch_start && renewed.epoch_start <= renewed.version);

    eventually("the pause's end", PATIENCE, async || newcomer.health().await.paused_for.is_none())
        .await;
    assert!(failed_over.elapsed() >= LIMIT);
    // It never saw the pause, and need not sit through it.
    let new = process.write(grant("new")).await;
    assert_eq!((new.epoch_start, new.max_lease), (renewed.epoch_start, LOWERED));
    process.hears(|change| matches!(change, Change::Resync)).await;
    database.remove().await;
}

pub async fn storage_that_was_lost_is_not_taken_for_new(kind: Kind) {
    let database = Database::create(kind).await;
    let process = Process::new(&database.url);
    let old = process.write(grant("a")).await;
    let storage_id = process.health().await.storage_id;
    database.sql("DROP TABLE dlock_records, dlock_state").await;
    assert!(matches!(process.step(grant("a")).await, Outcome::Paused(_)));
    assert!(process.write(swap("a", None, Some("waiting"))).await.version > old.version);
    assert_eq!(process.health().await.storage_id, storage_id);
    database.remove().await;
}

pub async fn a_truncated_counter_is_lifted_again(kind: Kind) {
    let database = Database::create(kind).await;
    let process = Process::new(&database.url);
    let old = process.write(grant("a")).await;
    database.sql("TRUNCATE dlock_versions").await;
    assert!(matches!(process.step(grant("b")).await, Outcome::Current(_)));
    assert!(process.write(swap("c", None, Some("waiting"))).await.version > old.version);
    database.remove().await;
}
