//! A namespace's limits on locks and heartbeats.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::site::{PATIENCE, Site, election};
use crate::support::eventually;
use crate::witness::Witness;

fn holder_with_lease(seconds: u64) -> Value {
    json!({"holder": "job", "holdFor": "30m", "leaseDuration": format!("{seconds}s")})
}

/// The lease of the heartbeat that the lock's claim lives by, in seconds.
async fn heartbeat_of(site: &Site, lock: &str) -> Option<u64> {
    let record = site.leases.inspect(&site.key(lock)).await.unwrap();
    Some(record.claims.first()?.request.heartbeat.as_ref()?.lease.as_secs())
}

#[tokio::test]
async fn a_lock_past_the_limit_on_heartbeats_waits_for_one_to_be_free() {
    let site = Site::new().await;
    let flags = ["--max-heartbeats-per-namespace=2"];
    let leases = [("z-oldest", 40), ("y-second", 41), ("a-third", 42), ("b-fourth", 43)];
    for (name, lease) in leases {
        site.create(name, holder_with_lease(lease)).await;
    }
    let replica = site.operator.start_with(None, &flags).await;
    let token = site.wait_acquired("z-oldest").await;
    site.wait_acquired("y-second").await;
    let limit = "limit of 2 heartbeats (--max-heartbeats-per-namespace)";
    for name in ["a-third", "b-fourth"] {
        site.wait_reason(name, "TooManyHeartbeats", limit).await;
        assert_eq!(heartbeat_of(&site, name).await, None);
    }
    site.create("same-lease", holder_with_lease(40)).await;
    site.wait_acquired("same-lease").await;

    // The next replica to reconcile makes the same choice.
    let _successor = site.operator.start_with(None, &flags).await;
    replica.stop().await;
    site.delete("y-second").await;
    site.wait_acquired("a-third").await;
    site.wait_reason("b-fourth", "TooManyHeartbeats", limit).await;
    assert_eq!(site.wait_acquired("z-oldest").await, token);
}

#[tokio::test]
async fn a_lock_whose_heartbeat_does_not_fit_blocks_no_later_one_that_does() {
    let site = Site::new().await;
    for (name, lease) in [("a-oldest", 40), ("b-heavy", 4), ("c-light", 41)] {
        site.create(name, holder_with_lease(lease)).await;
    }
    let _replica = site.operator.start_with(None, &["--max-heartbeats-per-namespace=2"]).await;
    site.wait_reason("b-heavy", "TooManyHeartbeats", "this lock needs 2").await;
    site.wait_acquired("c-light").await;
    site.wait_acquired("a-oldest").await;
}

#[tokio::test]
async fn a_lock_whose_backend_is_missing_uses_no_heartbeat() {
    let site = Site::new().await;
    let mut spec = holder_with_lease(20);
    spec["backendRef"] = json!({"name": "missing"});
    site.create("a-oldest", spec).await;
    site.create("b-newer", holder_with_lease(40)).await;
    let _replica = site.operator.start_with(None, &["--max-heartbeats-per-namespace=1"]).await;
    site.wait_reason("a-oldest", "BackendNotFound", "").await;
    site.wait_acquired("b-newer").await;
}

#[tokio::test]
async fn edits_past_the_limit_on_heartbeats_stop_no_holder_and_share_one_heartbeat() {
    let site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    let _replica = site.operator.start_with(None, &["--max-heartbeats-per-namespace=1"]).await;
    site.start_pods(&["a"]).await;
    site.create("web", election(Duration::from_secs(40))).await;
    site.create("deploy", holder_with_lease(40)).await;
    site.create("youngest", holder_with_lease(40)).await;
    let tokens = [site.wait_acquired("web").await, site.wait_acquired("deploy").await];
    site.wait_acquired("youngest").await;

    for ((name, lease), token) in [("web", "41s"), ("deploy", "42s")].into_iter().zip(tokens) {
        site.edit(name, json!({"leaseDuration": lease})).await;
        let status = site.wait_reason(name, "TooManyHeartbeats", "").await;
        assert_eq!(status.fencing_token, Some(token));
    }
    eventually("the edited locks to share a heartbeat", PATIENCE, async || {
        let leases = [heartbeat_of(&site, "web").await, heartbeat_of(&site, "deploy").await];
        if BTreeSet::from(leases) == [Some(64)].into() { Ok(()) } else { Err(leases) }
    })
    .await;
    assert_eq!(heartbeat_of(&site, "youngest").await, Some(40));
    assert_eq!(site.status("youngest").await.conditions[0].status, "True");

    site.edit("web", json!({"leaseDuration": "40s"})).await;
    site.wait_reason("web", "Ready", "").await;
    assert_eq!(site.wait_marked("web", &["a"]).await, tokens[0]);
    assert_eq!(witness.verify(1, tokens[0]).await, 1);
    assert_eq!(site.wait_acquired("deploy").await, tokens[1]);
}

#[tokio::test]
async fn a_lock_past_the_limit_on_locks_makes_no_claim_and_a_lower_limit_ends_none() {
    let site = Site::new().await;
    let replica = site.operator.start_with(None, &["--max-locks-per-namespace=2"]).await;
    for name in ["a-first", "b-second", "c-third"] {
        site.create(name, holder_with_lease(40)).await;
    }
    let token = site.wait_acquired("b-second").await;
    site.wait_reason("c-third", "TooManyLocks", "limit of 2 locks (--max-locks-per-namespace)")
        .await;
    assert_eq!(heartbeat_of(&site, "c-third").await, None);
    site.delete("a-first").await;
    let youngest = site.wait_acquired("c-third").await;

    replica.stop().await;
    let _replica = site.operator.start_with(None, &["--max-locks-per-namespace=1"]).await;
    let status = site.wait_reason("c-third", "TooManyLocks", "limit of 1 locks").await;
    assert_eq!(status.fencing_token, Some(youngest));
    assert_eq!(site.wait_acquired("b-second").await, token);
}
