//! The operator as a process: probes, logs, metrics, outages and shutdown.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::site::{PATIENCE, Site, acquire, stays_held};
use crate::support::{Dialer, Proxy, Store, eventually};

#[tokio::test]
async fn it_waits_for_the_api_server_at_the_start_and_then_does_without_it() {
    let site = Site::new().await;
    site.set_backend(json!({"url": Store::Postgres.url()})).await;
    site.set_lock("work", "5s").await;
    let proxy = site.proxy();
    proxy.cut();
    let replica = site.launch(Some(&proxy), &[]).await;
    eventually("it to be alive", PATIENCE, async || replica.get("/healthz").await).await;
    assert!(replica.get("/readyz").await.is_err());

    proxy.heal();
    replica.wait_ready().await;
    let client = site.client(&replica).await;
    let first = acquire(&client, "work").await;
    proxy.cut();
    stays_held(&first, Duration::from_secs(7)).await;
    let token = first.token();
    first.release().await.unwrap();
    assert!(acquire(&client, "work").await.token() > token);
    replica.get("/readyz").await.unwrap();

    site.set_lock("made-meanwhile", "5s").await;
    proxy.heal();
    drop(acquire(&client, "made-meanwhile").await);
}

#[tokio::test]
async fn it_logs_json_and_counts_requests_without_naming_locks() {
    let site = Site::new().await;
    let replica = site.start().await;
    site.set_backend(json!({"url": Store::Redis.url()})).await;
    site.set_lock("nightly", "15s").await;
    acquire(&site.client(&replica).await, "nightly").await.release().await.unwrap();

    let name = &site.backend;
    let releases =
        format!(r#"dlock_backend_request_seconds_count{{backend="{name}",operation="release"}}"#);
    assert!(replica.metric(&releases).await >= Some(1.0));
    assert_eq!(
        replica.metric(&format!(r#"dlock_backend_up{{backend="{name}"}}"#)).await,
        Some(1.0)
    );
    assert!(!replica.get("/metrics").await.unwrap().contains("nightly"));

    replica.stop().await;
    for line in replica.stderr().lines() {
        assert!(serde_json::from_str::<Value>(line).unwrap()["message"].is_string(), "{line}");
    }
    let binding = format!("configmap/dlock-backend-{name}");
    assert!(!site.kubectl(&["get", &binding, "-o", "yaml"]).await.contains("replica-"));
}

#[tokio::test]
async fn an_object_that_cannot_be_read_stops_no_other() {
    let site = Site::new().await;
    let spoil = async |name| {
        site.apply_lock(name, json!({})).await;
        let patch = r#"{"status": {"waiters": -1}}"#;
        site.kubectl(&[
            "patch",
            "dlock",
            name,
            "--subresource=status",
            "--type=merge",
            "-p",
            patch,
        ])
        .await;
    };
    spoil("listed").await;
    let replica = site.start().await;
    spoil("watched").await;
    site.apply_lock("sound", json!({})).await;
    assert!(acquire(&site.client(&replica).await, "sound").await.is_held());
}

#[tokio::test]
async fn it_says_why_it_does_not_trust_the_api_server() {
    let site = Site::new().await;
    // Another replica serves as a server whose certificate the cluster's CA did not sign.
    let other = site.start().await;
    let (proxy, _) = Proxy::for_url(&other.url());
    let replica = site.launch(Some(&proxy), &[]).await;
    let warning = eventually("a warning", PATIENCE, async || {
        replica.stderr().lines().find(|line| line.contains("will try again")).map(String::from)
    });
    let warning = warning.await;
    assert!(warning.contains("invalid peer certificate"), "{warning}");
}

#[tokio::test]
async fn a_flood_of_the_metrics_port_closes_only_its_own_connections() {
    const UNFINISHED: &[u8] = b"GET /healthz HTTP/1.1\r\nhost: dlock\r\n";
    let site = Site::new().await;
    let replica = site.start().await;
    let kubelet = Dialer::new(replica.metrics_address(), "");
    let begin = async |dialer: &Dialer| {
        let mut connection = dialer.tcp().await.unwrap();
        connection.write_all(UNFINISHED).await.unwrap();
        connection
    };
    let rest_of = async |connection: &mut TcpStream| {
        let mut answer = Vec::new();
        let _ = timeout(PATIENCE, connection.read_to_end(&mut answer)).await.unwrap();
        String::from_utf8(answer).unwrap()
    };
    let (mut probe, mut flood) = (begin(&kubelet).await, Vec::new());
    for _ in 0..100 {
        flood.push(begin(&kubelet.as_host(2)).await);
    }
    assert_eq!(rest_of(&mut flood[0]).await, "");
    // The probe is older than the connection that was closed, so no time-out did that.
    probe.write_all(b"\r\n").await.unwrap();
    assert!(rest_of(&mut probe).await.starts_with("HTTP/1.1 200"));
    replica.get("/metrics").await.unwrap();

    let mut oversized = begin(&kubelet).await;
    oversized.write_all(&vec![b'x'; 8192 - UNFINISHED.len()]).await.unwrap();
    assert!(rest_of(&mut oversized).await.starts_with("HTTP/1.1 431"));
    for connection in &mut flood {
        rest_of(connection).await;
    }
}
