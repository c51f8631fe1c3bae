//! Fairness and progress.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fixture::*;
use crate::client::Client;
use crate::lock::{ClaimMode, ClaimStatus, Error};
use crate::store::{Pace, Wait};

pub async fn waiters_are_served_by_priority_then_arrival(fixture: Fixture) {
    let (here, there, key) = (fixture.process(), fixture.process(), fixture.key("lock"));
    let [holder, low, first, urgent, second] =
        [("holder", 0), ("low", -1), ("first", 0), ("urgent", 5), ("second", 0)]
            .map(|(name, priority)| request_with(name, |request| request.priority = priority));
    let mut token = hold(&here, &key, &holder).await.token;
    for (waiter, position) in [(&low, 1), (&first, 1), (&urgent, 1), (&second, 3)] {
        assert_eq!(queue(&there, &key, waiter).await.position, position, "{}", waiter.holder);
    }
    assert_eq!(names(&here, &key).await, ["holder", "urgent", "first", "second", "low"]);

    let mut previous = &holder;
    for next in [&urgent, &first, &second, &low] {
        let (grant, ()) = tokio::join!(hold(&there, &key, next), release(&here, &key, previous));
        assert!(grant.token > token);
        (token, previous) = (grant.token, next);
    }
}

pub async fn a_writer_gets_its_turn_among_readers(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("lock"));
    let [one, two, late] =
        ["one", "two", "late"].map(|name| request_with(name, |r| r.mode = ClaimMode::Shared));
    let writer = request("writer", LONG);
    hold(&backend, &key, &one).await;
    let read = hold(&backend, &key, &two).await;
    queue(&backend, &key, &writer).await;
    assert_eq!(queue(&backend, &key, &late).await.position, 2);

    release(&backend, &key, &one).await;
    queue(&backend, &key, &writer).await;
    release(&backend, &key, &two).await;
    assert!(hold(&backend, &key, &writer).await.token > read.token);
    queue(&backend, &key, &late).await;
    release(&backend, &key, &writer).await;
    hold(&backend, &key, &late).await;
}

pub async fn a_higher_priority_preempts_one_holder_after_its_wait(fixture: Fixture) {
    const WAIT: Duration = Duration::from_secs(1);
    let (here, there) = (fixture.client(), fixture.client());
    let lock = |client: &Client, priority| client.lock("lock").permits(2).priority(priority);
    let (low, middle) = (lock(&here, 0).acquire().await, lock(&here, 1).acquire().await);
    let (low, middle, asked) = (low.unwrap(), middle.unwrap(), Instant::now());
    let giving_way = async {
        let cause = low.lost().await;
        assert!(matches!(cause, Error::Revoked(_)) && asked.elapsed() >= WAIT, "{cause:?}");
        let (token, stopped) = (low.token(), Instant::now());
        drop(low);
        (token, stopped)
    };
    let preempting =
        async { (lock(&there, 2).preempt_after(WAIT).acquire().await, Instant::now()) };
    let ((token, stopped), (high, began)) = tokio::join!(giving_way, preempting);
    assert!(high.unwrap().token() > token && began >= stopped);
    assert!(middle.is_held());
}

pub async fn giving_up_leaves_nothing_behind(fixture: Fixture) {
    let (backend, client, key) = (fixture.process(), fixture.client(), fixture.key("lock"));
    let holder = request("holder", LONG);
    hold(&backend, &key, &holder).await;
    for wait in [Duration::ZERO, Duration::from_millis(100)] {
        let status = claim(&backend, &key, &request("hasty", LONG), Wait::ThenGiveUp(wait)).await;
        assert!(
            matches!(&status, ClaimStatus::Busy(queue) if queue.worth_watching.is_none()),
            "{status:?}"
        );
        assert_eq!(names(&backend, &key).await, ["holder"]);
    }

    // A wait that is abandoned just as it is granted passes the lock on, long before it expires.
    let mut waiting = Box::pin(client.lock("lock").holder("fickle").lease(LONG).acquire());
    let queued =
        eventually("the waiter", async || (names(&backend, &key).await.len() == 2).then_some(()));
    tokio::select! {
        early = &mut waiting => panic!("it did not wait: {early:?}"),
        () = queued => {}
    }
    release(&backend, &key, &holder).await;
    drop(waiting);
    client.flush().await;
    assert_eq!(names(&backend, &key).await, [""; 0]);
}

pub async fn a_waiter_that_stops_asking_is_dropped(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("lock"));
    let (holder, absent, patient) =
        (request("holder", LONG), request("absent", SHORT), request("patient", LONG));
    hold(&backend, &key, &holder).await;
    queue(&backend, &key, &absent).await;
    queue(&backend, &key, &patient).await;
    let dropped = async || (names(&backend, &key).await == ["holder", "patient"]).then_some(());
    eventually("the absent waiter to expire", dropped).await;

    release(&backend, &key, &holder).await;
    assert_eq!(queue(&backend, &key, &absent).await.position, 1);
    hold(&backend, &key, &patient).await;
}

pub async fn a_follower_hears_each_change(fixture: Fixture) {
    let (backend, observer, key) = (fixture.process(), fixture.process(), fixture.key("lock"));
    let (tell, mut heard) = tokio::sync::watch::channel(None);
    let _following = observer.follow(
        &key,
        Pace::Prompt,
        Arc::new(move |_, record| {
            tell.send_replace(
                record.ok().map(|record| (record.holders().len(), record.waiters().len())),
            );
        }),
    );
    let mut hear =
        async |counts| drop(heard.wait_for(|heard| *heard == Some(counts)).await.unwrap());
    let (holder, waiter) = (request("holder", LONG), request("waiter", LONG));
    hear((0, 0)).await;
    hold(&backend, &key, &holder).await;
    hear((1, 0)).await;
    queue(&backend, &key, &waiter).await;
    hear((1, 1)).await;
    release(&backend, &key, &waiter).await;
    release(&backend, &key, &holder).await;
    hear((0, 0)).await;
}
