//! What a `LockBackend` and its locks say when something is wrong, and how they heal.

use std::fs::read_to_string;
use std::time::Duration;

use kube::ResourceExt;
use serde_json::json;

use crate::site::{PATIENCE, Site, acquire};
use crate::support::{Kind, Proxy, Server, Store, TestCa, eventually, free_port, unique};

#[tokio::test]
async fn each_store_reports_its_version_once() {
    let site = Site::new().await;
    let _replica = site.start().await;
    let mut reported = Vec::new();
    for store in Store::ALL {
        let name = site.backend(store).await;
        let status = site.backend_says(&name, "Reachable").await;
        let version = status.server_version.unwrap().to_lowercase();
        assert!(version.starts_with(&format!("{store:?}").to_lowercase()), "{version}");
        assert!(status.reachable && status.paused_until.is_none());
        let warned = status.warnings.iter().any(|warning| warning.contains("use secretRef"));
        assert_eq!(warned, store.url().contains('@'));
        reported.push(site.get_backend(&name).await);
    }
    // Long enough for another check of each.
    tokio::time::sleep(Duration::from_secs(7)).await;
    for before in reported {
        assert_eq!(site.get_backend(&before.name_any()).await, before);
    }
}

#[tokio::test]
async fn each_fault_is_named_and_heals_and_no_password_shows() {
    let site = Site::new().await;
    let replica = site.start().await;
    let both_say = async |reason, cause| {
        let status = site.backend_says(&site.backend, reason).await;
        let on_lock = site.lock_says("work", Some(reason)).await;
        assert!(!status.reachable && status.conditions[0].status == "False");
        for message in [&status.conditions[0].message, &on_lock] {
            assert!(message.contains(cause) && !message.contains("sesame"), "{message}");
        }
    };
    site.set_lock("work", "15s").await;
    assert!(site.lock_says("work", Some("BackendNotFound")).await.contains(&site.backend));

    site.set_backend(json!({"secretRef": {"name": "db"}})).await;
    both_say("SecretNotFound", "Secret db").await;
    site.set_secret("db", json!({"url": "ftp://me:sesame@db.invalid"})).await;
    both_say("InvalidSpec", "postgres://").await;
    let nobody = format!("postgres://me:sesame@127.0.0.1:{}/db", free_port());
    site.set_secret("db", json!({"url": nobody})).await;
    both_say("BackendUnreachable", "127.0.0.1").await;
    let url = Store::Postgres.url();
    site.set_secret("db", json!({"url": url.replace(":dlock@", ":sesame@")})).await;
    both_say("BackendRefused", "password").await;

    site.set_secret("db", json!({"url": format!("jdbc:{url}\r\n")})).await;
    site.backend_says(&site.backend, "Reachable").await;
    site.lock_says("work", None).await;
    assert!(acquire(&site.client(&replica).await, "work").await.is_held());
    let events = site.kubectl(&["get", "events", "-o", "yaml"]).await;
    assert!(!events.contains("sesame") && !replica.stderr().contains("sesame"));
}

#[tokio::test]
async fn a_wrong_certificate_is_named_and_heals() {
    let (ca, stranger, port) = (TestCa::generate(), TestCa::generate(), free_port());
    let files = [&ca.server.cert_file, &ca.server.key_file, &ca.ca_file];
    let [cert, key, root] = files.map(|file| file.to_str().unwrap());
    let tls = [
        ["--tls-port", &port.to_string()],
        ["--tls-cert-file", cert],
        ["--tls-key-file", key],
        ["--tls-ca-cert-file", root],
    ];
    let _redis = Server::start(Kind::Redis, tls.as_flattened()).await;
    let site = Site::new().await;
    let _replica = site.start().await;
    let trust = async |root: &TestCa| {
        let files = [&root.ca_file, &ca.client.cert_file, &ca.client.key_file];
        let [root, cert, key] = files.map(|file| read_to_string(file).unwrap());
        site.set_secret("tls", json!({"ca.crt": root, "tls.crt": cert, "tls.key": key})).await;
    };

    trust(&stranger).await;
    let url = format!("rediss://127.0.0.1:{port}");
    site.set_backend(json!({"url": url, "tls": {"secretRef": {"name": "tls"}}})).await;
    let status = site.backend_says(&site.backend, "BackendRefused").await;
    assert!(status.conditions[0].message.contains("certificate"), "{status:?}");

    trust(&ca).await;
    let status = site.backend_says(&site.backend, "Reachable").await;
    // Nobody has declared this Redis unused, so it looks as if it had lost its data.
    assert!(status.paused_until.unwrap().0 > jiff::Timestamp::now());
}

#[tokio::test]
async fn a_lock_needs_an_allowed_namespace_and_lease() {
    let site = Site::new().await;
    let replica = site.start().await;
    let client = site.client(&replica).await;
    let allowed = json!({"matchLabels": {"team": "a"}});
    site.set_backend(json!({"url": Store::Redis.url(), "namespaceSelector": allowed})).await;
    site.set_lock("work", "31s").await;
    site.lock_says("work", Some("NamespaceNotAllowed")).await;
    assert!(client.lock("work").try_acquire().await.is_err());

    site.kubectl(&["label", "namespace", site.namespace().name(), "team=a"]).await;
    assert!(site.lock_says("work", Some("LeaseTooLong")).await.contains("30s"));
    site.set_lock("work", "30s").await;
    site.lock_says("work", None).await;
    let guard = acquire(&client, "work").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_backend_that_hangs_delays_no_other() {
    let site = Site::new().await;
    let (proxy, url) = Proxy::for_url(&Store::Postgres.url());
    proxy.black_hole();
    let hanging = unique("hanging");
    site.apply_backend(&hanging, json!({"url": url})).await;
    site.set_backend(json!({"url": Store::Redis.url()})).await;
    site.set_lock("work", "15s").await;

    let replica = site.start().await;
    assert!(acquire(&site.client(&replica).await, "work").await.is_held());
    site.backend_says(&site.backend, "Reachable").await;
    site.backend_says(&hanging, "BackendUnreachable").await;

    proxy.heal();
    site.backend_says(&hanging, "Reachable").await;
    proxy.cut();
    let errors = format!(r#"dlock_backend_errors_total{{backend="{hanging}",kind="unreachable"}}"#);
    eventually("an error to count", PATIENCE, async || replica.metric(&errors).await > Some(0.0))
        .await;
}
