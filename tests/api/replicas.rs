//! Claims depend on no one replica.

use std::cell::Cell;
use std::time::Duration;

use dlock::{Client, Error};
use futures::future::join_all;
use serde_json::json;

use crate::site::{PATIENCE, Site, on_every_store};
use crate::support::{Proxy, Store, eventually};

#[tokio::test]
async fn a_wait_ends_at_shutdown_and_goes_on_at_another_replica() {
    let site = Site::start().await;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    let other = site.operator.start().await;
    let (first, second) = (&site.caller, &site.caller.through(&other));
    let token = first.put("jobs/claims/holder").await.held();
    let open_waits = async |count| {
        let is_reached = async || site.replica.metric("dlock_api_open_waits").await == Some(count);
        eventually("the waits to open", PATIENCE, is_reached).await;
    };
    let (patient, hasty, reader, ()) = tokio::join!(
        first.put("jobs/claims/patient?wait=5m"),
        async {
            second.wait_for_waiters("jobs", 1).await;
            first.put("jobs/claims/hasty?wait=5m&queue=false").await
        },
        first.get("jobs?tag=quiet&after=0&wait=5m"),
        async {
            second.wait_for_waiters("jobs", 2).await;
            open_waits(3.0).await;
            site.replica.stop().await;
        }
    );
    assert_eq!(patient.waiting(), 1);
    hasty.problem(503, "shutting down");
    reader.expect(200);

    assert_eq!(second.put("jobs/claims/hasty").await.waiting(), 2);
    assert_eq!(second.renew("jobs/claims/holder", token).await.held(), token);
    second.delete("jobs/claims/holder").await.expect(204);
    assert!(second.put("jobs/claims/patient?wait=30s").await.held() > token);
}

#[tokio::test]
async fn a_guard_outlasts_dead_connections_a_frozen_replica_and_a_killed_one() {
    const LEASE: Duration = Duration::from_secs(8);
    let site = Site::start().await;
    site.lock_on(Store::Redis, "jobs", "8s").await;
    let other = site.operator.start().await;
    site.caller.through(&other).wait_until_served("jobs").await;
    let proxy = Proxy::start(site.replica.address());
    let servers = format!("https://{}, {}", proxy.address(), other.url());
    let client = Client::remote(site.remote_config(&servers).await).unwrap();
    let guard = client.lock("jobs").acquire().await.unwrap();
    let renewed = async || {
        let mut lease_state = guard.lease_state();
        let now = dlock::host::now();
        let renewal =
            lease_state.wait_for(|t| t.lost.is_some() || t.deadline.renew_at > now + LEASE / 3);
        assert_eq!(renewal.await.unwrap().lost, None);
    };
    proxy.hang_existing();
    renewed().await;
    other.freeze();
    renewed().await;
    other.thaw();
    site.replica.kill();
    renewed().await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn the_client_takes_up_a_new_token_and_ca_and_tells_errors_apart() {
    let site = Site::start().await;
    site.lock("jobs", json!({"leaseDuration": "10m"})).await;
    let config = site.remote_config(&site.replica.url()).await;
    let (token_file, ca_file) = (config.token_file.clone(), config.ca_file.clone().unwrap());
    let (token, ca) = (std::fs::read(&token_file).unwrap(), std::fs::read(&ca_file).unwrap());
    std::fs::write(&token_file, site.namespace().token("default", None, None).await).unwrap();
    std::fs::copy(&crate::support::TestCa::generate().ca_file, &ca_file).unwrap();
    let client = Client::remote(config).unwrap();
    let refusal = async |lock: &str| match client.lock(lock).acquire().await {
        Err(Error::Refused(why)) => why.to_string(),
        other => panic!("{other:?}"),
    };
    assert!(refusal("jobs").await.contains("CA file"));
    std::fs::write(&ca_file, ca).unwrap();
    assert!(refusal("jobs").await.contains("audience"));
    std::fs::write(&token_file, token).unwrap();
    assert!(refusal("missing").await.contains("no DistributedLock"));

    let tag = "a&b=c+d /%";
    let guard = client.lock("jobs").tag(tag).holder("first").acquire().await.unwrap();
    let state = site.caller.get("jobs?tag=a%26b%3Dc%2Bd%20%2F%25").await.expect(200);
    assert_eq!(state["holders"][0]["fencingToken"], guard.token());
    let busy = client.lock("jobs").tag(tag).try_acquire().await;
    assert!(
        matches!(&busy, Err(Error::NotAcquired(q)) if q.holders[0].name == "first"),
        "{busy:?}"
    );
}

on_every_store!(replacing_both_replicas_under_load_loses_no_lock);
async fn replacing_both_replicas_under_load_loses_no_lock(store: Store) {
    const LEASE: Duration = Duration::from_secs(10);
    let site = Site::start().await;
    site.lock_on(store, "jobs", "10s").await;
    let second = site.operator.start().await;
    // Each proxy is a pod's address, which its replacement takes over.
    let old = [&site.replica, &second];
    let proxies = old.map(|replica| Proxy::start(replica.address()));
    let urls = proxies.each_ref().map(|proxy| format!("https://{}", proxy.address()));
    let clients = [
        Client::remote(site.remote_config(&format!("{},{}", urls[0], urls[1])).await).unwrap(),
        Client::remote(site.remote_config(&format!("{},{}", urls[1], urls[0])).await).unwrap(),
    ];
    let lock = |n: usize, tag: &str| clients[n % 2].lock("jobs").tag(tag);
    let held = join_all((0..10).map(|n| lock(n, &format!("held-{n}")).acquire())).await;
    let mut held: Vec<_> = held.into_iter().map(Result::unwrap).collect();
    let mut waiters = Vec::new();
    for n in 0..3 {
        let waiter = lock(n, "held-0").acquire();
        waiters.push(tokio::spawn(async { waiter.await.unwrap().token() }));
        site.caller.wait_for_waiters("jobs?tag=held-0", n + 1).await;
    }

    let (done, inside, last_token) = (Cell::new(false), Cell::new(false), Cell::new(0));
    let contend = async |n: usize| {
        while !done.get() {
            let guard = lock(n, "contended").acquire().await.unwrap();
            assert!(!inside.replace(true), "two holders");
            assert!(last_token.replace(guard.token()) < guard.token(), "a token went back");
            tokio::time::sleep(Duration::from_millis(50)).await;
            assert!(guard.is_held());
            inside.set(false);
            guard.release().await.unwrap();
        }
    };
    let replace = async {
        let mut new = Vec::new();
        for (replica, proxy) in old.into_iter().zip(&proxies) {
            let replacement = site.operator.start().await;
            replica.stop().await;
            proxy.retarget(replacement.address());
            new.push(replacement);
        }
        let before = last_token.get();
        // Whatever the old replicas alone kept alive is gone by now.
        tokio::time::sleep(LEASE * 11 / 10).await;
        eventually("the lock to change hands", PATIENCE, async || last_token.get() > before).await;
        done.set(true);
        new
    };
    let (_new, _) = tokio::join!(replace, join_all((0..4).map(contend)));

    for guard in &held {
        assert!(guard.is_held(), "{:?}", *guard.lease_state().borrow());
    }
    let mut tokens = vec![held[0].token()];
    for guard in held.drain(..) {
        guard.release().await.unwrap();
    }
    for waiter in waiters {
        tokens.push(tokio::time::timeout(PATIENCE, waiter).await.unwrap().unwrap());
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "the waiters lost their order: {tokens:?}");
    clients[0].flush().await;
}
