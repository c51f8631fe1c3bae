//! Connections that break, sessions that end, and claims that move between processes.

use std::sync::Arc;
use std::time::Duration;

use dlock::lock::{ClaimStatus, Deadline};
use dlock::store::{Pace, Wait};
use dlock::{Client, Error, host};
use futures::future::join_all;

use crate::fixture::*;
use crate::support::{Direction, Kind, Proxy, Server, eventually};

#[tokio::test]
async fn a_holder_stops_before_its_session_expires() {
    let server = impatient_server().await;
    let (proxy, proxied) = Proxy::for_url(&server.url());
    let (cut_off, rival, key) = (open(&proxied), open(&server.url()), key("lock"));
    init(&rival).await;
    let holder = request("holder", LONG);
    let token = hold(&cut_off, &key, &holder).await.token;
    let renew = async || cut_off.renew(&key, &holder.ticket, token, true).await;
    let sent = host::now();
    let grant = renew().await.unwrap();
    assert!(grant.valid_for <= Duration::from_secs(6), "{grant:?} outlasts the session");
    assert!(!rival.health().await.unwrap().warnings.is_empty());

    proxy.black_hole();
    assert!(hold(&rival, &key, &request("rival", LONG)).await.token > token);
    assert!(host::now() > Deadline::new(sent, &grant).stop_by);
    assert!(host::now() < sent + LONG, "the lease ended it, and not the session");

    proxy.heal();
    assert!(matches!(answered(renew).await, Err(Error::Lost(_))));
    cycle(&cut_off, &self::key("other")).await;
}

#[tokio::test]
async fn a_waiter_whose_claim_expired_is_never_told_that_it_holds() {
    let url = new_root();
    let (proxy, proxied) = Proxy::for_url(&url);
    let (cut_off, other, key) = (open(&proxied), open(&url), key("lock"));
    let (holder, waiter) = (request("holder", LONG), request("waiter", SHORT));
    hold(&other, &key, &holder).await;
    let waiting = cut_off.claim(&key, &waiter, Wait::ThenStay(PATIENCE));
    let overtaking = async {
        eventually("the waiter", PATIENCE, async || names(&other, &key).await.len() == 2).await;
        proxy.black_hole();
        release(&other, &key, &holder).await;
        cycle(&other, &key).await;
        proxy.heal();
    };
    let (answer, ()) = tokio::join!(waiting, overtaking);
    assert!(matches!(answer, Err(Error::Lost(_) | Error::Unreachable(_))), "{answer:?}");
}

#[tokio::test]
async fn a_hung_connection_is_replaced_and_the_lock_kept() {
    let (proxy, proxied) = Proxy::for_url(&new_root());
    let lease = Duration::from_secs(9);
    let guard = Client::new(open(&proxied)).lock("lock").lease(lease).acquire().await.unwrap();
    let mut lease_state = guard.lease_state();
    let first = lease_state.borrow().deadline.stop_by;
    proxy.hang_existing();
    let _ = lease_state.wait_for(|now| now.lost.is_some() || now.deadline.stop_by > first).await;
    assert!(guard.is_held());
}

#[tokio::test]
async fn a_server_with_no_connection_to_spare_is_waited_for_with_back_off() {
    let server = Server::start(Kind::Zookeeper, &["maxClientCnxns=1"]).await;
    let (proxy, proxied) = Proxy::for_url(&server.url());
    let (foreign_holder, late) = (plain_client(&server.url()).await, open(&proxied));
    // However fast a caller repeats, each try waits longer than the last: here 1.2 s or more in all.
    let started = host::now();
    for _ in 0..8 {
        let refused = late.init().await;
        let names_it = |why: &str| why.contains("maxClientCnxns");
        assert!(matches!(&refused, Err(Error::Unreachable(why)) if names_it(why)), "{refused:?}");
    }
    assert!(host::now() - started > Duration::from_secs(1));
    assert!(proxy.connections() <= 16, "{} connections", proxy.connections());

    drop(foreign_holder);
    init(&late).await;
    cycle(&late, &key("lock")).await;
}

#[tokio::test]
async fn a_join_whose_answer_is_lost_makes_one_claim() {
    let url = new_root();
    let (proxy, proxied) = Proxy::for_url(&url);
    let (backend, observer, key) = (open(&proxied), open(&url), key("lock"));
    let (plain, holder) = (plain_client(&url).await, request("holder", LONG));
    cycle(&backend, &key).await;

    proxy.black_hole_one_way(Direction::ToClient);
    let losing = async {
        let joined = async || observer.inspect(&key).await.ok()?.claims.first()?.token();
        let token = eventually("the join", PATIENCE, joined).await;
        proxy.disconnect();
        proxy.heal();
        token
    };
    let (grant, token) = tokio::join!(hold(&backend, &key, &holder), losing);
    assert_eq!(grant.token, token);
    assert_eq!(plain.list_children("/lock").await.unwrap().len(), 1);
}

#[tokio::test]
async fn one_claim_joined_through_many_processes_at_once_is_one_node() {
    let url = new_root();
    let backends: Vec<_> = (0..4).map(|_| open(&url)).collect();
    let (key, holder) = (key("lock"), request("holder", LONG));
    let grants = join_all(backends.iter().map(|backend| hold(backend, &key, &holder))).await;
    assert!(grants.iter().all(|grant| grant.token == grants[0].token), "{grants:?}");
    assert_eq!(plain_client(&url).await.list_children("/lock").await.unwrap().len(), 1);
}

#[tokio::test]
async fn claims_outlive_the_session_that_made_them() {
    let server = impatient_server().await;
    let (first, second, key) = (open(&server.url()), open(&server.url()), key("lock"));
    init(&first).await;
    let [holder, next, last, left] = ["holder", "next", "last", "left"].map(|n| request(n, LONG));
    let token = hold(&first, &key, &holder).await.token;
    for waiter in [&left, &next, &last] {
        queue(&first, &key, waiter).await;
    }
    drop(first);

    let only_the_adopted_remain = async || {
        second.renew(&key, &holder.ticket, token, true).await.unwrap();
        queue(&second, &key, &last).await;
        queue(&second, &key, &next).await;
        names(&second, &key).await == ["holder", "next", "last"]
    };
    eventually("the first session's end", PATIENCE, only_the_adopted_remain).await;
    release(&second, &key, &holder).await;
    assert!(hold(&second, &key, &next).await.token > token);
}

#[tokio::test]
async fn a_vanished_holder_is_replaced_after_its_lease_and_not_its_session() {
    let url = new_root();
    let (vanishing, rival, key) = (open(&url), open(&url), key("lock"));
    let sent = host::now();
    let grant = hold(&vanishing, &key, &request("holder", SHORT)).await;
    drop(vanishing);
    // The session lasts a minute, and this waits for half of that.
    assert!(hold(&rival, &key, &request("rival", LONG)).await.token > grant.token);
    assert!(host::now() > Deadline::new(sent, &grant).stop_by);
}

#[tokio::test]
async fn claims_by_a_heartbeat_cost_nothing_and_need_no_session() {
    const CLAIMS: usize = 200;
    let server = impatient_server().await;
    let (proxy, proxied) = Proxy::for_url(&server.url());
    let (maker, standby) = (open(&server.url()), open(&proxied));
    init(&maker).await;
    let lease = Duration::from_secs(10);
    let mut standby_beat = standby.heartbeat("team", "cluster", lease);
    let reference = renewal(&mut standby_beat).await.reference;
    let elected = request_by(&mut maker.heartbeat("team", "cluster", lease), "elected").await;
    assert_eq!(elected.heartbeat, Some(reference));
    let keys: Vec<_> = (0..CLAIMS).map(|number| key(&format!("lock-{number}"))).collect();
    join_all(keys.iter().map(|key| hold(&maker, key, &elected))).await;
    hold(&maker, &key("marker"), &request("marker", LONG)).await;

    let (heard, mut hearing) = tokio::sync::mpsc::unbounded_channel();
    let listener: dlock::store::RecordListener =
        Arc::new(move |_, record| drop(heard.send(record)));
    let follow = |key| standby.follow(key, Pace::Relaxed, listener.clone());
    let _following: Vec<_> = keys.iter().map(follow).collect();
    for _ in 0..CLAIMS {
        hearing.recv().await.unwrap().unwrap();
    }
    let (settled, observer) = (proxy.bytes(Direction::ToServer), open(&server.url()));
    drop(maker);
    let session_ended = async || names(&observer, &key("marker")).await.is_empty();
    eventually("the maker's session to end", PATIENCE, session_ended).await;
    let sent = proxy.bytes(Direction::ToServer) - settled;
    assert!(sent < 400 * CLAIMS as u64, "idle claims cost {sent} bytes");
    let busy = observer.claim(&keys[0], &request("rival", LONG), Wait::ThenGiveUp(SHORT)).await;
    assert!(matches!(busy, Ok(ClaimStatus::Busy(_))), "{busy:?}");

    drop(standby_beat);
    let all_gone = async || names(&observer, &keys[CLAIMS - 1]).await.is_empty();
    eventually("the claims to end with their heartbeat", PATIENCE, all_gone).await;
}
