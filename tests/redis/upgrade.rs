//! The upgrade from format 1.
//!
//! `format1.json` is the hash that the last release in that format left, with its records in hex.
//! `queue` has the holder `h0` and two waiters, `alone` has a holder whose grant was the record's
//! last write, and `finished` is kept after a run with `--at-least`.

use std::collections::BTreeMap;

use dlock::Error;
use dlock::lock::{Claim, Ending, StoredClaim};
use dlock::store::{Config, Content, Entry, needs_upgrade};
use futures::TryStreamExt;
use futures::future::join_all;
use serde_json::Value;

use crate::rig::*;
use crate::support::{Direction, Proxy, Server, eventually};

const QUEUE_TOKEN: u64 = 1798937798460502;
const ALONE_TOKEN: u64 = 1798937798460507;
const EPOCH_START: u64 = 1798937798460499;

type Hash = BTreeMap<String, Vec<u8>>;

/// A server with the fixture and this many copies of `queue`, as if it had been written there.
async fn server_in_format_1(copies: usize) -> Server {
    let server = start(&[]).await;
    let info: String = ask(&server, "INFO").await;
    let fact = |name| info.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let fixture: BTreeMap<String, String> =
        serde_json::from_str(include_str!("format1.json")).unwrap();
    let mut marker: Value = serde_json::from_str(&fixture["marker"]).unwrap();
    marker["run_id"] = fact("run_id:").into();
    marker["replication_id"] = fact("master_replid:").into();
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let mut hash = Hash::new();
    for (field, text) in &fixture {
        let bytes = match field.starts_with("k:") {
            true => text.as_bytes().chunks(2).map(byte).collect(),
            false => text.clone().into_bytes(),
        };
        hash.insert(field.clone(), bytes);
    }
    hash.insert("marker".into(), marker.to_string().into());
    let queue = hash["k:queue"].clone();
    hash.extend((0..copies).map(|n| (format!("k:copy{n}"), queue.clone())));
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    redis::cmd("HSET").arg("dlock:store").arg(hash).exec(&mut connection).unwrap();
    server
}

async fn marker(server: &Server) -> Value {
    serde_json::from_str(&ask::<String>(server, "HGET dlock:store marker").await).unwrap()
}

fn claims(entries: &[Entry]) -> Vec<Claim> {
    let claim = |entry: &Entry| match &entry.content {
        Ok(Content::Claim(bytes)) => StoredClaim::decode(bytes).unwrap().claim,
        other => panic!("not a claim: {other:?}"),
    };
    entries.iter().map(claim).collect()
}

fn assert_is_the_queue(entries: &[Entry]) {
    let claims = claims(entries);
    let found: Vec<_> = claims.iter().map(|c| (c.request.holder.as_str(), c.token())).collect();
    assert_eq!(found, [("h0", Some(QUEUE_TOKEN)), ("h1", None), ("h2", None)]);
    assert!(entries[0].id.position > ALONE_TOKEN);
}

#[tokio::test]
async fn holders_queues_and_tokens_carry_over_with_no_pause() {
    let server = server_in_format_1(0).await;
    let stamp: String = ask(&server, "HGET dlock:store stamp").await;
    let store = open(&server.url());
    let epoch = epoch(&store).await;
    assert_eq!((epoch.start, epoch.paused_for), (EPOCH_START, None));
    assert_eq!(health(&store).await.storage_id, "2b2a975826c3ad78");
    let queue = entries(&store, "queue").await;
    assert_is_the_queue(&queue);
    assert_eq!(claims(&entries(&store, "alone").await)[0].token(), Some(ALONE_TOKEN));
    let finished = claims(&entries(&store, "finished").await);
    assert!(matches!(finished[0].ending(), Some(Ending::KeptUntil(_))));
    assert!(written(&store, append("queue")).await.position > queue[2].id.position);

    // The earlier release checks the stamp in each batch, and the format when the stamp differs.
    assert_ne!(ask::<String>(&server, "HGET dlock:store stamp").await, stamp);
    assert_eq!(marker(&server).await["format"], 2);
}

#[tokio::test]
async fn a_program_that_only_looks_leaves_format_1_as_it_is() {
    let server = server_in_format_1(0).await;
    let before: Hash = ask(&server, "HGETALL dlock:store").await;
    let looking = Config { upgrades: false, ..config(&server.url()) };
    let store = dlock::store::redis::open(&looking).unwrap();
    assert_eq!(store.max_lease().await, Err(needs_upgrade()));
    assert_eq!(store.health().await, Err(needs_upgrade()));
    assert_eq!(send(&store, read("queue")).await, Err(needs_upgrade()));
    assert_eq!(store.list("").try_collect::<Vec<_>>().await, Err(needs_upgrade()));
    assert_eq!(ask::<Hash>(&server, "HGETALL dlock:store").await, before);

    let listed: Vec<_> = open(&server.url()).list("queue").try_collect().await.unwrap();
    assert_is_the_queue(listed[0].1.as_ref().unwrap());
    assert_is_the_queue(&entries(&store, "queue").await);
}

#[tokio::test]
async fn a_damaged_record_stops_only_its_key() {
    let server = server_in_format_1(0).await;
    tell(&server, &format!("HSET dlock:store k:alone {ALONE_TOKEN}junk k:short 1")).await;
    let store = open(&server.url());
    assert_is_the_queue(&entries(&store, "queue").await);
    for step in [read("alone"), append("alone"), append("short")] {
        assert!(matches!(send(&store, step).await, Err(Error::Corrupt(_))));
    }
}

#[tokio::test]
async fn records_that_have_lost_their_marker_carry_over_into_a_new_epoch() {
    let server = server_in_format_1(0).await;
    tell(&server, "HDEL dlock:store marker").await;
    let store = open(&server.url());
    pause(&store).await;
    assert_is_the_queue(&entries(&store, "queue").await);
}

#[tokio::test]
async fn racing_processes_finish_the_upgrade_of_one_that_died() {
    const COPIES: usize = 20_000;
    let server = server_in_format_1(COPIES).await;
    let fields = async || ask::<usize>(&server, "HLEN dlock:store").await;
    let (before, (proxy, url)) = (fields().await, Proxy::for_url(&server.url()));
    let dying = open(&url);
    let half_way = async {
        while proxy.bytes(Direction::ToServer) < 1_000_000 {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        ended = send(&dying, read("queue")) => panic!("the upgrade ended: {ended:?}"),
        () = half_way => {}
    }
    drop(dying);
    assert!(fields().await > before);
    assert_eq!(marker(&server).await["upgrading"], true);

    let racer = async |n: usize| {
        let store = open(&server.url());
        let joined = written(&store, append(&format!("new{n}"))).await;
        let epoch = epoch(&store).await;
        assert_eq!((epoch.start, epoch.paused_for), (EPOCH_START, None));
        outcome(&store, remove(&format!("new{n}"), &joined)).await;
    };
    join_all((0..3).map(racer)).await;
    let store = open(&server.url());
    let list = async || store.list("copy").try_collect::<Vec<_>>().await;
    let listed = eventually("a listing", PATIENCE, list).await;
    assert_eq!(listed.len(), COPIES);
    listed.iter().for_each(|(_, entries)| assert_is_the_queue(entries.as_ref().unwrap()));
    assert_eq!(fields().await, before + 3 * (COPIES + 1));
}
