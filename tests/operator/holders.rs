//! Locks with a `holder`.

use serde_json::json;

use crate::site::{Site, holder, with};

#[tokio::test]
async fn kubectl_wait_serves_three_in_order_and_a_holder_cannot_change() {
    let site = Site::new().await;
    let queue = ["z-first", "m-second", "a-third"];
    for name in queue {
        site.operator.apply_lock(name, holder(name)).await;
    }
    // They are all new to it at once, and still join in the order of their creation.
    let _replica = site.operator.start().await;
    let other = json!({
        "apiVersion": "dlock.dev/v1alpha1", "kind": "DistributedLock",
        "metadata": {"name": queue[0]}, "spec": holder("intruder"),
    });
    let refusal = site.namespace().kubectl(&["apply", "-f", "-"], &other.to_string()).await;
    assert!(refusal.unwrap_err().contains("holder is immutable"));
    for (place, name) in queue.iter().enumerate() {
        let object = format!("dlock/{name}");
        let wait = ["wait", "--for=condition=Acquired", "--timeout=60s", &object];
        site.namespace().kubectl(&wait, "").await.unwrap();
        for later in &queue[place + 1..] {
            site.wait_reason(later, "Waiting", &format!("held by {name}")).await;
        }
        site.namespace().kubectl(&["delete", &object], "").await.unwrap();
    }
}

#[tokio::test]
async fn readers_share_and_a_priority_goes_first() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    for name in ["reader-1", "reader-2"] {
        site.create(name, with(holder(name), "mode", "Shared")).await;
        site.wait_acquired(name).await;
    }
    site.create("writer", holder("writer")).await;
    site.create("late-reader", with(holder("late-reader"), "mode", "Shared")).await;
    site.create_annotated("urgent", holder("urgent"), &[("dlock.dev/priority", "1")]).await;
    site.wait_reason("late-reader", "Waiting", "number 3").await;
    site.delete("reader-1").await;
    for (done, next) in [("reader-2", "urgent"), ("urgent", "writer"), ("writer", "late-reader")] {
        site.delete(done).await;
        site.wait_acquired(next).await;
    }
}

#[tokio::test]
async fn an_expired_hold_stays_expired() {
    let site = Site::new().await;
    let replica = site.operator.start().await;
    site.create("brief", with(holder("brief"), "holdFor", "1s")).await;
    site.create("next", holder("next")).await;
    site.wait_acquired("next").await;
    assert_eq!(site.status("brief").await.conditions[1].reason, "Expired");
    let series = r#"dlock_handovers_total{backend="kubernetes",cause="Expired"}"#;
    assert_eq!(replica.metric(series).await, Some(1.0));

    replica.stop().await;
    site.edit("brief", json!({"holdFor": "forever"})).await;
    site.delete("next").await;
    let _replica = site.operator.start().await;
    site.create("last", holder("last")).await;
    site.wait_acquired("last").await;
    let status = site.wait_status("brief", "the edit", |s| s.observed_generation == Some(2)).await;
    assert_eq!(status.conditions[1].reason, "Expired");
}

#[tokio::test]
async fn a_program_on_the_same_leases_joins_the_same_queue() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    let client = dlock::Client::new(site.leases.clone()).in_namespace(site.namespace().name());
    let guard = client.lock("production").holder("laptop").acquire().await.unwrap();
    site.create("deploy", holder("ci")).await;
    site.wait_reason("deploy", "Waiting", "held by laptop").await;
    let token = guard.token();
    guard.release().await.unwrap();
    assert!(site.wait_acquired("deploy").await > token);
}
