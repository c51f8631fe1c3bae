//! `preemptAfter`, for claims that are made through the API.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::site::{PATIENCE, Site};
use crate::support::eventually;

#[tokio::test]
async fn a_higher_priority_preempts_once_its_short_waits_add_up() {
    let site = Site::start().await;
    let api = &site.caller;
    site.lock("jobs", json!({"preemptAfter": "2s", "leaseDuration": "30s"})).await;
    let token = api.put("jobs/claims/low").await.held();
    api.put("jobs/claims/equal?wait=2500ms").await.waiting();
    api.renew("jobs/claims/low", token).await.held();

    let (began, path) = (Instant::now(), "jobs/claims/high?wait=500ms");
    let ask = async || api.put_json(path, json!({"holder": "urgent", "priority": 1})).await;
    let refusal = eventually("the holder to be revoked", PATIENCE, async || {
        ask().await.waiting();
        tokio::time::sleep(Duration::from_millis(300)).await;
        Some(api.renew("jobs/claims/low", token).await).filter(|answer| answer.status != 200)
    })
    .await;
    assert!(began.elapsed() >= Duration::from_secs(2));
    assert_eq!(refusal.problem(410, "preempted by urgent")["type"], "urn:dlock:revoked");
    // The revoked holder keeps others out until it has stopped.
    ask().await.waiting();
    api.delete("jobs/claims/low").await.expect(204);
    assert!(api.put("jobs/claims/high?wait=25s").await.held() > token);
}
