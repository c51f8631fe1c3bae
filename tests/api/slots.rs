//! The numbers of a semaphore's holders.

use serde_json::{Value, json};

use crate::site::Site;

fn slots(holders: &Value) -> Vec<u64> {
    holders.as_array().unwrap().iter().map(|holder| holder["slot"].as_u64().unwrap()).collect()
}

#[tokio::test]
async fn a_slot_lasts_for_the_grant_and_then_goes_to_the_next_waiter() {
    let site = Site::start().await;
    let api = &site.caller;
    site.lock("pool", json!({"permits": 2, "leaseDuration": "30s"})).await;
    let first = api.put("pool/claims/first").await.expect(200);
    let second = api.put("pool/claims/second").await.expect(200);
    assert_eq!((&first["slot"], &second["slot"]), (&json!(0), &json!(1)));
    assert_eq!(slots(&api.put("pool/claims/third").await.expect(202)["holders"]), [0, 1]);

    api.delete("pool/claims/first").await.expect(204);
    let third = api.put("pool/claims/third?wait=25s").await.expect(200);
    assert_eq!(third["slot"], 0);
    assert!(third["fencingToken"].as_u64() > first["fencingToken"].as_u64());
    let renewed = api.renew("pool/claims/second", second["fencingToken"].as_u64().unwrap()).await;
    assert_eq!(renewed.expect(200)["slot"], 1);
    assert_eq!(slots(&api.get("pool").await.expect(200)["holders"]), [1, 0]);

    site.lock("mutex", json!({})).await;
    assert_eq!(api.put("mutex/claims/only").await.expect(200).get("slot"), None);
}
