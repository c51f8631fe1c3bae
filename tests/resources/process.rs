//! The operator as a process: probes, logs, metrics, outages and shutdown.

use std::time::Duration;

use serde_json::{Value, json};

use crate::site::{PATIENCE, Site, acquire, stays_held};
use crate::support::{Store, eventually};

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
