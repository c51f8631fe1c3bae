//! Claims go on while the Kubernetes API server is away.

use crate::site::{PATIENCE, Site};
use crate::support::{Cluster, Operator, Proxy, Store, eventually, pods};

#[tokio::test]
async fn holders_keep_their_locks_while_the_api_server_refuses_connections() {
    holders_keep_their_locks(Proxy::cut).await;
}

#[tokio::test]
async fn holders_keep_their_locks_while_the_api_server_is_silent() {
    holders_keep_their_locks(Proxy::black_hole).await;
}

async fn holders_keep_their_locks(begin_outage: fn(&Proxy)) {
    let cluster = Cluster::shared().await;
    let operator = Operator::install(&cluster).await;
    let proxy = operator.proxy();
    let (first, second) = tokio::join!(
        operator.start_with(Some(&proxy), &[]),
        operator.start_with(Some(&proxy), &[])
    );
    let site = Site::around(cluster, operator, first).await;
    site.lock_on(Store::Redis, "jobs", "30s").await;
    site.caller.through(&second).wait_until_served("jobs").await;
    let pod = pods::start(site.namespace(), "web-0", &[]).await;
    let new_token = async || site.namespace().token("default", Some("dlock"), Some(&pod)).await;
    let known = site.caller.with_token(&new_token().await);
    let token = known.put("jobs/claims/holder").await.held();
    known.put("jobs/claims/waiter").await.waiting();

    begin_outage(&proxy);
    known.put("jobs/claims/new?tag=t").await.held();
    let (moved, rotated) = (known.through(&second), known.with_token(&new_token().await));
    for api in [&known, &moved, &rotated] {
        assert_eq!(api.renew("jobs/claims/holder", token).await.held(), token);
        assert_eq!(api.put("jobs/claims/waiter").await.waiting(), 1);
    }
    // A signature keeps claims, but makes no new one; and a wrong one does neither.
    let (signed, _) = known.token.rsplit_once('.').unwrap();
    let badly_signed =
        known.with_token(&format!("{signed}.{}", rotated.token.rsplit_once('.').unwrap().1));
    let (new, release) =
        tokio::join!(moved.put("jobs/claims/new?tag=u"), badly_signed.delete("jobs/claims/holder"));
    new.problem(503, "cannot check the token");
    release.problem(503, "cannot check the token");
    known.renew("jobs/claims/holder", token).await.held();
    moved.delete("jobs/claims/holder").await.expect(204);
    assert!(moved.put("jobs/claims/waiter?wait=20s").await.held() > token);

    proxy.disconnect();
    proxy.heal();
    let is_granted = async || moved.put("jobs/claims/new?tag=u").await.status == 200;
    eventually("a new claim", PATIENCE, is_granted).await;
}
