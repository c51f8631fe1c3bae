//! `preemptAfter`: the lock returns to a preferred pod that has stayed healthy.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::site::{SHORT_LEASE, Site, WEB, election, holder, with};
use crate::support::{Cluster, Store, pods, unique};
use crate::witness::Witness;

const PREEMPT_AFTER: Duration = Duration::from_secs(4);

fn failing_back() -> Value {
    with(election(SHORT_LEASE), "preemptAfter", format!("{}s", PREEMPT_AFTER.as_secs()))
}

/// Creates a pod that is not ready yet.
async fn create_pod(site: &Site, name: &str, priority: i32) {
    pods::create(site.namespace(), &pods::manifest(name, WEB)).await;
    site.edit_pod(name, json!({"annotations": {"dlock.dev/priority": priority.to_string()}})).await;
}

/// Makes the pod ready for a moment at a time, until those moments add up to more than
/// `preemptAfter`. The pod joins the queue each time.
async fn flap(site: &Site, lock: &str, pod: &str) {
    for _ in 0..5 {
        pods::set_ready(site.namespace(), pod).await;
        site.wait_status(lock, "a waiter", |status| status.waiters == 1).await;
        tokio::time::sleep(PREEMPT_AFTER / 4).await;
        pods::set_not_ready(site.namespace(), pod).await;
        site.wait_status(lock, "no waiter", |status| status.waiters == 0).await;
    }
}

#[tokio::test]
async fn the_lock_returns_once_the_preferred_pod_stays_ready() {
    let site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    let _replica = site.operator.start().await;
    site.start_pods(&["spare"]).await;
    site.create("web", failing_back()).await;
    let first = site.wait_marked("web", &["spare"]).await;
    site.start_pods(&["equal"]).await;
    create_pod(&site, "preferred", 10).await;
    flap(&site, "web", "preferred").await;
    assert_eq!(site.marked("web").await, [("spare".into(), first)].into());

    let began = Instant::now();
    pods::set_ready(site.namespace(), "preferred").await;
    let second = site.wait_marked("web", &["preferred"]).await;
    assert!(began.elapsed() >= PREEMPT_AFTER + SHORT_LEASE);
    assert_eq!(witness.verify(1, second).await, 2);
    let status = site.wait_status("web", "the move", |s| s.fencing_token == Some(second)).await;
    assert_eq!(status.waiters, 0);
}

#[tokio::test]
async fn the_lock_returns_to_the_preferred_cluster_once_its_pod_stays_ready() {
    let mut east = Site::new().await;
    let mut west = Site::in_cluster(Cluster::private(&[]).await).await;
    let (lock, mut replicas) = (unique("failback"), Vec::new());
    for (site, name) in [(&mut east, "east"), (&mut west, "west")] {
        replicas.push(site.operator.start_with(None, &["--cluster-name", name]).await);
        let backend = json!({"url": Store::Postgres.url(), "keyScope": "Shared"});
        site.operator.apply_backend(&lock, backend).await;
        site.backend = Some(lock.clone());
        site.create(&lock, failing_back()).await;
    }
    west.start_pods(&["west"]).await;
    let first = west.wait_marked(&lock, &["west"]).await;
    create_pod(&east, "east", 10).await;
    flap(&east, &lock, "east").await;
    assert_eq!(west.marked(&lock).await, [("west".into(), first)].into());

    let began = Instant::now();
    pods::set_ready(east.namespace(), "east").await;
    let second = east.wait_marked(&lock, &["east"]).await;
    assert!(second > first && began.elapsed() >= PREEMPT_AFTER + SHORT_LEASE);
    assert!(west.marked(&lock).await.is_empty());

    // The other cluster's pod queues again, and its lower priority preempts nobody.
    east.wait_status(&lock, "the other cluster's waiter", |status| status.waiters == 1).await;
    tokio::time::sleep(PREEMPT_AFTER + Duration::from_secs(1)).await;
    assert_eq!(east.marked(&lock).await, [("east".into(), second)].into());
}

#[tokio::test]
async fn adding_the_field_preempts_only_the_lowest_holder_of_a_semaphore() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "permits", 2)).await;
    for (pod, priority, marked) in
        [("a", 1, &["a"][..]), ("b", 2, &["a", "b"]), ("c", 3, &["a", "b"])]
    {
        create_pod(&site, pod, priority).await;
        pods::set_ready(site.namespace(), pod).await;
        site.wait_marked("web", marked).await;
    }
    let kept = site.marked("web").await["b"];
    site.edit("web", json!({"preemptAfter": "1s"})).await;
    site.wait_marked("web", &["b", "c"]).await;
    assert_eq!(site.marked("web").await["b"], kept);
}

#[tokio::test]
async fn a_holder_whose_priority_was_raised_keeps_the_lock() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.start_pods(&["a"]).await;
    site.create("web", with(election(SHORT_LEASE), "preemptAfter", "1s")).await;
    let token = site.wait_marked("web", &["a"]).await;
    site.edit_pod("a", json!({"annotations": {"dlock.dev/priority": "20"}})).await;
    create_pod(&site, "b", 10).await;
    pods::set_ready(site.namespace(), "b").await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(site.marked("web").await, [("a".into(), token)].into());
}

#[tokio::test]
async fn a_holder_lock_preempts_a_pod_and_is_not_preempted_itself() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    site.start_pods(&["a"]).await;
    let web = with(election(SHORT_LEASE), "key", "production");
    site.create("web", with(web, "preemptAfter", "1s")).await;
    site.wait_marked("web", &["a"]).await;
    let maintenance = with(holder("on-call"), "preemptAfter", "1s");
    site.create_annotated("maintenance", maintenance, &[("dlock.dev/priority", "5")]).await;
    let token = site.wait_acquired("maintenance").await;
    assert!(site.marked("web").await.is_empty());

    site.edit_pod("a", json!({"annotations": {"dlock.dev/priority": "10"}})).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(site.status("maintenance").await.fencing_token, Some(token));
    site.delete("maintenance").await;
    assert!(site.wait_marked("web", &["a"]).await > token);
}
