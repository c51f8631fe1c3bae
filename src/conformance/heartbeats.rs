//! Claims that are not renewed one by one.

use std::sync::Arc;
use std::time::Duration;

use super::fixture::*;
use crate::lock::ClaimStatus;
use crate::store::{Heartbeat, HeartbeatRenewal, Pace, Wait};

const LEASE: Duration = Duration::from_secs(3);

async fn renewal(heartbeat: &mut Heartbeat) -> HeartbeatRenewal {
    heartbeat.wait_for(Option::is_some).await.unwrap().clone().unwrap()
}

pub async fn claims_live_as_long_as_any_replica_keeps_the_heartbeat(fixture: Fixture) {
    let (first, second, rival) = (fixture.process(), fixture.process(), fixture.process());
    let key = fixture.key("lock");
    let mut first_beat = first.heartbeat(&fixture.namespace, "cluster", LEASE);
    let mut second_beat = second.heartbeat(&fixture.namespace, "cluster", LEASE);
    let reference = renewal(&mut first_beat).await.reference;
    let elected = request_with("elected", |request| {
        (request.lease, request.heartbeat) = (LEASE, Some(reference));
    });
    let token = hold(&first, &key, &elected).await.token;
    renewal(&mut second_beat).await;

    drop((first, first_beat));
    let _following = second.follow(&key, Pace::Relaxed, Arc::new(|_, _| {}));
    let reference = renewal(&mut second_beat).await.reference;
    second.adopt(&key, &elected.ticket, &reference).await.unwrap();
    let waiter = request("rival", LONG);
    let status = claim(&rival, &key, &waiter, Wait::ThenGiveUp(LEASE + LEASE / 3)).await;
    let ClaimStatus::Busy(queue) = status else { panic!("the claim was not kept: {status:?}") };
    assert_eq!((queue.holders[0].token, queue.worth_watching), (token, None));

    let promised = renewal(&mut second_beat).await.deadline.stop_by;
    drop((second_beat, second, _following));
    assert!(hold(&rival, &key, &waiter).await.token > token);
    assert!(crate::host::now() > promised);
}
