//! Who may do what.

use dlock::lock::{Key, detail};
use dlock::store::Config;
use serde_json::json;

use crate::site::{PATIENCE, Site};
use crate::support::{Store, eventually, pods};

#[tokio::test]
async fn a_caller_that_is_refused_changes_nothing() {
    let site = Site::start().await;
    let (namespace, api) = (site.namespace(), &site.caller);
    site.lock("jobs", json!({"leaseDuration": "10m", "serviceAccountNames": ["default"]})).await;
    let pod_token = async |name| {
        let pod = pods::start(namespace, name, &[]).await;
        namespace.token("default", Some("dlock"), Some(&pod)).await
    };
    let owner = api.with_token(&pod_token("owner").await);
    let token = owner.put("jobs/claims/mine").await.held();
    let before = api.get("jobs").await.expect(200);
    assert_eq!(before["holders"][0]["name"], "owner");

    let of_deleted_pod = pod_token("gone").await;
    pods::force_delete(namespace, "gone").await;
    let (signed, _) = owner.token.rsplit_once('.').unwrap();
    let badly_signed = format!("{signed}.{}", api.token.rsplit_once('.').unwrap().1);
    let elsewhere = site.cluster.namespace("elsewhere").await;
    for (bearer, status, naming) in [
        (String::new(), 401, "Authorization"),
        ("not-a-token".to_owned(), 401, "audience dlock"),
        (badly_signed, 401, "rejects"),
        (namespace.token("default", None, None).await, 401, "audience dlock"),
        (namespace.token("default", Some("vault"), None).await, 401, "audience dlock"),
        (elsewhere.token("default", Some("dlock"), None).await, 403, elsewhere.name()),
    ] {
        let stranger = api.with_token(&bearer);
        stranger.put("jobs/claims/new").await.problem(status, naming);
        stranger.renew("jobs/claims/mine", token).await.problem(status, naming);
        stranger.delete("jobs/claims/mine").await.problem(status, naming);
        stranger.get("jobs").await.problem(status, naming);
    }
    api.with_token(&of_deleted_pod).put("jobs/claims/new").await.problem(401, "rejects");

    let unlisted = site.account("unlisted").await;
    unlisted.put("jobs/claims/new").await.problem(403, "serviceAccountNames");
    for other in [&api.with_token(&pod_token("other").await), api, &unlisted] {
        other.put("jobs/claims/mine").await.problem(403, "");
        other.renew("jobs/claims/mine", token).await.problem(403, "");
        other.delete("jobs/claims/mine").await.problem(403, "another pod");
    }
    assert_eq!(api.get("jobs").await.expect(200), before);

    let pod = pods::get(namespace, "owner").await;
    let rotated = api.with_token(&namespace.token("default", Some("dlock"), Some(&pod)).await);
    assert_eq!(rotated.renew("jobs/claims/mine", token).await.held(), token);
}

#[tokio::test]
async fn a_claim_says_where_it_comes_from_and_its_token_is_reviewed_once() {
    let site = Site::start_with(&["--cluster-name=east"]).await;
    let namespace = site.namespace();
    site.lock_on(Store::Redis, "jobs", "30s").await;
    let reviews = async || {
        site.replica.metric(r#"dlock_api_token_reviews_total{verdict="accepted"}"#).await.unwrap()
    };
    site.caller.put("jobs/claims/one?tag=warm").await.held();
    let before = reviews().await;
    let pod = pods::start(namespace, "web-0", &[]).await;
    let api = site.caller.with_token(&namespace.token("default", Some("dlock"), Some(&pod)).await);
    for answer in futures::future::join_all((0..10).map(|_| api.put("jobs/claims/one"))).await {
        answer.held();
    }
    assert_eq!(reviews().await, before + 1.0);

    let backend = dlock::engine::connect(&Config::new(Store::Redis.url().parse().unwrap())).await;
    let key = Key::new(Some(namespace.name()), "jobs", None).unwrap();
    let record = backend.unwrap().inspect(&key).await.unwrap();
    let [claim] = &record.claims[..] else { panic!("{record:?}") };
    let lock_uid =
        namespace.kubectl(&["get", "dlock/jobs", "-o=jsonpath={.metadata.uid}"], "").await;
    let details = [detail::CLUSTER, detail::POD, detail::POD_UID, detail::LOCK_UID];
    assert_eq!(
        details.map(|name| claim.request.detail(name).unwrap()),
        [
            "east",
            &format!("{}/web-0", namespace.name()),
            &pod.metadata.uid.unwrap(),
            &lock_uid.unwrap()
        ]
    );
}

#[tokio::test]
async fn a_lock_that_cannot_be_claimed_says_why() {
    let site = Site::start().await;
    let api = &site.caller;
    site.lock("elected", json!({"podSelector": {"matchLabels": {"app": "web"}}})).await;
    site.lock("taken", json!({"holder": "pipeline", "holdFor": "1m"})).await;
    api.put("elected/claims/one").await.problem(403, "podSelector");
    api.put("taken/claims/one?tag=t").await.problem(403, "holder");
    api.put("missing/claims/one").await.problem(404, "create it");
    site.operator.apply_lock("homeless", json!({"backendRef": {"name": "missing"}})).await;
    eventually("the lock to be seen", PATIENCE, async || api.get("homeless").await.status != 404)
        .await;
    api.put("homeless/claims/one").await.problem(502, "LockBackend");
}

#[tokio::test]
async fn a_deleted_lock_refuses_renewals_and_allows_release() {
    let site = Site::start().await;
    let api = &site.caller;
    let spec = json!({"key": "shared", "leaseDuration": "10m"});
    site.lock("jobs", spec.clone()).await;
    site.lock("twin", spec.clone()).await;
    let mut claims = Vec::new();
    for query in ["", "?tag=released", "?tag=inherited"] {
        let path = format!("jobs/claims/one{query}");
        claims.push((api.put(&path).await.held(), path));
    }
    site.namespace().kubectl(&["delete", "dlock/jobs", "--wait=false"], "").await.unwrap();
    for (token, path) in &claims {
        eventually("a refusal", PATIENCE, async || api.renew(path, *token).await.status == 410)
            .await;
    }
    api.put("twin/claims/two?tag=released&queue=false").await.problem(409, "held");
    for (_, path) in &claims[..2] {
        api.delete(path).await.expect(204);
    }
    api.put("twin/claims/two?tag=released&queue=false").await.held();

    eventually("the lock to go", PATIENCE, async || api.get("jobs").await.status == 404).await;
    site.lock("jobs", spec).await;
    let (token, path) = &claims[2];
    api.renew(path, *token).await.problem(410, "deleted");
    api.delete(path).await.expect(204);
    api.put("jobs/claims/two?tag=inherited").await.held();
}

#[tokio::test]
async fn holders_renew_while_their_lock_takes_no_new_claims() {
    let site = Site::start().await;
    let api = &site.caller;
    let backend = json!({"name": site.operator.backend(Store::Redis).await});
    site.lock("jobs", json!({"backendRef": backend, "leaseDuration": "30s"})).await;
    let token = api.put("jobs/claims/one").await.held();
    site.lock("jobs", json!({"backendRef": backend, "leaseDuration": "10m"})).await;
    let refusal = eventually("a refusal", PATIENCE, async || {
        Some(api.put("jobs/claims/two?queue=false").await).filter(|answer| answer.status != 409)
    });
    refusal.await.problem(502, "leaseDuration");
    assert_eq!(api.renew("jobs/claims/one", token).await.expect(200)["leaseMs"], 30_000);
}
