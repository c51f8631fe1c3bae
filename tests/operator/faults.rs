//! Backends that hang, move or go away, and an API server that stalls.

use std::time::Duration;

use dlock::store::Config;
use serde_json::json;

use crate::site::{PATIENCE, SHORT_LEASE, Site, election, holder, leader, slow_election, with};
use crate::support::{Kind, Proxy, Server, Store, eventually, pods, unique};
use crate::witness::Witness;

#[tokio::test]
async fn a_backend_that_hangs_unmarks_its_own_locks_and_delays_no_other() {
    let mut site = Site::new().await;
    site.start_pods(&["a", "b"]).await;
    // Without a priority, the two elections would choose different pods.
    site.edit_pod("b", json!({"annotations": {"dlock.dev/priority": "1"}})).await;
    let _replica = site.operator.start().await;
    site.create("unharmed", slow_election()).await;
    let (proxy, url) = Proxy::for_url(&Store::Postgres.url());
    let backend = site.backend.insert(unique("hanging")).clone();
    site.operator.apply_backend(&backend, json!({"url": url})).await;
    site.create("web", election(SHORT_LEASE)).await;
    site.create("deploy", with(holder("ci"), "leaseDuration", "5s")).await;
    let token = site.wait_marked("web", &["b"]).await;
    let hold = site.wait_acquired("deploy").await;

    proxy.black_hole();
    // Whoever gets the key next finds that its former holders were told in time.
    let others = dlock::Client::new(site.backend_of(Store::Postgres).await);
    let others = others.in_namespace(site.namespace().name());
    let guard = others.lock("web").acquire().await.unwrap();
    assert!(site.marked("web").await.is_empty());
    let unreachable = site.wait_reason("deploy", "BackendUnreachable", "").await;
    assert_eq!(unreachable.fencing_token, Some(hold));
    assert!(others.lock("production").acquire_within(SHORT_LEASE * 2).await.is_err());
    site.wait_reason("web", "BackendUnreachable", "").await;
    pods::terminate(site.namespace(), "b").await;
    site.wait_marked("unharmed", &["a"]).await;

    proxy.heal();
    guard.release().await.unwrap();
    assert!(site.wait_marked("web", &["a"]).await > token);
    assert_eq!(site.wait_reason("deploy", "Ready", "").await.fencing_token, Some(hold));
}

#[tokio::test]
async fn a_longer_lease_that_cannot_be_stored_does_not_delay_the_unmarking() {
    let mut site = Site::new().await;
    site.start_pods(&["a"]).await;
    let _replica = site.operator.start().await;
    let (proxy, url) = Proxy::for_url(&Store::Postgres.url());
    let backend = site.backend.insert(unique("hanging")).clone();
    site.operator.apply_backend(&backend, json!({"url": url})).await;
    site.create("web", election(SHORT_LEASE)).await;
    site.wait_marked("web", &["a"]).await;

    proxy.black_hole();
    site.edit("web", json!({"leaseDuration": "30s"})).await;
    let others = dlock::Client::new(site.backend_of(Store::Postgres).await);
    let _guard = others.in_namespace(site.namespace().name()).lock("web").acquire().await.unwrap();
    assert!(site.marked("web").await.is_empty());
}

#[tokio::test]
async fn a_reconciler_that_alone_loses_a_backend_gives_way_in_time() {
    let mut site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    site.start_pods(&["a"]).await;
    let first = site.operator.start().await;
    let (proxy, url) = Proxy::for_url(&Store::Postgres.url());
    let backend = site.backend.insert(unique("one-sided")).clone();
    site.operator.apply_backend(&backend, json!({"url": url})).await;
    site.create("web", election(Duration::from_secs(15))).await;
    site.create("deploy", holder("ci")).await;
    let tokens = (site.wait_acquired("web").await, site.wait_acquired("deploy").await);

    let (round_of_renewals, server) =
        (Duration::from_secs(6), Proxy::for_url(&Store::Postgres.url()).0);
    tokio::time::sleep(round_of_renewals).await;
    let of_first = proxy.connections();
    let standby = site.operator.start().await;
    tokio::time::sleep(round_of_renewals).await;

    // Only the standby's open connections go on working.
    server.cut();
    proxy.retarget(server.address());
    proxy.hang_first(of_first);
    leader(std::slice::from_ref(&standby)).await;
    server.heal();
    assert_eq!(first.metric("dlock_leader").await, Some(0.0));
    site.create("next", holder("next")).await;
    site.wait_reason("next", "Waiting", "held by ci").await;
    assert_eq!((site.wait_acquired("web").await, site.wait_acquired("deploy").await), tokens);
    assert_eq!(witness.verify(1, tokens.0).await, 1);
}

#[tokio::test]
async fn a_backend_that_is_missing_too_strict_or_deleted_is_reported() {
    let mut site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    site.start_pods(&["a"]).await;
    let _replica = site.operator.start().await;
    let backend = site.backend.insert(unique("late")).clone();
    site.create("web", election(SHORT_LEASE)).await;
    site.wait_reason("web", "BackendNotFound", &backend).await;
    site.operator.apply_backend(&backend, json!({"url": Store::Postgres.url()})).await;
    let token = site.wait_marked("web", &["a"]).await;
    // The mark can be listed before the operator has the answer to its own write.
    assert_eq!(site.wait_acquired("web").await, token);

    site.edit("web", json!({"leaseDuration": "10m"})).await;
    assert_eq!(site.wait_reason("web", "LeaseTooLong", "").await.fencing_token, Some(token));
    site.create("deploy", holder("ci")).await;
    site.wait_acquired("deploy").await;
    assert_eq!(witness.verify(1, token).await, 1);
    site.cluster.kubectl(&["delete", "lockbackend", &backend], "").await.unwrap();
    site.wait_marked("web", &[]).await;
    site.wait_reason("deploy", "Lost", "").await;
}

#[tokio::test]
async fn a_backend_that_moves_to_other_storage_ends_its_grants_first() {
    // A move affects every client of both storages, so they must be this test's own.
    let (site, old, new) = tokio::join!(
        Site::on(Store::Postgres),
        Server::start(Kind::Postgres, &[]),
        Server::start(Kind::Postgres, &[])
    );
    let connect = async |server: &Server| {
        dlock::engine::connect(&Config::new(server.url().parse().unwrap())).await.unwrap()
    };
    let backend = site.backend.as_deref().unwrap();
    site.operator.apply_backend(backend, json!({"url": old.url(), "maxLeaseDuration": "5s"})).await;
    site.start_pods(&["a"]).await;
    let _replica = site.operator.start().await;
    site.create("web", election(SHORT_LEASE)).await;
    site.create("deploy", with(holder("ci"), "leaseDuration", "5s")).await;
    site.wait_marked("web", &["a"]).await;
    site.wait_acquired("deploy").await;

    site.operator.apply_backend(backend, json!({"url": new.url()})).await;
    site.wait_marked("web", &[]).await;
    site.wait_reason("deploy", "Lost", "").await;
    let left = connect(&old).await;
    let is_free = async || {
        left.inspect(&site.key("production")).await.is_ok_and(|record| record.claims.is_empty())
    };
    eventually("the holder lock to leave the old storage", PATIENCE, is_free).await;
    let token = site.wait_marked("web", &["a"]).await;
    let moved = connect(&new).await.inspect(&site.key("web")).await.unwrap();
    assert_eq!(moved.holders()[0].token(), Some(token));
}

#[tokio::test]
async fn an_api_server_that_stalls_for_a_third_of_a_lease_costs_nothing() {
    let site = Site::new().await;
    let witness = Witness::start(&site, "web").await;
    site.start_pods(&["a"]).await;
    let proxy = site.operator.proxy();
    let _replica = site.operator.start_with(Some(&proxy), &[]).await;
    site.create("web", election(Duration::from_secs(15))).await;
    site.create("deploy", holder("ci")).await;
    let tokens = (site.wait_acquired("web").await, site.wait_acquired("deploy").await);
    proxy.cut();
    tokio::time::sleep(Duration::from_secs(5)).await;
    proxy.heal();
    site.create("next", holder("next")).await;
    site.wait_reason("next", "Waiting", "held by ci").await;
    assert_eq!((site.wait_acquired("web").await, site.wait_acquired("deploy").await), tokens);
    assert_eq!(witness.verify(1, tokens.0).await, 1);
}

#[tokio::test]
async fn a_revoked_pod_is_unmarked_and_gets_a_lease_to_stop() {
    let site = Site::new().await;
    let mut witness = Witness::start(&site, "web").await;
    site.start_pods(&["a", "b"]).await;
    let _replica = site.operator.start().await;
    site.create("web", election(SHORT_LEASE)).await;
    let token = site.wait_marked("web", &["b"]).await;
    let began = std::time::Instant::now();
    site.leases.revoke(&site.key("web"), "b", "stuck").await.unwrap();
    let (successor, token) = witness.holder_after(token).await;
    assert!(began.elapsed() >= SHORT_LEASE && successor == "a");
    witness.verify(1, token).await;
    site.wait_event("web", "Revoked").await;
}
