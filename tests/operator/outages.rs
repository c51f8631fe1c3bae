//! Outages of the operator and of the API server that last longer than a lease.

use std::time::Duration;

use serde_json::json;

use crate::site::{PATIENCE, SHORT_LEASE, Site, election, holder, with};
use crate::support::{Proxy, Store, eventually, unique};
use crate::witness::Witness;

const OUTAGE: Duration = SHORT_LEASE.saturating_mul(3);

fn short_holder(name: &str) -> serde_json::Value {
    with(holder(name), "leaseDuration", format!("{}s", SHORT_LEASE.as_secs()))
}

async fn a_holder_lock_outlasts_the_operator(store: Store) {
    let site = Site::on(store).await;
    let replica = site.operator.start().await;
    site.create("deploy", short_holder("ci")).await;
    let token = site.wait_acquired("deploy").await;
    replica.kill();

    let client = dlock::Client::new(site.backend_of(store).await);
    let client = client.in_namespace(site.namespace().name());
    let mut waiter = Box::pin(client.lock("production").holder("laptop").acquire());
    let _replica = tokio::select! {
        outcome = &mut waiter => panic!("the waiter's wait ended: {:?}", outcome.map(drop)),
        replica = async {
            tokio::time::sleep(OUTAGE).await;
            let replica = site.operator.start().await;
            let status = site.wait_status("deploy", "the waiter", |s| s.waiters == 1).await;
            assert_eq!(status.fencing_token, Some(token));
            replica
        } => replica,
    };
    site.delete("deploy").await;
    let guard = tokio::time::timeout(PATIENCE, waiter).await.unwrap().unwrap();
    assert!(guard.token() > token);
}

#[tokio::test]
async fn a_holder_lock_outlasts_the_operator_on_leases() {
    a_holder_lock_outlasts_the_operator(Store::Kubernetes).await;
}

#[tokio::test]
async fn a_holder_lock_outlasts_the_operator_on_postgres() {
    a_holder_lock_outlasts_the_operator(Store::Postgres).await;
}

#[tokio::test]
async fn a_holder_lock_outlasts_the_operator_on_zookeeper() {
    a_holder_lock_outlasts_the_operator(Store::ZooKeeper).await;
}

#[tokio::test]
async fn an_absent_api_server_ends_no_hold_and_replaces_no_pod() {
    let site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    site.start_pods(&["a"]).await;
    let proxy = site.operator.proxy();
    let _replicas = [
        site.operator.start_with(Some(&proxy), &[]).await,
        site.operator.start_with(Some(&proxy), &[]).await,
    ];
    site.create("web", election(SHORT_LEASE)).await;
    site.create("deploy", short_holder("ci")).await;
    let tokens = (site.wait_acquired("web").await, site.wait_acquired("deploy").await);
    site.start_pods(&["better"]).await;

    proxy.cut();
    tokio::time::sleep(OUTAGE).await;
    site.create("next", short_holder("next")).await;
    proxy.heal();
    site.wait_reason("next", "Waiting", "held by ci").await;
    tokio::time::sleep(SHORT_LEASE).await;
    assert_eq!((site.wait_acquired("web").await, site.wait_acquired("deploy").await), tokens);
    assert_eq!(site.wait_marked("web", &["a"]).await, tokens.0);
    assert_eq!(witness.verify(1, tokens.0).await, 1);
}

#[tokio::test]
async fn holders_are_the_same_after_an_outage_of_the_backend_and_a_restart() {
    let mut site = Site::new().await;
    site.start_pods(&["a"]).await;
    let replica = site.operator.start().await;
    let (proxy, url) = Proxy::for_url(&Store::Postgres.url());
    let backend = site.backend.insert(unique("absent")).clone();
    site.operator.apply_backend(&backend, json!({"url": url})).await;
    site.create("web", election(SHORT_LEASE)).await;
    site.create("deploy", short_holder("ci")).await;
    let tokens = (site.wait_acquired("web").await, site.wait_acquired("deploy").await);
    site.start_pods(&["better"]).await;

    proxy.cut();
    site.wait_marked("web", &[]).await;
    replica.stop().await;
    site.edit("deploy", json!({"holdFor": "1h"})).await;
    let _replica = site.operator.start().await;
    site.wait_status("deploy", "the edit", |s| s.observed_generation == Some(2)).await;
    tokio::time::sleep(SHORT_LEASE).await;
    assert_eq!(site.status("deploy").await.fencing_token, Some(tokens.1));

    proxy.heal();
    assert!(site.wait_marked("web", &["a"]).await > tokens.0);
    assert_eq!(site.wait_reason("deploy", "Ready", "").await.fencing_token, Some(tokens.1));
    let (postgres, key) = (site.backend_of(Store::Postgres).await, site.key("production"));
    eventually("the longer holdFor to be stored", PATIENCE, async || {
        let record = postgres.inspect(&key).await.unwrap();
        record.holders()[0].request.hold_for >= Some(Duration::from_secs(3600))
    })
    .await;
}

#[tokio::test]
async fn the_last_lock_of_a_backend_is_released_though_it_was_deleted_unseen() {
    for store in [Store::Kubernetes, Store::Postgres] {
        let site = Site::on(store).await;
        let replica = site.operator.start().await;
        site.create("deploy", with(holder("ci"), "holdFor", "forever")).await;
        site.wait_acquired("deploy").await;
        replica.stop().await;
        site.delete("deploy").await;

        let _replica = site.operator.start().await;
        let (backend, key) = (site.backend_of(store).await, site.key("production"));
        let is_free = async || backend.inspect(&key).await.unwrap().claims.is_empty();
        eventually("the claim to be released", PATIENCE, is_free).await;
    }
}
