//! Bad input, and the stated limits.

use futures::StreamExt;
use http::Method;
use serde_json::json;

use crate::site::{PATIENCE, Site};
use crate::support::{Namespace, eventually, pods};

#[tokio::test]
async fn bad_input_gets_a_problem_that_names_the_cause() {
    let site = Site::start().await;
    let api = &site.caller;
    site.lock("jobs", json!({})).await;
    let long = |bytes| "x".repeat(bytes);
    for (path, body, status, naming) in [
        (format!("jobs/claims/{}", long(129)), String::new(), 400, "128"),
        (format!("jobs/claims/a?tag={}", long(257)), String::new(), 400, "256"),
        ("jobs/claims/a".into(), json!({"holder": long(254)}).to_string(), 400, "253"),
        ("jobs/claims/a".into(), " ".repeat(16_385), 413, "16384"),
        ("jobs/claims/a?wait=301s".into(), String::new(), 400, "300s"),
        ("jobs/claims/a?wait=soon".into(), String::new(), 400, "duration"),
        ("jobs/claims/a?tag=".into(), String::new(), 400, "empty"),
        ("jobs/claims/a?tags=t".into(), String::new(), 400, "tags"),
        ("jobs/claims/%ff".into(), String::new(), 400, "UTF-8"),
        ("jobs/claims/a".into(), "{".into(), 400, "JSON"),
        ("jobs/claims/a".into(), r#"{"mode": "both"}"#.into(), 400, "Shared"),
        ("jobs/claims/a".into(), r#"{"fencingToken": -1}"#.into(), 400, "fencingToken"),
        ("/v2".into(), String::new(), 404, "route"),
    ] {
        api.send(Method::PUT, &path, body).await.problem(status, naming);
    }
    let posted = api.send(Method::POST, "jobs/claims/a", "").await;
    assert_eq!(posted.headers["allow"], "PUT,DELETE");
    posted.problem(405, "POST");
    assert_eq!(api.get("jobs").await.expect(200)["holders"], json!([]));

    let at_the_limits = format!("jobs/claims/{}?tag={}&wait=5m", long(128), long(256));
    api.put_json(&at_the_limits, json!({"holder": long(253)})).await.held();
}

#[tokio::test]
async fn a_namespace_at_its_limits_keeps_what_it_has() {
    let site =
        Site::start_with(&["--max-claims-per-namespace=2", "--max-waits-per-namespace=1"]).await;
    let api = &site.caller;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    let token = api.put("jobs/claims/holder").await.held();
    let (granted, ()) = tokio::join!(api.put("jobs/claims/waiter?wait=100s"), async {
        api.wait_for_waiters("jobs", 1).await;
        api.put("jobs/claims/third?tag=t").await.problem(429, "limit of 2 claims");
        api.get("jobs?after=1&wait=1s").await.problem(429, "limit of 1 waits");
        api.renew("jobs/claims/holder", token).await.held();
        api.delete("jobs/claims/holder").await.expect(204);
    });
    granted.held();
    api.put("jobs/claims/third?tag=t&wait=1s").await.held();

    // A caller that hangs up gives its wait back.
    api.delete("jobs/claims/third?tag=t").await.expect(204);
    tokio::select! {
        answer = api.put("jobs/claims/fourth?wait=100s") => panic!("{answer:?}"),
        () = api.wait_for_waiters("jobs", 1) => {}
    }
    let is_allowed = async || api.get("jobs?after=1&wait=1s").await.status == 200;
    eventually("the wait to end", PATIENCE, is_allowed).await;
}

#[tokio::test]
async fn a_claim_counts_for_as_long_as_it_keeps_others_out() {
    let site = Site::start_with(&["--max-claims-per-namespace=1"]).await;
    let api = &site.caller;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    api.put("jobs/claims/one").await.held();
    api.put_json("jobs/claims/one", json!({"holder": ""})).await.problem(400, "empty");
    api.put("jobs/claims/two?tag=t").await.problem(429, "limit of 1 claims");
    api.delete("jobs/claims/one?keepFor=9000h").await.expect(400);
    api.delete("jobs/claims/one?keepFor=10m").await.expect(204);
    api.put("jobs/claims/two?tag=t").await.problem(429, "limit of 1 claims");
}

#[tokio::test]
async fn a_thousand_waiters_fit_on_the_store_with_the_smallest_records() {
    let site = Site::start().await;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    let pod = pods::start(site.namespace(), "checkout-6d5f7c9b8d-x2x7q", &[]).await;
    let api =
        site.caller.with_token(&site.namespace().token("default", Some("dlock"), Some(&pod)).await);
    api.put("jobs/claims/holder").await.held();
    let join = async |n: usize| api.put(&format!("jobs/claims/{n:036}")).await.waiting();
    let positions: Vec<_> =
        futures::stream::iter(0..1000).map(join).buffer_unordered(100).collect().await;
    assert_eq!(positions.into_iter().max(), Some(1000));
}

#[tokio::test]
async fn huge_headers_and_a_flood_of_forged_tokens_cost_little() {
    let site = Site::start().await;
    site.lock("jobs", json!({})).await;
    let huge = site.caller.with_token(&"x".repeat(20_000));
    let answer = huge.try_send(Method::GET, "jobs", Vec::new()).await;
    assert!(answer.ok().is_none_or(|answer| answer.status == 431));

    let (token, started) =
        (site.namespace().token("default", Some("dlock"), None).await, std::time::Instant::now());
    let forge =
        async |n: usize| site.caller.with_token(&format!("{token}{n:04}")).get("jobs").await.status;
    let statuses: Vec<_> = futures::stream::iter(0..1000).map(forge).buffered(8).collect().await;
    assert!(statuses.iter().all(|status| [401, 503].contains(status)), "{statuses:?}");
    let reviewed = statuses.iter().filter(|status| **status == 401).count();
    assert!(reviewed as u64 <= 120 + 10 * started.elapsed().as_secs(), "{reviewed} were reviewed");
    site.caller.with_token(&token).put("jobs/claims/a").await.held();
}

#[tokio::test]
async fn a_lock_past_its_namespaces_limit_takes_no_claim() {
    let site = Site::start_with(&["--max-locks-per-namespace=1"]).await;
    for name in ["first", "second"] {
        site.lock(name, json!({"leaseDuration": "10m"})).await;
    }
    site.caller.put("first/claims/a").await.held();
    site.caller.put("second/claims/a").await.problem(429, "limit of 1 locks");
}

#[tokio::test]
async fn a_namespace_at_its_limit_on_token_reviews_keeps_its_claims_and_holds_up_no_other() {
    let site = Site::start_with(&["--max-token-reviews-per-namespace=2"]).await;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    let token = site.caller.put("jobs/claims/holder").await.held();
    let new_caller = async |namespace: &Namespace| {
        site.caller.with_token(&namespace.token("default", Some("dlock"), None).await)
    };
    let refusal = eventually("a refusal", PATIENCE, async || {
        let answer = new_caller(site.namespace()).await.put("jobs/claims/new?queue=false").await;
        Some(answer).filter(|answer| answer.status != 409)
    });
    refusal.await.problem(503, "2 token reviews a minute (--max-token-reviews-per-namespace)");
    let rotated = new_caller(site.namespace()).await;
    rotated.renew("jobs/claims/holder", token).await.held();
    rotated.delete("jobs/claims/holder").await.expect(204);
    site.caller.put("jobs/claims/next").await.held();

    let accepted =
        async || site.replica.metric(r#"dlock_api_token_reviews_total{verdict="accepted"}"#).await;
    let before = accepted().await;
    let neighbour = site.cluster.namespace("neighbour").await;
    new_caller(&neighbour).await.get("jobs").await.expect(403);
    eventually("the neighbour's review", PATIENCE, async || accepted().await > before).await;
}
