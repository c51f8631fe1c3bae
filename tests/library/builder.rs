//! Each setting of `Client::builder` reaches its server.

use std::fs;
use std::time::Duration;

use dlock::{Client, ClientBuilder, Compatibility, Error, Guard};

use crate::support::{TestCa, env, free_port, redis, unique};

const PATIENCE: Duration = Duration::from_secs(60);
const LEASE: Duration = Duration::from_secs(1);

async fn acquire(builder: ClientBuilder) -> dlock::Result<Guard> {
    builder.connect().await?.lock(&unique("builder")).acquire_within(PATIENCE).await
}

async fn assert_works(builder: ClientBuilder) {
    acquire(builder).await.unwrap().release().await.unwrap();
}

async fn refusal(builder: ClientBuilder) -> String {
    match acquire(builder).await {
        Err(error @ (Error::Refused(_) | Error::Invalid(_))) => error.to_string(),
        other => panic!("it was not refused: {other:?}"),
    }
}

#[tokio::test]
async fn a_user_and_password_outrank_those_in_a_database_url() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "dlock\n").unwrap();
    for url in [env::postgres_url(), env::mysql_url()] {
        let stale = url.replace("dlock:dlock@", "nobody:stale@") + "?password_file=/absent";
        let builder = Client::builder(&stale).user("dlock");
        assert_works(builder.clone().password("dlock")).await;
        assert_works(builder.password_file(file.path())).await;
        let why = refusal(Client::builder(&url).password("sesame")).await;
        assert!(why.contains("dlock") && !why.contains("sesame"), "{why}");
    }
}

#[tokio::test]
async fn a_password_guards_zookeeper_nodes() {
    let url = format!("{}-{}", env::zookeeper_url(), unique("builder"));
    let builder = Client::builder(&url.replace("zk://", "zk://me@"));
    let guard = acquire(builder.clone().password("se@:/%same")).await.unwrap();
    assert!(refusal(builder.password("barley")).await.contains("password"));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn certificates_a_password_and_a_longest_lease_reach_redis() {
    let (ca, stranger, port) = (TestCa::generate(), TestCa::generate(), free_port().to_string());
    let [ca_file, cert, key] =
        [&ca.ca_file, &ca.server.cert_file, &ca.server.key_file].map(|path| path.to_str().unwrap());
    let tls = ["--tls-ca-cert-file", ca_file, "--tls-cert-file", cert, "--tls-key-file", key];
    let options = ["--tls-port", &port, "--requirepass", "p@ss/%41"];
    let _server = redis::start(&[&options[..], &tls].concat()).await;
    let pem = |path| fs::read(path).unwrap();
    let builder = Client::builder(&format!("redis://127.0.0.1:{port}"))
        .ca_certificate(pem(&ca.ca_file))
        .client_certificate(pem(&ca.client.cert_file), pem(&ca.client.key_file))
        .password("p@ss/%41")
        .max_lease(LEASE);

    let client = builder.clone().namespace("team").holder("me").connect().await.unwrap();
    let guard = client.lock("job").lease(LEASE).acquire_within(PATIENCE).await.unwrap();
    assert_eq!((guard.key().name(), guard.holder()), ("team/job", "me"));
    assert!(refusal(builder.clone()).await.contains("limit"));
    assert!(refusal(builder.clone().password("wrong")).await.contains("password"));
    let distrustful = builder.ca_certificate(pem(&stranger.ca_file));
    assert!(refusal(distrustful).await.contains("certificate"));
}

#[tokio::test]
async fn with_compatibility_a_holder_takes_the_foreign_lock_too() {
    let builder = Client::builder(&env::redis_url()).compatibility(Compatibility::SetNX);
    let guard = acquire(builder).await.unwrap();
    let mut connection = ::redis::Client::open(env::redis_url()).unwrap().get_connection().unwrap();
    let mut is_taken = ::redis::cmd("EXISTS");
    is_taken.arg(guard.key().name());
    assert!(is_taken.query::<bool>(&mut connection).unwrap());
    guard.release().await.unwrap();
    assert!(!is_taken.query::<bool>(&mut connection).unwrap());
}

#[tokio::test]
async fn the_kubeconfig_and_its_context_can_be_chosen() {
    let builder = Client::builder("kubernetes").kubeconfig(env::kubeconfig());
    assert_works(builder.clone()).await;
    assert!(refusal(builder.clone().context("absent")).await.contains("absent"));
    assert!(refusal(builder.kubeconfig("/no/such/file")).await.contains("/no/such/file"));
}

#[tokio::test]
async fn a_setting_that_does_not_fit_is_refused_by_name() {
    let [kubernetes, postgres, zookeeper] =
        ["kubernetes", &env::postgres_url(), &env::zookeeper_url()].map(Client::builder);
    for (builder, cause) in [
        (kubernetes.clone().password("sesame"), "kubeconfig"),
        (kubernetes.clone().ca_certificate("pem"), "kubeconfig"),
        (kubernetes.max_lease(LEASE), "longest lease"),
        (postgres.clone().context("other"), "context"),
        (postgres.clone().max_lease(Duration::ZERO), "from 1s to 1h"),
        (postgres.clone().password("ses\0ame"), "NUL"),
        (postgres.clone().ca_certificate("text"), "PEM"),
        (postgres.clone().table("lock"), "a table needs"),
        (postgres.compatibility(Compatibility::Curator), "Curator"),
        (zookeeper.clone().password("sesame"), "no user"),
        (zookeeper.user("me").password_file("file"), "password file"),
    ] {
        let error = builder.connect().await.err().expect(cause);
        assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains(cause), "{error}");
    }
}
