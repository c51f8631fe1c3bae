//! What a move does to the tokens, and to the clients that use a storage directly.

use std::time::Duration;

use dlock::lock::MIN_LEASE;
use dlock::store::{Config, Health};
use dlock::{Client, Error, Guard};
use serde_json::json;

use crate::site::{PATIENCE, Site, acquire, redis};
use crate::support::{Kind, Proxy, Server, eventually};

const LEASE: &str = "3s";

async fn direct(site: &Site, url: &str) -> Client {
    Client::connect(url).await.unwrap().in_namespace(site.namespace().name())
}

async fn init(url: &str, flags: &[&str]) {
    let mut init = tokio::process::Command::new(env!("CARGO_BIN_EXE_dlock"));
    init.args(["init", "--backend", url]).args(flags);
    eventually("the storage to be prepared", PATIENCE, async || {
        init.output().await.unwrap().status.success()
    })
    .await;
}

/// Moves a backend through `urls`. Each was used before the first, and so has lower tokens.
async fn move_through(urls: &[String]) -> Site {
    let site = Site::new().await;
    for url in urls.iter().rev() {
        let config = Config { max_lease: Some(MIN_LEASE * 3), ..Config::new(url.parse().unwrap()) };
        let backend = dlock::engine::connect(&config).await.unwrap();
        eventually("the storage to be prepared", PATIENCE, async || backend.init().await).await;
    }
    site.set_lock("work", LEASE).await;
    let replica = site.start().await;
    let (client, mut last, mut left) = (site.client(&replica).await, 0, None);
    for url in urls {
        site.set_backend(json!({"url": url, "maxLeaseDuration": LEASE})).await;
        if let Some((old, holder)) = left.take() {
            site.backend_says(&site.backend, "BackendMoving").await;
            if url != "kubernetes" {
                let early = direct(&site, url).await;
                let take = async || early.lock("work").lease(MIN_LEASE).acquire().await;
                let early = eventually("an early direct grant", PATIENCE, take).await;
                assert!(!Guard::is_held(&holder) && early.token() > last, "two holders on {url}");
                early.release().await.unwrap();
            }
            site.backend_says(&site.backend, "Reachable").await;
            stays_stopped(&old, &holder).await;
        } else if last > 0 {
            site.backend_says(&site.backend, "BackendMoving").await;
        }
        let through_operator = acquire(&client, "work").await.token();
        let beside = direct(&site, url).await;
        let take = async || beside.lock("work").lease(MIN_LEASE * 3).acquire().await;
        let holder = eventually("a direct grant", PATIENCE, take).await;
        assert!(last < through_operator && through_operator < holder.token(), "on {url}");
        last = holder.token();
        left = (url != "kubernetes").then_some((beside, holder));
    }
    site
}

async fn stays_stopped(old: &Client, holder: &Guard) {
    assert!(!holder.is_held(), "a direct client holds on the storage that was left");
    let refusal = old.lock("other").lease(MIN_LEASE).acquire().await.err();
    assert!(
        matches!(&refusal, Some(Error::Refused(why)) if why.contains("has moved")),
        "{refusal:?}"
    );
}

#[tokio::test]
async fn tokens_rise_and_the_old_storage_stops_through_every_kind_of_move() {
    let start = |kind| Server::start(kind, &[]);
    let (postgres, zookeeper, mysql, redis) =
        tokio::join!(start(Kind::Postgres), start(Kind::Zookeeper), start(Kind::Mysql), redis());
    let urls =
        [&postgres, &zookeeper, &mysql, &redis, &zookeeper, &postgres, &redis].map(Server::url);
    let site = move_through(&urls).await;

    for url in [zookeeper.url(), mysql.url()] {
        init(&url, &["--reopen"]).await;
        let reopened = direct(&site, &url).await;
        let take = async || reopened.lock("other").lease(MIN_LEASE).acquire().await;
        assert!(
            eventually("a grant on storage that was opened again", PATIENCE, take).await.is_held()
        );
    }
}

#[tokio::test]
async fn tokens_rise_through_a_move_onto_kubernetes_and_off_it() {
    let (first, last) = (redis().await, redis().await);
    move_through(&[first.url(), "kubernetes".into(), last.url()]).await;
}

async fn health(server: &Server) -> dlock::Result<Health> {
    dlock::engine::connect(&Config::new(server.url().parse().unwrap())).await?.health().await
}

async fn wait_until_closed(server: &Server) {
    let is_closed = async || health(server).await.is_ok_and(|it| it.has_moved);
    eventually("the storage to close", PATIENCE, is_closed).await;
}

/// Points the backend at `url`, which leads to `server`, and waits until that is open.
async fn begin_move(site: &Site, server: &Server, url: &str, max_lease: &str) {
    site.set_backend(json!({"url": url, "maxLeaseDuration": max_lease})).await;
    let is_open = async || health(server).await.is_ok_and(|it| !it.has_moved);
    eventually("the storage to open", PATIENCE, is_open).await;
}

/// Moves a backend from `first` to `second`. A move off `second` then takes 20 s, which leaves
/// time to change it.
async fn move_once(site: &Site, first: &Server, second: &Server) {
    begin_move(site, first, &first.url(), LEASE).await;
    site.backend_says(&site.backend, "Reachable").await;
    begin_move(site, second, &second.url(), "20s").await;
    wait_until_closed(first).await;
    site.backend_says(&site.backend, "Reachable").await;
}

#[tokio::test]
async fn a_storage_that_a_move_opened_is_closed_again_when_the_move_is_undone() {
    let (first, second) = (redis().await, redis().await);
    let site = Site::new().await;
    site.set_lock("work", LEASE).await;
    let replica = site.start().await;
    move_once(&site, &first, &second).await;
    let token = acquire(&site.client(&replica).await, "work").await.token();

    begin_move(&site, &first, &first.url(), LEASE).await;
    wait_until_closed(&second).await;
    begin_move(&site, &second, &second.url(), "20s").await;
    assert!(health(&first).await.unwrap().has_moved);
    assert!(acquire(&site.client(&replica).await, "work").await.token() > token);
}

#[tokio::test]
async fn an_abandoned_storage_that_cannot_be_reached_is_closed_when_it_can() {
    let (first, second) = (redis().await, redis().await);
    let (proxy, through_proxy) = Proxy::for_url(&first.url());
    let site = Site::new().await;
    let _replica = site.start().await;
    move_once(&site, &first, &second).await;

    begin_move(&site, &first, &through_proxy, LEASE).await;
    wait_until_closed(&second).await;
    proxy.cut();
    begin_move(&site, &second, &second.url(), "20s").await;
    site.backend_says(&site.backend, "Reachable").await;
    assert!(!health(&first).await.unwrap().has_moved);
    proxy.heal();
    wait_until_closed(&first).await;
}

#[tokio::test]
async fn every_later_pause_of_a_move_covers_the_leases_of_a_storage_that_it_abandoned() {
    let (first, second, third, fourth) = tokio::join!(redis(), redis(), redis(), redis());
    let site = Site::new().await;
    let _replica = site.start().await;
    move_once(&site, &first, &second).await;

    begin_move(&site, &first, &first.url(), "30s").await;
    wait_until_closed(&second).await;
    for next in [&third, &fourth] {
        begin_move(&site, next, &next.url(), LEASE).await;
        eventually("a pause as long as the abandoned storage's leases", PATIENCE, async || {
            let left = health(next).await.unwrap().paused_for.unwrap_or_default();
            if left > Duration::from_secs(21) { Ok(()) } else { Err(left) }
        })
        .await;
    }
}
