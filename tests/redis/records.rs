//! Records, notifications and connections on one server.

use std::sync::Arc;
use std::time::Duration;

use dlock::Error;
use dlock::store::{Change, Outcome, Step, Stored, Write};
use futures::TryStreamExt;
use tokio::time::timeout;

use crate::rig::*;
use crate::support::{Proxy, eventually};

#[tokio::test]
async fn a_full_batch_swaps_each_key_by_itself() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    let first = written(&store, write("0", None)).await.version;
    let steps: Vec<_> =
        (0..store.shape().max_batch).map(|n| Step::Write(write(&n.to_string(), None))).collect();
    let mut outcomes = store.exchange(0, &steps).await.unwrap();
    let found = Stored { version: first, value: "record".into() };
    assert_eq!(outcomes.remove(0), Ok(Outcome::Current(Some(found))));
    assert!(
        outcomes.iter().all(|o| matches!(o, Ok(Outcome::Written(w)) if w.version == first + 1))
    );

    written(&store, Write { value: None, ..write("0", Some(first)) }).await;
    assert_eq!(outcome(&store, write("0", Some(first))).await, Outcome::Current(None));
    assert_eq!(written(&store, write("0", None)).await.version, first + 3);
}

#[tokio::test]
async fn a_listing_takes_its_prefix_as_text_and_shows_damage_by_key() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    for n in 0..1200 {
        written(&store, write(&format!("{}{n}", ["[a]*", "a"][n % 2]), None)).await;
    }
    tell(&server, "HSET dlock:store k:[a]*0 junk").await;
    let listed: Vec<_> = store.list("[a]*").try_collect().await.unwrap();
    assert_eq!(listed.len(), 600);
    let damaged: Vec<_> = listed.iter().filter(|(_, stored)| stored.is_err()).collect();
    assert!(matches!(damaged[..], [(damaged, _)] if *damaged == key("[a]*0")));
    assert!(matches!(send(&store, grant("[a]*0")).await, Err(Error::Corrupt(_))));
}

#[tokio::test]
async fn a_newer_format_or_a_foreign_key_is_never_read_as_free() {
    let server = start(&[]).await;
    for (command, fault) in [
        (r#"HSET dlock:store marker {"format":2}"#, "format 2"),
        ("SET dlock:store text", "not a hash"),
    ] {
        tell(&server, command).await;
        let error = open(&server.url()).init().await.unwrap_err();
        assert!(matches!(&error, Error::Corrupt(why) if why.contains(fault)), "{error:?}");
    }
}

#[tokio::test]
async fn databases_are_separate_backends() {
    let server = start(&[]).await;
    for database in [0, 3] {
        written(&prepare(&format!("{}/{database}", server.url())).await, grant("a")).await;
    }
    let error = open(&format!("{}/99", server.url())).health().await.unwrap_err();
    assert!(error.to_string().contains("DB index"), "{error}");
}

#[tokio::test]
async fn only_writes_that_ask_are_announced_and_again_after_a_reconnect() {
    let server = start(&[]).await;
    let (writer, listener) = (prepare(&server.url()).await, open(&server.url()));
    let (sink, mut changes) = tokio::sync::mpsc::unbounded_channel();
    listener.report_to(Arc::new(move |change| drop(sink.send(change))));
    listener.max_lease().await.unwrap();
    listener.set_interest(&key("a"), true);
    let mut next = async || timeout(PATIENCE, changes.recv()).await.unwrap().unwrap();
    let mut last = None;
    for _ in 0..2 {
        assert!(matches!(next().await, Change::Touched(touched) if touched == key("a")));
        let quiet = written(&writer, write("a", last)).await.version;
        let loud =
            written(&writer, Write { notify: true, ..write("a", Some(quiet)) }).await.version;
        assert!(
            matches!(next().await, Change::Written(_, v, Some(r)) if v == loud && r == "record")
        );
        last = Some(loud);
        tell(&server, "CLIENT KILL TYPE pubsub").await;
    }
    next().await;
    listener.set_interest(&key("a"), false);
    let left = async || ask::<Vec<String>>(&server, "PUBSUB CHANNELS").await.is_empty();
    eventually("the channel to be left", PATIENCE, left).await;
}

#[tokio::test]
async fn one_connection_serves_a_lone_caller_and_a_dropped_one_is_not_reused() {
    let server = start(&[]).await;
    prepare(&server.url()).await;
    let (proxy, url) = Proxy::for_url(&server.url());
    let store = open(&url);
    store.max_lease().await.unwrap();
    written(&store, grant("a")).await;
    assert_eq!(proxy.connections(), 1);

    proxy.hang_existing();
    assert!(timeout(Duration::from_millis(50), send(&store, grant("b"))).await.is_err());
    tell(&server, "SCRIPT FLUSH").await;
    written(&store, grant("c")).await;
    assert_eq!(proxy.connections(), 2);
}

#[tokio::test]
async fn a_connection_that_the_server_closed_as_idle_costs_no_failed_try() {
    let server = start(&["--timeout", "1"]).await;
    let store = prepare(&server.url()).await;
    written(&store, grant("a")).await;
    until_says(&server, "INFO clients", "connected_clients:1\r").await;
    send(&store, grant("b")).await.unwrap();
}
