//! Passwords, ACLs and TLS.

use std::fs;

use dlock::Error;
use dlock::store::{Config, Tls};
use zookeeper_client as zk;

use crate::fixture::*;
use crate::support::{Kind, Server, TestCa, free_port};

async fn refusal(backend: &Shared) -> String {
    match answered(async || backend.health().await).await {
        Err(Error::Refused(why)) => why.to_string(),
        other => panic!("it was not refused: {other:?}"),
    }
}

/// The password `se@same` works on `url`, and keeps everybody else from its nodes.
async fn check_password(url: &str, options: &str) {
    let with = |password| open(&(url.replace("zk://", &format!("zk://me:{password}@")) + options));
    let owner = with("se%40same");
    init(&owner).await;
    hold(&owner, &key("lock"), &request("holder", LONG)).await;
    assert_eq!(names(&with("se%40same"), &key("lock")).await, ["holder"]);

    let why = refusal(&with("barley")).await;
    assert!(why.contains("password") && !why.contains("barley"), "{why}");
    refusal(&open(url)).await;
    assert_eq!(plain_client(url).await.list_children("/lock").await, Err(zk::Error::NoAuth));
}

#[tokio::test]
async fn a_digest_password_guards_the_nodes() {
    check_password(&new_root(), "").await;
}

#[tokio::test]
async fn a_sasl_password_guards_the_nodes() {
    let mut server = Server::new(Kind::Zookeeper);
    let jaas = server.directory().join("jaas.conf");
    let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
    fs::write(&jaas, format!("Server {{ {module} required user_me=\"se@same\"; }};")).unwrap();
    server.set_options(&[
        format!("-Djava.security.auth.login.config={}", jaas.display()),
        "authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider".into(),
    ]);
    server.restart().await;
    check_password(&server.url(), "?auth=sasl").await;
}

#[tokio::test]
async fn tls_checks_both_certificates() {
    let (ca, stranger, port) = (TestCa::generate(), TestCa::generate(), free_port());
    let read = |file| fs::read(file).unwrap();
    let mut server = Server::new(Kind::Zookeeper);
    let store = server.directory().join("server.pem");
    fs::write(&store, [read(&ca.server.key_file), read(&ca.server.cert_file)].concat()).unwrap();
    server.set_options(&[
        format!("secureClientPort={port}"),
        "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory".into(),
        format!("ssl.keyStore.location={}", store.display()),
        format!("ssl.trustStore.location={}", ca.ca_file.display()),
        "ssl.trustStore.type=PEM".into(),
    ]);
    server.restart().await;

    let url = format!("zks://127.0.0.1:{port}/dlock?acl=creator");
    let with = |roots: &TestCa, issuer: &TestCa| {
        let identity = (fs::read(&issuer.client.cert_file), fs::read(&issuer.client.key_file));
        let identity = identity.0.ok().zip(identity.1.ok());
        open_with(&Config {
            tls: Tls { ca: fs::read(&roots.ca_file).ok(), identity },
            ..config(&url)
        })
    };
    let trusted = with(&ca, &ca);
    init(&trusted).await;
    hold(&trusted, &key("lock"), &request("holder", LONG)).await;
    let [roots, cert, key_file] =
        [&ca.ca_file, &ca.client.cert_file, &ca.client.key_file].map(|file| file.display());
    let by_files = open(&format!("{url}&ca={roots}&cert={cert}&key={key_file}"));
    assert_eq!(names(&by_files, &key("lock")).await, ["holder"]);
    let plain = plain_client(&server.url()).await;
    assert_eq!(plain.list_children("/lock").await, Err(zk::Error::NoAuth));

    let why = refusal(&with(&stranger, &ca)).await;
    assert!(why.contains("certificate"), "{why}");
    let why = refusal(&with(&ca, &stranger)).await;
    assert!(why.contains("TLS"), "{why}");
}
