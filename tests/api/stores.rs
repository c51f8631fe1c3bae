//! A claim's life, on each store.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::site::{Caller, PATIENCE, Site, on_every_store};
use crate::support::{Store, eventually};

on_every_store!(claims_work);
async fn claims_work(store: Store) {
    let site = Site::start().await;
    site.lock_on(store, "jobs", "30s").await;
    queue_in_order(&site.caller).await;
    tags_are_independent(&site.caller).await;
    readers_share(&site.caller).await;
    a_reader_hears_of_a_change(&site.caller).await;
    a_kept_lock_stays_taken(&site.caller).await;
    site.lock_on(store, "brief", "3s").await;
    a_silent_holder_is_replaced(&site.caller).await;
}

async fn queue_in_order(api: &Caller) {
    let grant = api.put("jobs/claims/first-id").await.expect(200);
    assert!(grant["validForMs"].as_u64().unwrap() > 0);
    let first = grant["fencingToken"].as_u64().unwrap();
    assert_eq!(api.put("jobs/claims/first-id").await.held(), first);
    assert_eq!(api.renew("jobs/claims/first-id", first).await.held(), first);
    api.renew("jobs/claims/first-id", first + 1).await.problem(410, "ended");
    api.renew("jobs/claims/never", first).await.problem(410, "");

    let waiting = api.put_json("jobs/claims/second-id", json!({"holder": "b"})).await.expect(202);
    assert_eq!(waiting["holders"][0]["name"], "default");
    assert_eq!(waiting["holders"][0]["fencingToken"], first);
    let urgent = json!({"holder": "c", "priority": 5});
    api.put_json("jobs/claims/third-id", urgent).await.waiting();
    api.put("jobs/claims/hasty?queue=false&wait=50ms").await.problem(409, "held by default");
    let state = api.get("jobs").await.expect(200);
    assert_eq!(state["waiters"].as_array().unwrap().len(), 2);
    assert!(!format!("{state}{waiting}").contains("-id"), "a claim id is shown");

    let asks = async {
        let release = api.delete("jobs/claims/first-id");
        tokio::join!(api.put("jobs/claims/third-id?wait=25s"), release)
    };
    let (granted, released) = asks.await;
    released.expect(204);
    let third = granted.held();
    api.delete("jobs/claims/first-id").await.expect(204);
    api.renew("jobs/claims/first-id", first).await.problem(410, "");
    api.delete("jobs/claims/third-id").await.expect(204);
    let second = api.put("jobs/claims/second-id?wait=25s").await.held();
    assert!(first < third && third < second);
    api.delete("jobs/claims/second-id").await.expect(204);
    assert_eq!(api.get("jobs").await.expect(200)["holders"], json!([]));
}

async fn tags_are_independent(api: &Caller) {
    for tag in ["a", "A", "a%20", "%27%3B%2F%7B%7D%0A", "%E9%94%81"] {
        api.put(&format!("jobs/claims/one?tag={tag}&queue=false")).await.held();
        api.put(&format!("jobs/claims/two?tag={tag}&queue=false")).await.problem(409, "held");
    }
    assert_eq!(api.get("jobs").await.expect(200)["holders"], json!([]));
}

async fn readers_share(api: &Caller) {
    for id in ["one", "two"] {
        api.put_json(&format!("jobs/claims/{id}?tag=rw"), json!({"mode": "Shared"})).await.held();
    }
    assert_eq!(api.put("jobs/claims/writer?tag=rw").await.waiting(), 1);
}

async fn a_reader_hears_of_a_change(api: &Caller) {
    let free = api.get("jobs?tag=news").await.expect(200);
    let after = format!("jobs?tag=news&after={}", free["version"].as_str().unwrap());
    assert_eq!(api.get(&format!("{after}&wait=50ms")).await.expect(200), free);
    // The caller gives up long before this wait ends.
    let poll = format!("{after}&wait=5m");
    let (changed, token) = tokio::join!(api.get(&poll), async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        api.put("jobs/claims/one?tag=news").await.held()
    });
    let changed = changed.expect(200);
    assert_ne!(changed["version"], free["version"]);
    let now = api.get("jobs?tag=news").await.expect(200);
    assert_eq!(now["holders"][0]["fencingToken"], token);
}

async fn a_kept_lock_stays_taken(api: &Caller) {
    api.put("jobs/claims/one?tag=kept").await.held();
    api.delete("jobs/claims/one?tag=kept&keepFor=2m").await.expect(204);
    let busy = api.put("jobs/claims/two?tag=kept&queue=false").await.problem(409, "finished");
    assert!(busy["queue"]["holders"][0]["keptUntil"].is_string());
}

async fn a_silent_holder_is_replaced(api: &Caller) {
    let silent = api.put("brief/claims/silent").await.held();
    let grant = api.put("brief/claims/next?wait=50s").await.expect(200);
    assert!(grant["fencingToken"].as_u64().unwrap() > silent);
    assert!(grant["validForMs"].as_u64() > grant["leaseMs"].as_u64(), "the wait counts: {grant}");
    api.renew("brief/claims/silent", silent).await.problem(410, "");
}

on_every_store!(a_lease_edited_down_keeps_the_old_promise);
async fn a_lease_edited_down_keeps_the_old_promise(store: Store) {
    let site = Site::start().await;
    let api = &site.caller;
    let mut spec = json!({"leaseDuration": "8s"});
    if store != Store::Kubernetes {
        spec["backendRef"] = json!({"name": site.operator.backend(store).await});
    }
    site.lock("jobs", spec.clone()).await;
    let sent = Instant::now();
    let grant = api.put("jobs/claims/old").await.expect(200);
    let promised = Duration::from_millis(grant["validForMs"].as_u64().unwrap());

    spec["leaseDuration"] = json!("3s");
    site.lock("jobs", spec).await;
    eventually("the edit to be served", PATIENCE, async || {
        let probe = api.put("jobs/claims/probe?tag=probe").await;
        api.delete("jobs/claims/probe?tag=probe").await;
        probe.body["leaseMs"] == 3000
    })
    .await;
    // The holder hears neither answer, and so works until its first deadline.
    api.renew("jobs/claims/old", grant["fencingToken"].as_u64().unwrap()).await;
    api.put("jobs/claims/old").await;

    let is_granted = async || api.put("jobs/claims/new?wait=10s").await.status == 200;
    eventually("the successor's grant", PATIENCE, is_granted).await;
    assert!(sent.elapsed() >= promised, "granted after {:?}", sent.elapsed());
}
