//! Beside the real redis-py.

use std::path::Path;
use std::process::Command;

use dlock::engine;
use futures::future::join_all;
use serde_json::json;
use tokio::time::timeout;

use crate::site::{LEASE, PATIENCE, Program, ROUNDS, Site, config};
use crate::support::{Cluster, Operator, Process, env, eventually, pods, unique};

struct RedisPy;

fn redis_py(arguments: &[&str]) -> Process {
    let mut command = Command::new("test-python");
    command.arg(env::repository_path("tests/compat/redis_py.py")).arg(env::redis_url());
    command.args(arguments);
    Process::spawn("redis-py", command)
}

impl Program for RedisPy {
    type Holder = Process;

    async fn count(&self, name: &str, counter: &Path) {
        let process = redis_py(&[name, counter.to_str().unwrap(), &ROUNDS.to_string()]);
        assert!(process.wait(PATIENCE).await.success());
    }

    async fn hold(&self, name: &str) -> Process {
        let process = redis_py(&[name]);
        process.wait_for_output("holding", PATIENCE).await;
        process
    }

    async fn remove(&self, name: &str) {
        let mut command = Command::new("redis-cli");
        command.args(["-u", &env::redis_url(), "DEL", name]);
        Process::spawn("redis-cli", command).wait_for_output("1", PATIENCE).await;
    }
}

#[tokio::test]
async fn shares_locks_with_redis_py() {
    Site::new(&env::redis_url(), "SetNX", None).await.shares_locks_with(&RedisPy).await;
}

#[tokio::test]
async fn callers_that_share_a_round_trip_each_get_their_own_answer() {
    let client = Site::new(&env::redis_url(), "SetNX", None).await.client;
    let names: Vec<_> = (0..40).map(|_| unique("together")).collect();
    let (taken, _theirs) =
        ([7, 23], [RedisPy.hold(&names[7]).await, RedisPy.hold(&names[23]).await]);
    let tries = names.iter().map(async |name| client.lock(name).try_acquire().await);
    for (index, tried) in join_all(tries).await.into_iter().enumerate() {
        let is_busy = matches!(tried, Err(dlock::Error::NotAcquired(_)));
        assert_eq!((is_busy, tried.is_err()), (taken.contains(&index), is_busy), "caller {index}");
    }
}

#[tokio::test]
async fn what_does_not_fit_is_refused_by_name() {
    for (url, kind, table, cause) in [
        (env::redis_url(), "ShedLock", None, "ShedLock does not work on Redis"),
        (env::postgres_url(), "Curator", None, "Curator does not work on PostgreSQL"),
        (env::redis_url(), "SetNX", Some("lock"), "a table needs"),
        (env::mysql_url(), "LockTable", Some("lock?zone=CST"), "has a zone that is not like"),
    ] {
        let error = engine::connect(&config(&url, kind, table)).await.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let client = Site::new(&env::redis_url(), "SetNX", None).await.client;
    for lock in [client.lock(&unique("many")).shared(), client.lock(&unique("many")).permits(2)] {
        assert!(lock.try_acquire().await.unwrap_err().to_string().contains("has one owner"));
    }
}

#[tokio::test]
async fn a_holder_resource_waits_outlives_its_reconciler_and_is_told_of_a_loss() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (backend, key) = (unique("set-nx"), unique("deploy"));
    let spec = json!({"url": env::redis_url(), "keyScope": "Shared", "compatibility": "SetNX"});
    operator.apply_backend(&backend, spec).await;
    let theirs = RedisPy.hold(&key).await;
    let spec = json!({
        "key": key, "holder": "me", "holdFor": "10m", "leaseDuration": "6s",
        "backendRef": {"name": backend},
    });
    operator.apply_lock("deploy", spec).await;
    let first = operator.start().await;
    let shows = async |words: &[&str]| {
        let path = r#"jsonpath={.status.conditions[?(@.type=="Acquired")]}"#;
        eventually("the condition", PATIENCE, async || {
            let shown =
                operator.namespace().kubectl(&["get", "dlock/deploy", "-o", path], "").await?;
            if words.iter().all(|word| shown.contains(word)) { Ok(()) } else { Err(shown) }
        })
        .await;
    };
    shows(&["Waiting", "held by SetNX ("]).await;
    let _second = operator.start().await;
    drop(theirs);
    shows(&[r#""status":"True""#]).await;

    first.kill();
    let mut theirs = std::pin::pin!(RedisPy.hold(&key));
    // Longer than the first reconciler's last extension lasts.
    assert!(timeout(LEASE * 5, &mut theirs).await.is_err(), "it got in beside dlock");
    shows(&[r#""status":"True""#]).await;

    RedisPy.remove(&key).await;
    let _theirs = theirs.await;
    shows(&[r#""status":"False""#, "Lost", "without checking the owner"]).await;
}

#[tokio::test]
async fn a_pod_is_elected_only_while_it_has_the_foreign_lock() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let (backend, key, namespace) = (unique("set-nx"), unique("web"), operator.namespace());
    let spec = json!({"url": env::redis_url(), "keyScope": "Shared", "compatibility": "SetNX"});
    operator.apply_backend(&backend, spec).await;
    let theirs = RedisPy.hold(&key).await;
    pods::start(namespace, "web-1", &[("app", "web")]).await;
    let spec = json!({
        "key": key, "podSelector": {"matchLabels": {"app": "web"}}, "leaseDuration": "6s",
        "backendRef": {"name": backend},
    });
    operator.apply_lock("web", spec).await;
    let _replica = operator.start().await;
    let is_marked = async || pods::get(namespace, "web-1").await.metadata.labels.unwrap().len() > 1;
    eventually("the foreign holder to be named", PATIENCE, async || {
        let status = ["get", "dlock/web", "-o", "jsonpath={.status}"];
        let shown = namespace.kubectl(&status, "").await?;
        if shown.contains("SetNX (") && shown.contains(r#""waiters":1"#) {
            Ok(())
        } else {
            Err(shown)
        }
    })
    .await;
    assert!(!is_marked().await);
    drop(theirs);
    eventually("the pod to be marked", PATIENCE, async || is_marked().await).await;

    let mut theirs = std::pin::pin!(RedisPy.hold(&key));
    assert!(timeout(LEASE, &mut theirs).await.is_err(), "it got in beside dlock");
    RedisPy.remove(&key).await;
    let theirs = theirs.await;
    eventually("the pod to be unmarked", PATIENCE, async || !is_marked().await).await;
    drop(theirs);
    eventually("the pod to be marked again", PATIENCE, async || is_marked().await).await;
}
