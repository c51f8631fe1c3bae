//! What the released binary stored carries over, and it never holds beside the new one.

use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::Version::{New, Released};
use crate::journal::Journal;
use crate::locks::Locks;
use crate::replica::Replica;
use crate::storage::{Storage, key};
use crate::support::{Cluster, Namespace, Operator, Process, Store, eventually, unique};
use crate::{PATIENCE, Version};

const LEASE: Duration = Duration::from_secs(5);
const UNUSABLE: i32 = 69;
const LOST: i32 = 76;

macro_rules! on_each_store {
    ($($module:ident: $store:ident),*) => {$(
        mod $module {
            use super::*;

            #[tokio::test]
            async fn what_was_stored_carries_over() {
                carry_over(Store::$store).await;
            }

            #[tokio::test]
            async fn a_released_command_is_waited_for_and_then_refused() {
                released_first(Store::$store).await;
            }

            #[tokio::test]
            async fn a_released_command_is_refused_where_a_new_one_came_first() {
                new_first(Store::$store).await;
            }
        }
    )*};
}

on_each_store!(
    kubernetes: Kubernetes, postgres: Postgres, mysql: MySql, redis: Redis, zookeeper: ZooKeeper
);

async fn start_operator(version: Version, namespace: &Namespace) -> Replica {
    let name = namespace.name();
    Replica::start(version, namespace, |command| {
        command.arg("operator").env("DLOCK_NAMESPACE", name).env("DLOCK_WATCH_NAMESPACE", name);
        command.env("DLOCK_BACKEND_SELECTOR", format!("test.dlock.dev/operator={name}"));
    })
    .await
}

/// Runs to the end, and gives the exit status and what was printed as output and as errors.
async fn finish(command: Command) -> (Option<i32>, String, String) {
    let process = Process::spawn("dlock run", command);
    (process.wait(PATIENCE).await.code(), process.stdout(), process.stderr())
}

async fn carry_over(store: Store) {
    let (cluster, storage) = (Cluster::shared().await, Storage::new(store).await);
    storage.prepare(Released).await;
    let operator = Operator::install(&cluster).await;
    let (namespace, backend) = (operator.namespace(), unique("upgraded"));
    let locks = Locks { namespace, backend: (store != Store::Kubernetes).then_some(&backend) };
    if let Some(backend) = locks.backend {
        operator.apply_backend(backend, json!({"url": storage.url})).await;
    }
    let released = start_operator(Released, namespace).await;
    let held = locks.hold().await;

    let run = async |version, flags: &[&str]| {
        let mut run = storage.run(version, namespace);
        run.args(flags).args(["--", "printenv", "DLOCK_FENCING_TOKEN"]);
        let (code, output, errors) = finish(run).await;
        assert_eq!(code, Some(0), "{errors}");
        output.trim().parse::<u64>().ok()
    };
    let nightly = ["--at-least", "1h", "nightly"];
    assert!(run(Released, &nightly).await.is_some());
    let last_token = run(Released, &["free"]).await.unwrap();

    let (journal, names, mut queue) = (Journal::new(), ["holder", "z-next", "a-last"], Vec::new());
    for name in names {
        let mut run = storage.run(Released, namespace);
        run.arg("--lease=30s");
        let process = Process::spawn(name, journal.work(run, "queue", name));
        match queue.is_empty() {
            true => drop(journal.token_of(name).await),
            false => process.wait_for_output("held by holder", PATIENCE).await,
        }
        queue.push(process);
    }
    // Frozen, they cannot leave the queue when they find that they are refused.
    queue.iter().for_each(Process::freeze_tree);
    released.terminate();
    released.ended().await;

    let _new = start_operator(New, namespace).await;
    let new = storage.connect(&cluster).await;
    let record = new.inspect(&key(namespace, "queue")).await.unwrap();
    let stored: Vec<_> = record.claims.iter().map(|c| (&*c.request.holder, c.token())).collect();
    let token = journal.token_of("holder").await;
    assert_eq!(stored, [(names[0], Some(token)), (names[1], None), (names[2], None)]);
    assert_eq!(run(New, &nightly).await, None, "the finished run was repeated");
    assert!(run(New, &["free"]).await > Some(last_token));
    eventually("holdFor to be stored", PATIENCE, async || {
        let record = new.inspect(&key(namespace, "production")).await.unwrap();
        record.claims.iter().all(|claim| claim.request.hold_for >= Some(Duration::from_secs(3600)))
    })
    .await;
    locks.hand_on(&held).await;
}

/// Commands of both releases that want one lock.
struct Contest {
    storage: Storage,
    namespace: Namespace,
    journal: Journal,
}

impl Contest {
    async fn new(store: Store, first: Version) -> Self {
        let storage = Storage::new(store).await;
        storage.prepare(first).await;
        let namespace = Cluster::shared().await.namespace("upgrade").await;
        Self { storage, namespace, journal: Journal::new() }
    }

    fn start(&self, version: Version, holder: &str) -> Process {
        let mut run = self.storage.run(version, &self.namespace);
        run.arg(format!("--lease={}s", LEASE.as_secs()));
        Process::spawn(holder, self.journal.work(run, "job", holder))
    }

    async fn expect_refusal(&self) {
        let late = self.start(Released, "late");
        assert_eq!(late.wait(PATIENCE).await.code(), Some(UNUSABLE));
        let cause = match self.storage.store {
            Store::Kubernetes | Store::ZooKeeper => "newer",
            Store::Postgres | Store::MySql => "this release uses version 1: upgrade dlock",
            Store::Redis => "has format 2, and this release reads format 1",
        };
        assert!(late.stderr().contains(cause), "{}", late.stderr());
    }

    async fn expect_success(&self, process: &Process, holder: &str) {
        self.journal.finish(holder);
        assert!(process.wait(PATIENCE).await.success());
    }
}

async fn released_first(store: Store) {
    let contest = Contest::new(store, Released).await;
    let journal = &contest.journal;
    let released = contest.start(Released, "released");
    journal.token_of("released").await;
    let new = contest.start(New, "new");
    new.wait_for_output("held by released", PATIENCE).await;
    // The released command either is stopped before its lease ends, or goes on holding.
    tokio::time::sleep(LEASE * 3 / 2).await;
    journal.finish("released");
    assert!(matches!(released.wait(PATIENCE).await.code(), Some(0 | LOST)));
    journal.token_of("new").await;
    contest.expect_refusal().await;
    contest.expect_success(&new, "new").await;
    assert_eq!(journal.holders(), ["released", "new"]);
}

async fn new_first(store: Store) {
    let contest = Contest::new(store, New).await;
    let new = contest.start(New, "new");
    contest.journal.token_of("new").await;
    contest.expect_refusal().await;
    contest.expect_success(&new, "new").await;
    assert_eq!(contest.journal.holders(), ["new"]);
}
