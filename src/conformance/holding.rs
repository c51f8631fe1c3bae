//! Exclusion, fencing and ownership.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures::future::join_all;

use super::fixture::*;
use crate::Error;
use crate::lock::Ticket;

pub async fn contenders_never_overlap_and_tokens_rise(fixture: Fixture) {
    let (inside, tokens) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let clients = [fixture.client(), fixture.client(), fixture.client()];
    let contend = async |client: &crate::Client| {
        for _ in 0..5 {
            let guard = client.lock("counter").acquire().await.unwrap();
            assert_eq!(inside.fetch_add(1, SeqCst), 0);
            tokens.lock().unwrap().push(guard.token());
            tokio::time::sleep(Duration::from_millis(2)).await;
            inside.fetch_sub(1, SeqCst);
            guard.release().await.unwrap();
        }
    };
    join_all(clients.iter().chain(&clients).map(contend)).await;
    assert_eq!(names(&fixture.process(), &fixture.key("counter")).await, [""; 0]);
    // The key is idle and has left nothing behind, yet the next token is higher still.
    contend(&fixture.client()).await;
    let tokens = tokens.into_inner().unwrap();
    assert_eq!(tokens.len(), 35);
    assert!(tokens.is_sorted_by(|a, b| a < b) && tokens[34] < 1 << 53, "{tokens:?}");
}

pub async fn a_repeated_join_is_one_claim_and_a_late_release_spares_the_next(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("lock"));
    let (first, second) = (request("same", LONG), request("same", LONG));
    let grant = hold(&backend, &key, &first).await;
    assert_eq!(grant.lease, LONG);
    assert_eq!(hold(&backend, &key, &first).await.token, grant.token);
    assert_eq!(names(&backend, &key).await, ["same"]);

    release(&backend, &key, &first).await;
    let next = hold(&backend, &key, &second).await;
    release(&backend, &key, &first).await;
    assert!(next.token > grant.token);
    assert_eq!(
        backend.renew(&key, &second.ticket, next.token, true).await.unwrap().token,
        next.token
    );
    assert!(matches!(
        backend.renew(&key, &second.ticket, grant.token, true).await,
        Err(Error::Lost(_))
    ));
}

pub async fn only_the_owner_renews_or_releases_and_from_any_process(fixture: Fixture) {
    let (here, there, key) = (fixture.process(), fixture.process(), fixture.key("lock"));
    let mine = request_with("mine", |request| request.ticket.owner = "me".into());
    let token = hold(&here, &key, &mine).await.token;

    let forged = Ticket { owner: "you".into(), ..mine.ticket.clone() };
    assert_eq!(there.renew(&key, &forged, token, true).await, Err(Error::NotOwner));
    assert_eq!(there.release(&key, &forged, None).await, Err(Error::NotOwner));

    assert_eq!(there.renew(&key, &mine.ticket, token, false).await.unwrap().token, token);
    assert!(!here.inspect(&key).await.unwrap().claims[0].holding.as_ref().unwrap().ready);
    release(&there, &key, &mine).await;
    assert!(matches!(here.renew(&key, &mine.ticket, token, true).await, Err(Error::Lost(_))));
    assert_eq!(names(&here, &key).await, [""; 0]);
}

pub async fn a_silent_holder_is_replaced_and_never_comes_back(fixture: Fixture) {
    let (here, there, key) = (fixture.process(), fixture.process(), fixture.key("lock"));
    let (silent, next) = (request("silent", SHORT), request("next", LONG));
    let sent = Instant::now();
    let first = hold(&here, &key, &silent).await;
    drop(here);

    let second = hold(&there, &key, &next).await;
    assert!(sent.elapsed() >= first.valid_for && second.token > first.token);
    assert!(matches!(
        there.renew(&key, &silent.ticket, first.token, true).await,
        Err(Error::Lost(_))
    ));
    release(&there, &key, &silent).await;
    assert_eq!(names(&there, &key).await, ["next"]);
}

pub async fn a_guard_renews_until_it_is_revoked(fixture: Fixture) {
    let (client, admin, key) = (fixture.client(), fixture.process(), fixture.key("lock"));
    let lease = Duration::from_secs(3);
    let guard = client.lock("lock").holder("stuck").lease(lease).acquire().await.unwrap();
    let refused = fixture.client().lock("lock").acquire_within(lease + lease / 6).await;
    assert!(
        matches!(&refused, Err(Error::NotAcquired(queue)) if queue.holders[0].name == "stuck"),
        "{refused:?}"
    );
    assert!(guard.is_held());

    assert!(matches!(admin.revoke(&key, "nobody", "why").await, Err(Error::Invalid(_))));
    admin.revoke(&key, "stuck", "it hangs").await.unwrap();
    let next = request("next", LONG);
    let successor = async {
        let grant = hold(&admin, &key, &next).await;
        (grant, crate::host::now())
    };
    let (cause, (grant, granted_at)) = tokio::join!(guard.lost(), successor);
    assert_eq!(cause, Error::Revoked("it hangs".into()));
    assert!(!guard.is_held() && grant.token > guard.token());
    assert!(granted_at > guard.lease_state().borrow().deadline.stop_by);
}

pub async fn a_semaphore_admits_its_smallest_permits(fixture: Fixture) {
    let (backend, key) = (fixture.process(), fixture.key("pool"));
    let [a, b, c, d] =
        ["a", "b", "c", "d"].map(|name| request_with(name, |request| request.permits = 3));
    let grants = join_all([&a, &b, &c].map(|request| hold(&backend, &key, request))).await;
    assert!(itertools::Itertools::all_unique(&mut grants.iter().map(|grant| grant.token)));
    assert_eq!(queue(&backend, &key, &d).await.holders.len(), 3);
    release(&backend, &key, &a).await;
    hold(&backend, &key, &d).await;

    release(&backend, &key, &b).await;
    let strict = request_with("strict", |request| request.permits = 2);
    queue(&backend, &key, &strict).await;
    release(&backend, &key, &c).await;
    hold(&backend, &key, &strict).await;
    queue(&backend, &key, &request_with("late", |request| request.permits = 3)).await;
}

pub async fn each_holder_of_a_semaphore_keeps_a_slot_of_its_own(fixture: Fixture) {
    let (here, there, key) = (fixture.process(), fixture.process(), fixture.key("pool"));
    let [a, b, c, next] = ["a", "b", "c", "next"].map(|name| request_with(name, |r| r.permits = 3));
    let (one, two, three) =
        tokio::join!(hold(&here, &key, &a), hold(&there, &key, &b), hold(&there, &key, &c));
    let mut slots = [one.slot, two.slot, three.slot];
    slots.sort();
    assert_eq!(slots, [Some(0), Some(1), Some(2)]);

    queue(&here, &key, &next).await;
    release(&there, &key, &b).await;
    let successor = hold(&here, &key, &next).await;
    assert!(successor.slot == two.slot && successor.token > two.token, "{successor:?}");
    release(&here, &key, &a).await;
    let renewed = answer(async || here.renew(&key, &c.ticket, three.token, true).await).await;
    assert_eq!(renewed.unwrap().slot, three.slot);
}

pub async fn a_finished_lock_stays_taken_for_its_minimum(fixture: Fixture) {
    let (client, other) = (fixture.client(), fixture.client());
    let (started, minimum) = (Instant::now(), Duration::from_secs(4));
    let guard = client.lock("nightly").lease(SHORT).acquire().await.unwrap();
    guard.release_after(minimum).await.unwrap();
    drop(client);

    let Err(Error::NotAcquired(queue)) = other.lock("nightly").try_acquire().await else {
        panic!("the lock was free");
    };
    assert!(queue.holders[0].kept_until.is_some());
    let _next = other.lock("nightly").acquire().await.unwrap();
    assert!(started.elapsed() >= minimum - Duration::from_millis(2));
}
