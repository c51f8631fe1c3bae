//! One server that loses data, or might.

use std::time::Duration;

use dlock::Error;
use dlock::store::{Change, Config, Epoch};

use crate::rig::*;
use crate::support::{Clock, Kind, Server, eventually};

#[tokio::test]
async fn a_restart_with_no_data_pauses_for_30_seconds_and_tokens_rise() {
    let mut server = start(&[]).await;
    prepare(&server.url()).await;
    let old = hold(&server.url()).await;
    server.wipe();
    let wiped = std::time::Instant::now();
    server.restart().await;
    succeed(&server.url(), &old).await;
    assert!(wiped.elapsed() >= Duration::from_secs(30));
    assert_eq!(health(&open(&server.url())).await.paused_for, None);
}

#[tokio::test]
async fn a_flush_begins_an_epoch_that_init_does_not_cut_short() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    let mut heard = changes(&store);
    let (before, storage_id) =
        (written(&store, append("a")).await, health(&store).await.storage_id);
    tell(&server, "FLUSHALL").await;
    assert!(pause(&store).await > LEASE);
    assert_eq!(heard.try_recv(), Ok(Change::Resync));
    let (after, start) = (written(&store, append("a")).await, epoch(&store).await.start);
    assert!(before.position < start && start < after.position);

    open(&server.url()).init().await.unwrap();
    let health = health(&store).await;
    assert!(health.paused_for.is_some());
    assert_eq!(health.storage_id, storage_id);
}

#[tokio::test]
async fn an_old_snapshot_is_not_trusted_even_for_the_longest_lease() {
    let mut server = start(&[]).await;
    let store = prepare(&server.url()).await;
    let survivor = written(&store, append("survivor")).await;
    tell(&server, "SAVE").await;
    let raised = open_with_limit(&server.url(), Duration::from_secs(30));
    let lost = written(&raised, append("lost")).await;
    server.restart().await;
    let newcomer = open(&server.url());
    assert!(pause(&newcomer).await > LEASE);
    written(&newcomer, update("survivor", &survivor)).await;
    assert!(epoch(&newcomer).await.start > lost.position);
}

#[tokio::test]
async fn init_ends_the_pause_of_a_client_that_came_first() {
    let server = start(&[]).await;
    let early = open(&server.url());
    pause(&early).await;
    prepare(&server.url()).await;
    let Epoch { paused_for, max_lease, .. } = epoch(&early).await;
    assert_eq!((paused_for, max_lease), (None, LEASE));
}

#[tokio::test]
async fn the_longest_lease_binds_every_client_and_is_at_most_30_seconds() {
    let server = start(&[]).await;
    let (first, other) = (prepare(&server.url()).await, open(&server.url()));
    assert_eq!(other.max_lease().await, Ok(LEASE));
    health(&open_with_limit(&server.url(), 2 * LEASE)).await;
    assert_eq!(epoch(&other).await.max_lease, 2 * LEASE);
    assert_eq!(health(&first).await.max_lease, 2 * LEASE);

    let too_long = Config { max_lease: Some(Duration::from_secs(31)), ..config(&server.url()) };
    let error = dlock::store::redis::open(&too_long).err().unwrap();
    assert!(error.to_string().contains("30s"), "{error}");
}

#[tokio::test]
async fn a_policy_that_evicts_claims_is_refused_by_name_until_it_is_mended() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    health(&store).await;
    tell(&server, "CONFIG SET maxmemory-policy allkeys-lru").await;
    for error in [store.health().await.unwrap_err(), open(&server.url()).init().await.unwrap_err()]
    {
        assert!(matches!(&error, Error::Refused(why) if why.contains("allkeys-lru")), "{error:?}");
    }
    tell(&server, "CONFIG SET maxmemory 1").await;
    eventually("the eviction", PATIENCE, async || ask::<u32>(&server, "DBSIZE").await == 0).await;
    tell(&server, "CONFIG SET maxmemory 0 maxmemory-policy volatile-lru").await;
    pause(&store).await;
}

#[tokio::test]
async fn a_full_server_says_so_and_changes_nothing() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    let held = written(&store, append("a")).await;
    tell(&server, "CONFIG SET maxmemory 1").await;
    let error = send(&store, update("a", &held)).await.unwrap_err();
    assert!(error.to_string().contains("OOM"), "{error}");
    tell(&server, "CONFIG SET maxmemory 0").await;
    written(&store, update("a", &held)).await;
}

#[tokio::test]
async fn steps_of_the_servers_clock_neither_end_a_pause_nor_lower_a_token() {
    let (clock, mut server) = (Clock::new(), Server::new(Kind::Redis));
    server.set_env([clock.variables(), vec![("FAKETIME_NO_CACHE", "1".into())]].concat());
    server.restart().await;
    let seconds = async || ask::<(u64, u64)>(&server, "TIME").await.0;
    let store = prepare(&server.url()).await;
    let (before, started) = (written(&store, append("a")).await, seconds().await);

    clock.set_offset(-3600);
    assert!(seconds().await < started - 3000);
    tell(&server, "FLUSHALL").await;
    assert!(written(&store, append("a")).await.position > before.position);
    clock.set_offset(3600);
    assert!(seconds().await > started + 3000);
    pause(&store).await;
    pause(&open(&server.url())).await;
}
