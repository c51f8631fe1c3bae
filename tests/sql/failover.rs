//! Servers that crash, and replicas that take their place.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dlock::lock::{Key, Request, Standing, Token};
use dlock::store::{Backend, Outcome, Wait};
use dlock::{Error, engine};
use tokio::time::timeout;

use crate::database::{is_postgres, with_database};
use crate::process::{PATIENCE, Process, config, found, grant, key, read, swap};
use crate::support::{Kind, Pair, Proxy, Server, eventually, sql, unique};

const LEASE: Duration = Duration::from_secs(3);

/// A grant that nobody renews.
struct Held {
    request: Arc<Request>,
    token: Token,
    granted: Instant,
    valid_until: Instant,
}

async fn connect(url: &str) -> Arc<dyn Backend> {
    engine::connect(&config(url, Some(LEASE))).await.unwrap()
}

async fn hold(backend: &Arc<dyn Backend>, key: &Key) -> Held {
    let request = Arc::new(Request::new(&unique("claim"), "holder", LEASE));
    let granted = async || {
        let sent = Instant::now();
        match backend.claim(key, &request, Wait::ThenStay(LEASE)).await {
            Ok(Standing::Held(grant)) => Ok((grant.token, sent + grant.valid_for)),
            other => Err(other),
        }
    };
    let (token, valid_until) = eventually("a grant", PATIENCE, granted).await;
    Held { request, token, granted: Instant::now(), valid_until }
}

pub async fn a_lagging_replica_is_promoted_and_then_the_old_primary_returns(kind: Kind) {
    let mut pair = Pair::start(kind).await;
    sql(&pair.primary.url(), "CREATE DATABASE unseen").await;
    let (old, lock) = (connect(&pair.url()).await, key("lock"));
    let before = eventually("the primary", PATIENCE, async || old.health().await).await;
    assert!(before.warnings.concat().contains("deposed"), "{before:?}");
    pair.catch_up().await;

    pair.link.cut();
    let unseen = with_database(&pair.url(), "unseen");
    let unseen_version = Process::new(&unseen).write(grant("a")).await.version;
    let first = hold(&old, &lock).await;
    pair.primary.kill();
    pair.promote().await;

    // A newcomer has only the replica's word for what happened.
    let promoted = Instant::now();
    let new = connect(&pair.url()).await;
    let second = hold(&new, &lock).await;
    assert!(second.granted >= first.valid_until.max(promoted + LEASE));
    assert!(second.token > first.token);
    let renewed = async || match old.renew(&lock, &first.request.ticket, first.token, true).await {
        Err(Error::Unreachable(why)) => Err(why),
        answer => Ok(answer),
    };
    let answer = eventually("the old holder to find the new primary", PATIENCE, renewed).await;
    assert!(matches!(answer, Err(Error::Lost(_))), "{answer:?}");
    assert_eq!(new.health().await.unwrap().storage_id, before.storage_id);

    // The replica never saw dlock's tables in this database.
    let newcomer = Process::new(&unseen);
    assert!(matches!(newcomer.step(grant("a")).await, Outcome::Paused(_)));
    assert!(newcomer.write(swap("a", None, Some("waiting"))).await.version > unseen_version);

    // The old primary's marker still names the old primary.
    pair.replica.kill();
    drop(old);
    // Not after the restart: `new` may find the server, and begin the pause, before this test does.
    let returned = Instant::now();
    pair.primary.restart().await;
    assert!(Process::new(&pair.url()).health().await.paused_for.is_some());
    let third = hold(&new, &key("another")).await;
    assert!(third.granted >= returned + LEASE && third.token > second.token);
}

pub async fn a_deposed_primary_that_needs_its_replica_confirms_no_renewal(kind: Kind) {
    let pair = Pair::start(kind).await;
    pair.synchronise().await;
    let holder = Process::new(&pair.primary.url());
    let version = holder.write(grant("a")).await.version;
    assert_eq!(holder.health().await.warnings, [""; 0]);
    pair.catch_up().await;

    pair.link.cut();
    pair.promote().await;
    let renewal = [swap("a", Some(version), Some("renewed"))];
    let answer = timeout(LEASE, holder.store.exchange(0, &renewal)).await;
    assert!(!matches!(answer, Ok(Ok(_))), "{answer:?}");

    // On the new primary, a claim that survived can be renewed during the pause.
    let follower = Process::new(&pair.replica.url());
    assert!(follower.write(renewal[0].clone()).await.epoch_start > version);
    assert!(matches!(follower.step(grant("b")).await, Outcome::Paused(_)));
}

pub async fn a_crash_keeps_claims_and_pauses_only_if_commits_were_not_durable(kind: Kind) {
    let options: &[&str] = if is_postgres(kind) { &["--synchronous_commit=off"] } else { &[] };
    let mut server = Server::start(kind, options).await;
    let process = Process::new(&server.url());
    let held = process.write(grant("held")).await.version;
    let gone = process.write(grant("gone")).await.version;
    let deleted = process.write(swap("gone", Some(gone), None)).await.version;

    let careless =
        if is_postgres(kind) { "--fsync=off" } else { "--innodb-flush-log-at-trx-commit=2" };
    server.set_options(&[careless]);
    server.restart().await;
    assert_eq!(process.step(read("held")).await, found(held, "held"));
    assert!(process.write(grant("gone")).await.version > deleted);
    assert!(process.health().await.warnings.concat().contains("can lose commits"));

    // MySQL gives the time of its start in whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    server.restart().await;
    assert!(matches!(Process::new(&server.url()).step(grant("new")).await, Outcome::Paused(_)));
}

pub async fn a_process_does_not_take_its_leases_back_to_a_deposed_primary(kind: Kind) {
    let mut pair = Pair::start(kind).await;
    let version = Process::with(&config(&pair.url(), Some(LEASE))).write(grant("a")).await.version;
    pair.catch_up().await;
    pair.promote().await;
    let (name, url) = Proxy::for_url(&pair.replica.url());
    let holder = Process::new(&url);
    let renewed = Instant::now();
    let on_successor = holder.write(swap("a", Some(version), Some("renewed"))).await.version;

    name.retarget(pair.primary.address());
    pair.replica.kill();
    let on_deposed = holder.write(swap("a", Some(version), Some("renewed"))).await.version;
    assert!(renewed.elapsed() >= LEASE && on_deposed > on_successor);
}
