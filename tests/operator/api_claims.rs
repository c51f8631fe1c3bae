//! Locks that are claimed through the API. The claims are made here as the API makes them.

use std::time::Duration;

use dlock::api::DistributedLock;
use dlock::lock::detail;
use dlock::{Client, Error, Lock};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use crate::site::{PATIENCE, Site};
use crate::support::{eventually, pods};

fn claim(site: &Site, lock: &DistributedLock, pod: &Pod, lease: Duration) -> Lock {
    let namespace = site.namespace().name();
    (Client::new(site.leases.clone()).in_namespace(namespace).lock(&lock.name_any()))
        .holder(&pod.name_any())
        .lease(lease)
        .detail(detail::LOCK_UID, &lock.uid().unwrap())
        .detail(detail::POD, &format!("{namespace}/{}", pod.name_any()))
        .detail(detail::POD_UID, &pod.uid().unwrap())
}

/// Only a release can move a claim with this lease within a test.
const LONG: Duration = Duration::from_secs(1800);

#[tokio::test]
async fn a_holder_is_marked_while_ready_and_released_when_its_pod_stops() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    let lock = site.create("job", json!({})).await;
    let [a, b] = [
        pods::start(site.namespace(), "a", &[]).await,
        pods::start(site.namespace(), "b", &[]).await,
    ];
    site.wait_reason("job", "Free", "nobody").await;

    let first = claim(&site, &lock, &a, LONG).not_ready().acquire().await.unwrap();
    site.wait_reason("job", "Acquired", "held by a").await;
    assert!(site.marked("job").await.is_empty());
    first.set_ready(true);
    assert_eq!(site.wait_marked("job", &["a"]).await, first.token());
    let second = tokio::spawn(claim(&site, &lock, &b, LONG).acquire());
    site.wait_status("job", "a waiter", |status| status.waiters == 1).await;
    // Pod status tells the time of an exit to the second.
    tokio::time::sleep(Duration::from_secs(1)).await;
    pods::crash(site.namespace(), "a").await;
    let token = site.wait_marked("job", &["b"]).await;
    let second = second.await.unwrap().unwrap();
    assert_eq!(second.token(), token);

    // Its status still says that it has crashed when the restarted container claims again.
    pods::back_off(site.namespace(), "a").await;
    second.release().await.unwrap();
    let again = claim(&site, &lock, &a, LONG).acquire().await.unwrap();
    site.wait_marked("job", &["a"]).await;
    pods::restart(site.namespace(), "a").await;
    let status = site.wait_reason("job", "Acquired", "held by a").await;
    assert_eq!(status.holders[0].fencing_token, again.token());
}

#[tokio::test]
async fn tagged_claims_go_with_their_pod_and_all_go_with_the_lock() {
    let site = Site::new().await;
    let replica = site.operator.start().await;
    let lock = site.create("job", json!({})).await;
    let [a, b] = [
        pods::start(site.namespace(), "a", &[]).await,
        pods::start(site.namespace(), "b", &[]).await,
    ];
    site.edit_pod("a", json!({"annotations": {"dlock.dev/lock": "job"}})).await;
    let _dead = claim(&site, &lock, &a, LONG).tag("order").acquire().await.unwrap();
    let lease = Duration::from_secs(6);
    let untagged = claim(&site, &lock, &b, lease).acquire().await.unwrap();
    site.wait_marked("job", &["b"]).await;
    pods::terminate(site.namespace(), "a").await;
    let tagged =
        claim(&site, &lock, &b, lease).tag("order").acquire_within(PATIENCE).await.unwrap();
    replica.wait_for_output(r#""tag":"order","holder":"a""#, PATIENCE).await;

    site.delete("job").await;
    for guard in [untagged, tagged] {
        let cause = tokio::time::timeout(PATIENCE, guard.lost()).await.unwrap();
        assert!(matches!(cause, Error::Revoked(_)), "{cause}");
    }
    site.wait_marked("job", &[]).await;
}

#[tokio::test]
async fn a_busy_lock_writes_about_once_a_second() {
    let site = Site::new().await;
    let _replica = site.operator.start().await;
    let lock = site.create("job", json!({})).await;
    let pod = pods::start(site.namespace(), "a", &[]).await;
    site.wait_reason("job", "Free", "").await;
    let mut witness = crate::witness::Witness::start(&site, "job").await;
    let (claim, began) = (|| claim(&site, &lock, &pod, LONG), std::time::Instant::now());
    for _ in 0..100 {
        claim().acquire().await.unwrap().release().await.unwrap();
    }
    let last = claim().acquire().await.unwrap();
    witness.holder_after(last.token() - 1).await;
    let marks = witness.verify(1, last.token()).await;
    assert!(marks as u64 <= began.elapsed().as_secs() + 1, "{marks} marks");
    let shows_it =
        async || site.status("job").await.holders.iter().any(|h| h.fencing_token == last.token());
    eventually("status to catch up", PATIENCE, shows_it).await;
}
