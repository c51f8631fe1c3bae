//! Compare-and-swap.

use std::cell::Cell;
use std::time::Duration;

use dlock::store::{Outcome, Step};
use futures::TryStreamExt;
use futures::future::join_all;
use tokio::time::timeout;

use crate::database::Database;
use crate::process::{PATIENCE, Process, found, read, swap, written};
use crate::support::{Direction, Kind, Proxy, eventually};

const ABSENT: Outcome = Outcome::Current(None);

pub async fn each_step_of_a_batch_has_its_own_outcome(kind: Kind) {
    let database = Database::create(kind).await;
    let process = Process::new(&database.url);
    // Alone, a step takes another path than in a batch.
    for (batch, prefix) in [(1, "'\\\"{".repeat(199)), (usize::MAX, "锁".into())] {
        let names =
            ["a", "A", "á", "a ", "b", "c", "d", "e", "f", "g"].map(|n| format!("{prefix}{n}"));
        let creates: Vec<_> = names[..6].iter().map(|name| swap(name, None, Some("old"))).collect();
        let old: Vec<_> =
            process.exchange(&creates).await.iter().map(|o| written(o).version).collect();
        let steps = [
            swap(&names[0], Some(old[0]), Some("new")),
            swap(&names[1], Some(old[1]), None),
            swap(&names[2], Some(old[2] - 1), Some("new")),
            swap(&names[3], Some(old[3] - 1), None),
            swap(&names[4], None, Some("new")),
            read(&names[5]),
            swap(&names[6], None, Some("new")),
            swap(&names[7], Some(old[0]), Some("new")),
            swap(&names[8], Some(old[0]), None),
            read(&names[9]),
        ];
        let mut outcomes = Vec::new();
        for steps in steps.chunks(batch) {
            outcomes.extend(process.exchange(steps).await);
        }
        let [updated, deleted, created] = [0, 1, 6].map(|step| written(&outcomes[step]).version);
        assert!(updated > old[0] && deleted > old[1] && created < 1 << 53);
        let unchanged: Vec<_> = old[2..].iter().map(|version| found(*version, "old")).collect();
        assert_eq!((&outcomes[2..6], &outcomes[7..]), (&unchanged[..], &[ABSENT; 3][..]));

        let after = process.exchange(&names.each_ref().map(|name| read(name))).await;
        let changed = [found(updated, "new"), ABSENT];
        assert_eq!(
            after,
            [&changed[..], &unchanged, &[found(created, "new")], &[ABSENT; 3]].concat()
        );
        assert!(process.write(swap(&names[1], None, Some("again"))).await.version > deleted);
    }
    database.remove().await;
}

pub async fn racing_creates_never_deadlock_and_versions_rise(kind: Kind) {
    let database = Database::create(kind).await;
    let (names, latest) = (["a", "b", "c"], [const { Cell::new(0) }; 3]);
    let contend = async |id: usize| {
        let process = Process::new(&database.url);
        // Batches of each size, with their keys in different orders.
        let keys: Vec<usize> = (0..=id % 3).map(|offset| (id / 2 + offset) % 3).collect();
        for _ in 0..40 {
            let creates: Vec<_> =
                keys.iter().map(|&k| swap(names[k], None, Some("mine"))).collect();
            let mut deletes: Vec<Step> = Vec::new();
            for (&k, outcome) in keys.iter().zip(process.exchange(&creates).await) {
                if let Outcome::Written(created) = outcome {
                    assert!(latest[k].replace(created.version) < created.version);
                    deletes.push(swap(names[k], Some(created.version), None));
                }
            }
            let deleted = process.exchange(&deletes).await;
            assert!(deleted.iter().all(|outcome| matches!(outcome, Outcome::Written(_))));
        }
    };
    join_all((0..8).map(contend)).await;
    assert!(latest.iter().all(|version| version.get() > 0));
    assert_eq!(database.sql("SELECT 1 FROM dlock_records").await, 0);
    database.remove().await;
}

pub async fn big_records_and_long_listings_are_whole(kind: Kind) {
    let database = Database::create(kind).await;
    let process = Process::new(&database.url);
    let big = "x".repeat(process.store.shape().max_record_bytes * 11 / 10);
    let creates = ["big1", "big2"].map(|name| swap(name, None, Some(&big)));
    let version = written(&process.exchange(&creates).await[1]).version;
    assert!(process.step(swap("big2", None, Some("small"))).await == found(version, &big));

    let names: Vec<_> = (0..1000).map(|n| format!("a_%/{n:04}")).collect();
    for names in names.chunks(process.store.shape().max_batch) {
        process.exchange(&names.iter().map(|n| swap(n, None, Some("x"))).collect::<Vec<_>>()).await;
    }
    process.exchange(&["ab%/0", "A_%/0", "a_%0"].map(|name| swap(name, None, Some("x")))).await;
    let listed = process.store.list("a_%/").map_ok(|(key, _)| key.as_stored().to_owned());
    assert_eq!(listed.try_collect::<Vec<_>>().await.unwrap(), names);
    database.remove().await;
}

pub async fn a_stalled_client_holds_nobody_up(kind: Kind) {
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let (stalled, other) = (Process::new(&url), Process::new(&database.url));
    stalled.health().await;

    proxy.black_hole_one_way(Direction::ToClient);
    let steps = ["a", "b"].map(|name| swap(name, None, Some("stalled")));
    let mut exchange = stalled.store.exchange(0, &steps);
    assert!(timeout(Duration::from_millis(300), &mut exchange).await.is_err());
    let committed = async || match other.step(read("a")).await {
        Outcome::Current(stored) => stored,
        _ => None,
    };
    let stored = eventually("the stalled write", PATIENCE, committed).await;
    let version = other.write(swap("a", Some(stored.version), Some("other"))).await.version;

    drop(exchange);
    let connections = proxy.connections();
    proxy.heal();
    assert_eq!(stalled.step(read("a")).await, found(version, "other"));
    assert!(proxy.connections() > connections);
    database.remove().await;
}
