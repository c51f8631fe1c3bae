//! The limits on connections, and on the time that they may go without a request.

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::site::{PATIENCE, Site};
use crate::support::{Dialer, HttpsConnection, eventually};

const UNFINISHED: &str = "GET /openapi.json HTTP/1.1\r\nhost: dlock\r\nx-more: to come";
const NO_TIMEOUTS: [&str; 2] = ["--first-request-timeout=1h", "--idle-timeout=1h"];

/// A replica with the lock `jobs`, to which nobody has connected yet.
struct Scene {
    site: Site,
    dialer: Dialer,
}

impl Scene {
    async fn start(flags: &[&str]) -> Self {
        let site = Site::start_with(flags).await;
        site.operator.apply_lock("jobs", json!({"leaseDuration": "10m"})).await;
        let wait = ["wait", "--for=condition=Ready", "--timeout=60s", "dlock/jobs"];
        site.namespace().kubectl(&wait, "").await.unwrap();
        Self { dialer: Dialer::new(site.replica.address(), &site.operator.ca().await), site }
    }

    fn path(&self, rest: &str) -> String {
        format!("/v1/namespaces/{}/locks/jobs{rest}", self.site.namespace().name())
    }

    async fn open(&self) -> HttpsConnection {
        self.dialer.open().await.unwrap()
    }

    /// Checks the status, and returns the body.
    async fn ask(
        &self,
        connection: &mut HttpsConnection,
        (method, rest, body): (&str, &str, &str),
        expected: u16,
    ) -> String {
        let request = format!("{method} {}", self.path(rest));
        let answer = timeout(PATIENCE, connection.send(&request, &self.site.caller.token, body));
        let (status, body) = answer.await.unwrap().unwrap();
        assert_eq!(status, expected, "{request}: {body}");
        body
    }

    /// Takes the lock, and returns the body of a renewal.
    async fn acquire(&self, connection: &mut HttpsConnection) -> String {
        let held = self.ask(connection, ("PUT", "/claims/holder", ""), 200).await;
        let held: Value = serde_json::from_str(&held).unwrap();
        json!({"fencingToken": held["fencingToken"]}).to_string()
    }

    async fn wait_for_connections(&self, caller: &str, count: f64) {
        let series = format!("dlock_api_connections{{caller=\"{caller}\"}}");
        eventually(&format!("{count} {caller} connections"), PATIENCE, async || {
            let seen = self.site.replica.metric(&series).await;
            if seen == Some(count) { Ok(()) } else { Err(seen) }
        })
        .await;
    }
}

#[tokio::test]
async fn a_namespace_at_its_limit_on_connections_still_renews_and_releases() {
    let scene =
        Scene::start(&[&NO_TIMEOUTS[..], &["--max-connections-per-namespace=1"]].concat()).await;
    let (mut first, mut second) = (scene.open().await, scene.open().await);
    let renewal = scene.acquire(&mut first).await;
    for request in [("PUT", "/claims/other", ""), ("GET", "", "")] {
        let refusal = scene.ask(&mut second, request, 429).await;
        assert!(refusal.contains("1 connections (--max-connections-per-namespace)"), "{refusal}");
    }
    scene.ask(&mut second, ("PUT", "/claims/holder", &renewal), 200).await;
    scene.ask(&mut second, ("DELETE", "/claims/holder", ""), 204).await;

    drop(first);
    scene.wait_for_connections("authenticated", 0.0).await;
    scene.acquire(&mut second).await;
}

#[tokio::test]
async fn a_replica_at_its_limit_on_connections_still_renews() {
    let scene = Scene::start(&[&NO_TIMEOUTS[..], &["--max-connections=2"]].concat()).await;
    let (mut own, mut neighbours) = (scene.open().await, scene.open().await);
    let renewal = scene.acquire(&mut own).await;
    let neighbour = scene.site.cluster.namespace("neighbour").await;
    let token = neighbour.token("default", Some("dlock"), None).await;
    let answer = neighbours.send(&format!("GET {}", scene.path("")), &token, "").await;
    assert_eq!(answer.unwrap().0, 403);

    let mut third = scene.open().await;
    let refusal = scene.ask(&mut third, ("GET", "", ""), 429).await;
    assert!(refusal.contains("2 connections (--max-connections)"), "{refusal}");
    scene.ask(&mut third, ("PUT", "/claims/holder", &renewal), 200).await;
}

#[tokio::test]
async fn each_request_over_http_2_counts_as_a_connection() {
    let scene =
        Scene::start(&[&NO_TIMEOUTS[..], &["--max-connections-per-namespace=2"]].concat()).await;
    let (client, driver) = h2::client::handshake(scene.dialer.tls().await.unwrap()).await.unwrap();
    tokio::spawn(driver);
    let send = async |method: &str, rest: &str| {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("https://dlock{}", scene.path(rest)))
            .header("authorization", format!("Bearer {}", scene.site.caller.token));
        let mut ready = client.clone().ready().await.unwrap();
        let (answer, _) = ready.send_request(request.body(()).unwrap(), true).unwrap();
        answer.await.unwrap().status()
    };
    assert_eq!(send("PUT", "/claims/holder").await, 200);
    let (granted, ()) = tokio::join!(send("PUT", "/claims/waiter?wait=100s"), async {
        scene.wait_for_connections("authenticated", 2.0).await;
        assert_eq!(send("GET", "").await, 429);
        assert_eq!(send("DELETE", "/claims/holder").await, 204);
    });
    assert_eq!(granted, 200);
    scene.wait_for_connections("authenticated", 1.0).await;
}

#[tokio::test]
async fn an_answer_over_http_2_counts_until_it_is_sent_or_reset() {
    let limits = ["--max-anonymous-connections=20", "--max-connections-per-namespace=3"];
    let scene = Scene::start(&[&NO_TIMEOUTS[..], &limits].concat()).await;
    let mut holder = scene.open().await;
    let renewal = scene.acquire(&mut holder).await;
    // This client takes only the first byte of each body.
    let mut builder = h2::client::Builder::new();
    let tls = scene.dialer.as_host(2).tls().await.unwrap();
    let (client, driver) = builder.initial_window_size(1).handshake::<_, &[u8]>(tls).await.unwrap();
    let driver = tokio::spawn(driver);
    let get = async |path: &str| {
        let request = http::Request::get(format!("https://dlock{path}"))
            .header("authorization", format!("Bearer {}", scene.site.caller.token));
        let mut ready = client.clone().ready().await?;
        ready.send_request(request.body(()).unwrap(), true)?.0.await
    };
    let mut unread = vec![get(&scene.path("")).await.unwrap()];
    for _ in 0..10 {
        unread.push(get("/openapi.json").await.unwrap());
    }
    scene.wait_for_connections("authenticated", 3.0).await;
    scene.wait_for_connections("anonymous", 10.0).await;
    unread.clear();
    scene.wait_for_connections("authenticated", 2.0).await;
    scene.wait_for_connections("anonymous", 0.0).await;

    for _ in 0..30 {
        unread.extend(get("/openapi.json").await);
    }
    assert_eq!(unread.len(), 20);
    let _ = timeout(PATIENCE, driver).await.unwrap();
    scene.wait_for_connections("anonymous", 0.0).await;
    scene.ask(&mut holder, ("PUT", "/claims/holder", &renewal), 200).await;
}

#[tokio::test]
async fn oversized_headers_get_431_and_no_body() {
    let scene = Scene::start(&[]).await;
    let answer = scene.open().await.send("GET /openapi.json", &"x".repeat(16_384), "").await;
    assert_eq!(answer.unwrap(), (431, String::new()));
}

#[tokio::test]
async fn a_flood_with_no_token_closes_only_its_own_connections() {
    let scene =
        Scene::start(&[&NO_TIMEOUTS[..], &["--max-anonymous-connections=8"]].concat()).await;
    let flooding = scene.dialer.as_host(2);
    let (mut beside_flood, mut yet_to_ask) = (flooding.open().await.unwrap(), scene.open().await);
    let renewal = scene.acquire(&mut beside_flood).await;

    let mut flood = Vec::new();
    for _ in 0..20 {
        let mut connection = flooding.open().await.unwrap();
        assert_eq!(
            connection.send(&format!("GET {}", scene.path("")), "", "").await.unwrap().0,
            401
        );
        connection.write(UNFINISHED).await.unwrap();
        flood.push(connection);
    }
    let oldest = flood[..13].iter_mut().map(HttpsConnection::closed);
    timeout(PATIENCE, join_all(oldest)).await.unwrap();
    scene.wait_for_connections("anonymous", 8.0).await;
    assert_eq!(scene.site.replica.metric("dlock_api_evictions_total").await, Some(13.0));

    let newcomer = &mut flooding.open().await.unwrap();
    for connection in [&mut beside_flood, &mut yet_to_ask, newcomer] {
        scene.ask(connection, ("PUT", "/claims/holder", &renewal), 200).await;
    }
}

#[tokio::test]
async fn unfinished_bodies_for_the_webhook_count_by_their_size() {
    let webhook = ["--inject-image=dlock", "--inject-server-url=https://dlock"];
    let limit = ["--max-anonymous-connections=100"];
    let scene = Scene::start(&[&NO_TIMEOUTS[..], &webhook, &limit].concat()).await;
    let head = "POST /inject HTTP/1.1\r\nhost: dlock\r\ncontent-type: application/json\r\n\
                content-length: 4194304\r\n\r\n{";
    let (mut first, mut second) = (scene.open().await, scene.open().await);
    first.write(head).await.unwrap();
    scene.wait_for_connections("anonymous", 2.0 + 64.0).await;
    second.write(head).await.unwrap();
    timeout(PATIENCE, first.closed()).await.unwrap();
}

#[tokio::test]
async fn a_connection_that_never_finishes_a_request_is_closed() {
    let scene = Scene::start(&["--first-request-timeout=5s", "--idle-timeout=1h"]).await;
    let mut tenant = scene.open().await;
    let renewal = scene.acquire(&mut tenant).await;
    let mut unfinished = scene.open().await;
    unfinished.write(UNFINISHED).await.unwrap();
    let (mut silent, mut no_handshake) = (scene.open().await, scene.dialer.tcp().await.unwrap());
    let closed =
        async { tokio::join!(unfinished.closed(), silent.closed(), no_handshake.read_u8()) };
    timeout(PATIENCE, closed).await.unwrap().2.unwrap_err();
    scene.ask(&mut tenant, ("PUT", "/claims/holder", &renewal), 200).await;
}

#[tokio::test]
async fn an_idle_connection_is_closed_and_one_that_waits_is_not() {
    let scene = Scene::start(&["--idle-timeout=5s"]).await;
    scene.acquire(&mut scene.open().await).await;
    let mut waiter = scene.open().await;
    let wait = scene.ask(&mut waiter, ("PUT", "/claims/waiter?wait=100s", ""), 200);
    tokio::join!(wait, async {
        let is_waiting =
            async || scene.site.replica.metric("dlock_api_open_waits").await == Some(1.0);
        eventually("the wait to begin", PATIENCE, is_waiting).await;
        let mut closing = Vec::new();
        for next_request in ["", UNFINISHED] {
            let mut connection = scene.open().await;
            scene.ask(&mut connection, ("GET", "", ""), 200).await;
            connection.write(next_request).await.unwrap();
            closing.push(connection);
        }
        timeout(PATIENCE, join_all(closing.iter_mut().map(HttpsConnection::closed))).await.unwrap();
        scene.ask(&mut scene.open().await, ("DELETE", "/claims/holder", ""), 204).await;
    });
}
