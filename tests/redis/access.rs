//! Passwords, ACL rights and TLS.

use std::fs;

use dlock::store::{Change, Compatibility, Config, Interest, Outcome, Tls};
use dlock::{Client, Error};
use futures::TryStreamExt;
use tokio::time::timeout;

use crate::rig::*;
use crate::support::{TestCa, env, eventually, free_port};

async fn refusal(config: &Config) -> String {
    match dlock::store::redis::open(config).unwrap().health().await {
        Err(Error::Refused(why)) => why.to_string(),
        other => panic!("not refused: {other:?}"),
    }
}

#[tokio::test]
async fn a_wrong_or_missing_password_is_refused_and_not_shown() {
    let server = start(&["--requirepass", "p@ss/word"]).await;
    let url = |login: &str| format!("redis://{login}{}", server.address());
    let why = refusal(&config(&url(":sesame@"))).await;
    assert!(why.contains("password") && !why.contains("sesame"), "{why}");
    assert!(refusal(&config(&url(""))).await.contains("needs a password"));
    written(&prepare(&format!("{}\r\n", url(":p%40ss%2Fword@"))).await, append("a")).await;
}

#[tokio::test]
async fn a_password_file_is_read_at_each_connect() {
    let (server, file) =
        (start(&["--requirepass", "new"]).await, tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "old").unwrap();
    let store = open(&format!("{}?password_file={}", server.url(), file.path().display()));
    assert!(matches!(store.health().await, Err(Error::Refused(_))));
    fs::write(&file, "new\n").unwrap();
    written(&store, append("a")).await;
}

#[tokio::test]
async fn the_documented_rights_are_enough_and_a_missing_one_is_named() {
    let (server, replica) = tokio::join!(start(&[]), start(&[]));
    replicate(&replica, &server).await;
    let page = fs::read_to_string(env::repository_path("docs/backends/redis.md")).unwrap();
    tell(&server, page.lines().find(|line| line.starts_with("ACL SETUSER dlock ")).unwrap()).await;
    let url = format!("redis://dlock:PASSWORD@{}/1", server.address());
    let store = prepare(&url).await;
    contend(&url).await;
    written(&store, append("a")).await;
    written(&store, append("a")).await;
    let mut heard = changes(&store);
    store.set_interest(&key("a"), Interest::Key);
    assert_eq!(timeout(PATIENCE, heard.recv()).await, Ok(Some(Change::Touched(key("a")))));
    store.list("").try_collect::<Vec<_>>().await.unwrap();
    assert_eq!(ask::<Vec<redis::Value>>(&server, "ACL LOG").await, []);

    tell(&server, "ACL SETUSER dlock -info").await;
    assert!(refusal(&config(&url)).await.contains("'info'"));
}

#[tokio::test]
async fn the_documented_rights_are_enough_beside_set_nx() {
    let server = start(&[]).await;
    let page = fs::read_to_string(env::repository_path("docs/backends/redis.md")).unwrap();
    for rule in page.lines().filter(|line| line.starts_with("ACL SETUSER dlock ")) {
        tell(&server, rule).await;
    }
    let url = format!("redis://dlock:PASSWORD@{}", server.address());
    prepare(&url).await;
    let config = Config { compatibility: Some(Compatibility::SetNX), ..config(&url) };
    let client = Client::new(dlock::engine::connect(&config).await.unwrap());
    let lock = || client.lock("lock:job").lease(LEASE);

    let guard = lock().acquire_within(PATIENCE).await.unwrap();
    let expiry = async || ask::<i64>(&server, "PEXPIRETIME lock:job").await;
    let first = expiry().await;
    eventually("an extension", PATIENCE, async || expiry().await > first).await;
    guard.release().await.unwrap();
    tell(&server, "SET lock:job theirs").await;
    let refusal = lock().try_acquire().await.unwrap_err().to_string();
    assert!(refusal.contains("held by SetNX (theirs)"), "{refusal}");
    assert_eq!(ask::<Vec<redis::Value>>(&server, "ACL LOG").await, []);
}

#[tokio::test]
async fn locks_work_without_channel_rights_and_without_resp3() {
    let no_channels = start(&[]).await;
    tell(&no_channels, "ACL SETUSER default resetchannels").await;
    for server in [no_channels, start(&["--rename-command", "HELLO", ""]).await] {
        let store = prepare(&server.url()).await;
        store.set_interest(&key("a"), Interest::Key);
        for count in 1..=3 {
            written(&store, append("a")).await;
            let found = send(&store, read("a")).await.unwrap();
            assert!(matches!(found, Outcome::Read(entries) if entries.len() == count));
        }
        let holder = hold(&server.url()).await;
        let release = async {
            let waits = async || entries(&store, "job").await.len() == 2;
            eventually("the waiter to join", PATIENCE, waits).await;
            holder.release().await.unwrap();
        };
        let url = server.url();
        assert!(tokio::join!(hold(&url), release).0.is_held());
    }
}

#[tokio::test]
async fn tls_checks_the_server_and_shows_a_client_certificate() {
    let (ca, stranger, port) = (TestCa::generate(), TestCa::generate(), free_port().to_string());
    let [ca_file, cert_file, key_file, client_cert, client_key] = [
        &ca.ca_file,
        &ca.server.cert_file,
        &ca.server.key_file,
        &ca.client.cert_file,
        &ca.client.key_file,
    ]
    .map(|path| path.to_str().unwrap());
    let files =
        ["--tls-ca-cert-file", ca_file, "--tls-cert-file", cert_file, "--tls-key-file", key_file];
    let _server = start(&[&["--tls-port", &port][..], &files].concat()).await;
    let url = format!("rediss://127.0.0.1:{port}");
    let with_files =
        format!("{url}?ssl_ca_certs={ca_file}&ssl_certfile={client_cert}&ssl_keyfile={client_key}");
    prepare(&with_files).await;
    contend(&with_files).await;

    let read = |path: &str| fs::read(path).unwrap();
    let identity = Some((read(client_cert), read(client_key)));
    let with = |ca, identity| Config { tls: Tls { ca: Some(ca), identity }, ..config(&url) };
    health(&dlock::store::redis::open(&with(read(ca_file), identity.clone())).unwrap()).await;
    let why = refusal(&with(fs::read(&stranger.ca_file).unwrap(), identity)).await;
    assert!(why.contains("certificate"), "{why}");
    // The server's alert may lose a race with its closing the connection.
    let anonymous = dlock::store::redis::open(&with(read(ca_file), None)).unwrap();
    let refused = async || matches!(anonymous.health().await, Err(Error::Refused(why)) if why.contains("Certificate"));
    eventually("a refusal for want of a certificate", PATIENCE, refused).await;
    let plain = open(&format!("redis://127.0.0.1:{port}")).health().await.unwrap_err();
    assert!(plain.to_string().contains("rediss"), "{plain}");
    let garbled = dlock::store::redis::open(&with(b"text".to_vec(), None)).unwrap();
    assert!(matches!(garbled.health().await, Err(Error::Invalid(why)) if why.contains("PEM")));
}
