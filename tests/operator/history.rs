//! `dlock history`, the log of grants, and the reasons in Events.

use std::sync::Arc;
use std::time::Duration;

use dlock::client::Remote;
use dlock::history::lease::{self, StoredHistory};
use dlock::history::{History, HistoryId, MOST_ROWS};
use dlock::lock::{Request, WallTime};
use dlock::store::{Claims, Wait};
use dlock::{Client, Error, RemoteConfig};
use itertools::Itertools;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::{PATIENCE, SHORT_LEASE, Site, election, holder, slow_election, with};
use crate::support::{Replica, Store, eventually, pods};

/// Text that would clear a terminal, and then turn its writing around.
const HOSTILE: &str = "a\x1b[2J\u{202e}b\nc";

/// A program's way to the claim API of one replica.
struct Program {
    config: RemoteConfig,
    _files: TempDir,
}

impl Program {
    async fn new(site: &Site, replica: &Replica) -> Self {
        let files = TempDir::with_prefix("dlock-history-").unwrap();
        let (token_file, ca_file) = (files.path().join("token"), files.path().join("ca.crt"));
        let token = site.namespace().token("default", Some("dlock"), None).await;
        std::fs::write(&token_file, token).unwrap();
        std::fs::write(&ca_file, site.operator.ca().await).unwrap();
        let config = RemoteConfig { server: replica.url(), token_file, ca_file: Some(ca_file) };
        Self { config, _files: files }
    }

    fn client(&self) -> Client {
        Client::remote(self.config.clone()).unwrap()
    }

    /// Single requests, with nothing that renews.
    fn requests(&self) -> Remote {
        Remote::new(self.config.clone()).unwrap()
    }
}

/// Takes and releases the lock, and returns the token.
async fn cycle(client: &Client, lock: &str, holder: &str) -> u64 {
    let guard = client.lock(lock).holder(holder).acquire().await.unwrap();
    let token = guard.token();
    guard.release().await.unwrap();
    token
}

async fn history(site: &Site, lock: &str, flags: &[&str]) -> Value {
    let (code, output) = site.dlock(&[&["history", lock, "-o", "json"], flags].concat()).await;
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

async fn wait_history(site: &Site, lock: &str, check: impl Fn(&Value) -> bool) -> Value {
    eventually(&format!("the history of {lock}"), PATIENCE, async || {
        let history = history(site, lock, &[]).await;
        if check(&history) { Ok(history) } else { Err(history.to_string()) }
    })
    .await
}

/// Waits until the history has just these holders, tokens and causes, and these gaps.
async fn wait_grants(site: &Site, lock: &str, grants: Value, gaps: &[&str]) -> Value {
    wait_history(site, lock, |history| {
        let listed = list(history, "grants").iter();
        let listed = listed.map(|g| json!([g["holder"], g["fencingToken"], g["cause"]]));
        listed.collect::<Value>() == grants && gap_causes(history) == gaps && is_stored(history)
    })
    .await
}

/// Whether every grant comes from the stored history, and none from the lock's status.
fn is_stored(history: &Value) -> bool {
    !history["notes"].to_string().contains("the history lacks")
}

fn list<'a>(history: &'a Value, field: &str) -> &'a [Value] {
    history[field].as_array().unwrap()
}

fn gap_causes(history: &Value) -> Vec<&str> {
    list(history, "gaps").iter().map(|gap| gap["cause"].as_str().unwrap()).sorted().collect()
}

fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

fn grant_lines(replica: &Replica) -> Vec<Value> {
    let log = replica.stderr();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line["target"] == "dlock::grants").collect()
}

/// The message and cause of each line about one holder.
fn logged(replicas: &[Replica], holder: &str) -> Value {
    let lines = replicas.iter().flat_map(grant_lines).filter(|line| line["holder"] == holder);
    lines.map(|line| json!([line["message"], line["cause"]])).collect()
}

async fn wait_logged(replica: &Replica, holder: &str, expected: Value) {
    eventually(&format!("the lines of {holder}"), PATIENCE, async || {
        let lines = logged(std::slice::from_ref(replica), holder);
        if lines == expected { Ok(()) } else { Err(lines.to_string()) }
    })
    .await;
}

async fn keeps_every_kind_of_holder_through_a_restart(store: Store) {
    let site = Site::on(store).await;
    site.start_pods(&["a", "b"]).await;
    let replicas = [site.operator.start().await, site.operator.start().await];

    site.create("web", slow_election()).await;
    let b = site.wait_marked("web", &["b"]).await;
    pods::terminate(site.namespace(), "b").await;
    let a = site.wait_marked("web", &["a"]).await;

    site.create("one", holder("first")).await;
    let first = site.wait_acquired("one").await;
    site.create("two", holder("second")).await;
    let revoke = ["revoke", "one", "--holder", "first", "--reason", "stuck"];
    assert_eq!(site.dlock(&revoke).await.0, 0);
    let second = site.wait_acquired("two").await;
    assert!(site.wait_event("one", "Revoked").await.ends_with("(stuck)"));
    site.delete("one").await;
    site.delete("two").await;
    let deploys = json!([["first", first, "Revoked"], ["second", second, "LockDeleted"]]);
    wait_grants(&site, "production", deploys.clone(), &[]).await;

    site.create("job", json!({})).await;
    site.wait_reason("job", "Free", "").await;
    let programs =
        [Program::new(&site, &replicas[0]).await, Program::new(&site, &replicas[1]).await];
    let (clients, mut runs) = (programs.each_ref().map(Program::client), Vec::new());
    for run in 0..20 {
        let name = format!("run-{run}");
        runs.push(json!([name, cycle(&clients[run % 2], "job", &name).await, "Released"]));
    }

    for replica in &replicas {
        replica.stop().await;
    }
    let granted = json!(["granted", null]);
    assert_eq!(logged(&replicas, "b"), json!([granted, ["released", "PodStopped"]]));
    assert_eq!(logged(&replicas, "first"), json!([granted, ["revoked", "Revoked"]]));
    assert_eq!(logged(&replicas, "run-7"), json!([granted, ["released", "Released"]]));

    let _replica = site.operator.start().await;
    wait_grants(&site, "web", json!([["b", b, "PodStopped"], ["a", a, null]]), &[]).await;
    let deploys = wait_grants(&site, "production", deploys, &[]).await;
    assert_eq!(deploys["grants"][0]["reason"], "stuck");
    let runs = wait_grants(&site, "dlock/job", runs.into(), &[]).await;
    let times = list(&runs, "grants").iter().flat_map(|run| [&run["since"], &run["until"]]);
    assert!(times.map(time).is_sorted(), "{runs}");
}

macro_rules! on_each_store {
    ($($name:ident: $store:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            keeps_every_kind_of_holder_through_a_restart(Store::$store).await;
        }
    )*};
}

on_each_store!(
    kubernetes: Kubernetes, postgres: Postgres, mysql: MySql, redis: Redis, zookeeper: ZooKeeper
);

#[tokio::test]
async fn tagged_claims_are_logged_however_they_end_and_have_no_history() {
    let site = Site::on(Store::Postgres).await;
    let replica = site.operator.start().await;
    site.create("job", json!({"leaseDuration": "5s"})).await;
    site.wait_reason("job", "Free", "").await;
    let program = Program::new(&site, &replica).await;
    let (client, granted) = (program.client(), json!(["granted", null]));
    let tagged = |tag: &str| client.lock("job").tag(tag).holder(tag).acquire();

    tagged("done").await.unwrap().release().await.unwrap();
    let key = dlock::Key::new(Some(site.namespace().name()), "job", Some("dead")).unwrap();
    let request = Arc::new(Request::new("never-renewed", "dead", SHORT_LEASE));
    for _ in 0..2 {
        program.requests().claim(&key, &request, Wait::ThenStay(Duration::ZERO)).await.unwrap();
    }
    let stuck = tagged("stuck").await.unwrap();
    let revoke = ["revoke", "job", "--tag", "stuck", "--holder", "stuck", "--reason", "hung"];
    assert_eq!(site.dlock(&revoke).await.0, 0);
    assert!(matches!(stuck.lost().await, Error::Revoked(_)));
    drop(stuck);
    client.flush().await;

    wait_logged(&replica, "dead", json!([granted, ["lost", "NotRenewed"]])).await;
    wait_logged(&replica, "stuck", json!([granted, ["revoked", "Revoked"]])).await;
    wait_logged(&replica, "done", json!([granted, ["released", "Released"]])).await;
    let lines = grant_lines(&replica);
    assert!(lines.iter().all(|line| line["tag"] == line["holder"] && line["token"].is_u64()));
    assert!(lines.iter().any(|line| line["reason"] == "hung"), "{lines:?}");
    assert!(site.wait_event("job", "Revoking").await.ends_with("with the tag stuck: hung"));
    replica.stop().await;
    assert_eq!(history(&site, "job", &[]).await["grants"], json!([]));
}

#[tokio::test]
async fn shards_are_logged_as_tags_and_slots_are_in_the_log_and_the_history() {
    let site = Site::new().await;
    let replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "shards", 1)).await;
    site.start_pods(&["a"]).await;
    wait_logged(&replica, "a", json!([["granted", null]])).await;
    pods::terminate(site.namespace(), "a").await;
    wait_logged(&replica, "a", json!([["granted", null], ["released", "PodStopped"]])).await;
    let (line, lock) = (&grant_lines(&replica)[0], format!("{}/web", site.namespace().name()));
    assert_eq!((&line["lock"], &line["tag"]), (&json!(lock), &json!("0")));
    assert!(history(&site, "web", &[]).await["notes"].to_string().contains("shards have no"));
    let (code, said) = site.dlock(&["handover", "web"]).await;
    assert!(code == 2 && said.contains("web has shards"), "{said}");

    site.create("pair", with(election(SHORT_LEASE), "permits", 2)).await;
    site.start_pods(&["b"]).await;
    wait_history(&site, "pair", |seen| is_stored(seen) && seen["grants"][0]["slot"] == 0).await;
    assert!(grant_lines(&replica).iter().any(|line| line["slot"] == 0));
}

#[tokio::test]
async fn a_holder_that_turns_to_another_replica_is_not_logged_as_lost() {
    let site = Site::on(Store::Redis).await;
    let replicas = [site.operator.start().await, site.operator.start().await];
    site.create("job", json!({"leaseDuration": "5s"})).await;
    site.wait_reason("job", "Free", "").await;
    let programs =
        [Program::new(&site, &replicas[0]).await, Program::new(&site, &replicas[1]).await];
    let [first, second] = programs.each_ref().map(Program::requests);
    let claim = async |tag: &str| {
        let key = dlock::Key::new(Some(site.namespace().name()), "job", Some(tag)).unwrap();
        let request = Arc::new(Request::new(tag, tag, SHORT_LEASE));
        let answer = first.claim(&key, &request, Wait::ThenStay(Duration::ZERO)).await.unwrap();
        let dlock::lock::ClaimStatus::Held(grant) = answer else { panic!("{answer:?}") };
        (key, request.ticket.clone(), grant.token)
    };

    let (key, ticket, _) = claim("brief").await;
    second.release(&key, &ticket, None).await.unwrap();
    let (key, ticket, token) = claim("long").await;
    // This claim is the youngest, so the first replica has judged the others when it logs its loss.
    claim("dead").await;
    eventually("the loss of the claim that is not renewed", PATIENCE, async || {
        second.renew(&key, &ticket, token, true).await.unwrap();
        logged(&replicas, "dead")[1][0] == "lost"
    })
    .await;
    second.release(&key, &ticket, None).await.unwrap();

    let lines = |tag: &str| -> Vec<_> {
        let lines = replicas.iter().flat_map(grant_lines).filter(|line| line["tag"] == tag);
        lines.map(|line| line["message"].clone()).collect()
    };
    assert_eq!(lines("brief"), ["granted", "left"]);
    assert_eq!(lines("long"), ["granted", "released"]);
}

#[tokio::test]
async fn a_busy_lock_says_what_its_history_and_the_log_leave_out() {
    const CYCLES: usize = MOST_ROWS + 30;
    let site = Site::on(Store::Redis).await;
    let replica = site.operator.start_with(None, &["--max-grant-lines-per-namespace=1"]).await;
    site.create("job", json!({})).await;
    site.wait_reason("job", "Free", "").await;
    let program = Program::new(&site, &replica).await;
    let (client, mut grants) = (program.client(), Vec::new());
    for _ in 0..CYCLES {
        grants.push(json!(["busy", cycle(&client, "job", "busy").await, "Released"]));
    }
    wait_grants(&site, "job", grants[CYCLES - MOST_ROWS..].into(), &["Dropped"]).await;
    assert!(site.dlock(&["history", "job"]).await.1.contains("were dropped"));
    let recent = history(&site, "job", &["--since", "0s"]).await;
    assert_eq!((&recent["grants"], &recent["gaps"]), (&json!([]), &json!([])));
    assert_eq!(list(&history(&site, "job", &["--since", "1h"]).await, "grants").len(), MOST_ROWS);

    replica.stop().await;
    let lines = grant_lines(&replica);
    for event in ["granted", "released"] {
        let written = lines.iter().filter(|line| line["message"] == event).count();
        let left_out: u64 = lines.iter().filter_map(|line| line[event].as_u64()).sum();
        assert!(left_out > 0);
        assert_eq!(written as u64 + left_out, CYCLES as u64);
    }
}

#[tokio::test]
async fn a_killed_replica_leaves_a_gap_for_what_it_had_not_written() {
    let site = Site::on(Store::Redis).await;
    let replica = site.operator.start().await;
    site.create("job", json!({})).await;
    site.wait_reason("job", "Free", "").await;
    let program = Program::new(&site, &replica).await;
    let client = program.client();
    let cycles = async {
        loop {
            cycle(&client, "job", "busy").await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        () = cycles => {}
        _ = wait_history(&site, "job", |history| gap_causes(history).contains(&"Unwritten")) => {}
    }
    replica.kill();

    let replica = site.operator.start().await;
    let program = Program::new(&site, &replica).await;
    let last = cycle(&program.client(), "job", "after").await;
    replica.stop().await;
    let history = history(&site, "job", &[]).await;
    assert_eq!(list(&history, "grants").last().unwrap()["fencingToken"], last);
    assert_eq!(gap_causes(&history).iter().filter(|cause| **cause == "Unwritten").count(), 1);
}

#[tokio::test]
async fn holders_that_bypass_the_operator_are_listed_with_gaps_and_their_text_stays_text() {
    let site = Site::new().await;
    let replica = site.operator.start().await;
    site.create("job", json!({})).await;
    let client = Client::new(site.leases.clone()).in_namespace(site.namespace().name());
    let take = |holder: &str| client.lock("job").holder(holder).acquire();

    let guard = take(HOSTILE).await.unwrap();
    let first = guard.token();
    wait_grants(&site, "job", json!([[HOSTILE, first, null]]), &["Sampled"]).await;
    site.leases.revoke(&site.key("job"), HOSTILE, HOSTILE).await.unwrap();
    assert!(matches!(guard.lost().await, Error::Revoked(_)));
    drop(guard);
    let guard = take("laptop").await.unwrap();
    let (revoked, second) = (json!([HOSTILE, first, "Revoked"]), guard.token());
    wait_grants(&site, "job", json!([revoked, ["laptop", second, null]]), &["Sampled"]).await;

    replica.stop().await;
    // A new reconciler leaves alone the grants of the last second, which its record may lack.
    tokio::time::sleep(Duration::from_secs(1)).await;
    guard.release().await.unwrap();
    cycle(&client, "job", "unseen").await;
    let _replica = site.operator.start().await;
    let grants = json!([revoked, ["laptop", second, "Unknown"]]);
    wait_grants(&site, "job", grants, &["Sampled", "Unwatched"]).await;

    for flags in [&[][..], &["-o", "json"], &["-o", "yaml"]] {
        let (code, output) = site.dlock(&[&["history", "job"], flags].concat()).await;
        assert!(code == 0 && !output.contains(['\x1b', '\u{202e}']), "{output:?}");
    }
    let (_, table) = site.dlock(&["history", "job"]).await;
    let shown = r"a\u{1b}[2J\u{202e}b\nc";
    let is_row = |row: &str| row.starts_with(shown) && row.ends_with(&format!("Revoked: {shown}"));
    assert!(table.lines().any(is_row), "{table}");
}

#[tokio::test]
async fn a_revocation_keeps_its_event_and_reason_among_many_changes_of_holder() {
    let site = Site::new().await;
    let replica = site.operator.start().await;
    site.create("job", json!({})).await;
    site.wait_reason("job", "Free", "").await;
    let program = Program::new(&site, &replica).await;
    let client = program.client();
    for name in ["a", "b", "c", "d", "e"] {
        let guard = client.lock("job").holder(name).acquire().await.unwrap();
        site.wait_reason("job", "Acquired", &format!("held by {name}")).await;
        if name == "b" {
            site.leases.revoke(&site.key("job"), name, "hung").await.unwrap();
        }
        drop(guard);
    }
    assert!(site.wait_event("job", "Revoked").await.ends_with("(hung)"));
}

#[tokio::test]
async fn old_histories_of_deleted_locks_go_and_a_damaged_one_begins_again() {
    let site = Site::new().await;
    let leases = site.namespace().api::<Lease>();
    let now = WallTime::from(jiff::Timestamp::now());
    for (key, days) in [("a-kept", 8), ("b-deleted", 8), ("c-recent", 6), ("production", 0)] {
        let namespace = site.namespace().name().into();
        let id = HistoryId { namespace, backend: "kubernetes".into(), key: site.key(key) };
        let (written, mut lease) = (WallTime(now.0 - days * 86_400_000), Lease::default());
        StoredHistory { id, began: written, written, history: History::default() }
            .write(&mut lease);
        if key == "production" {
            lease.annotations_mut().values_mut().for_each(|json| json.truncate(20));
        }
        leases.create(&Default::default(), &lease).await.unwrap();
    }
    site.create("a-kept", json!({})).await;
    site.create("deploy", holder("ci")).await;
    for (arguments, status, text) in [
        (&["history", "deploy"][..], 69, "is damaged"),
        (&["history", "b-deleted"], 0, "no DistributedLock has this key"),
        (&["history", "../missing"], 69, "no history of such a key"),
        (&["history", "deploy", "--backend", "kubernetes"], 2, "a backend keeps no history"),
        (&["history", "deploy", "--since", "soon"], 2, "expected a duration"),
    ] {
        let (code, output) = site.dlock(arguments).await;
        assert!(code == status && output.contains(text), "{arguments:?}: {code} {output}");
    }

    let _replica = site.operator.start().await;
    let token = site.wait_acquired("deploy").await;
    eventually("a new history", PATIENCE, async || site.dlock(&["history", "deploy"]).await.0 == 0)
        .await;
    wait_grants(&site, "deploy", json!([["ci", token, null]]), &["Damaged"]).await;
    let exists = async |key: &str| {
        leases.get_opt(&lease::name("kubernetes", site.key(key).name())).await.unwrap().is_some()
    };
    eventually("the old history to go", PATIENCE, async || !exists("b-deleted").await).await;
    assert!(exists("a-kept").await && exists("c-recent").await);
}
