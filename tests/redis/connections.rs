//! How many connections a process keeps, and what it hears on them.

use std::process::Command;
use std::time::Duration;

use dlock::Error;
use dlock::store::{Action, Change, EntryId, Interest, Notify, Step};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use crate::rig::*;
use crate::support::{Process, Proxy, Server, env, eventually};

async fn next(changes: &mut UnboundedReceiver<Change>) -> Change {
    timeout(PATIENCE, changes.recv()).await.unwrap().unwrap()
}

async fn until_channels(server: &Server, expected: &[String]) {
    let are_there = async || ask::<Vec<String>>(server, "PUBSUB CHANNELS").await == expected;
    eventually(&format!("the channels {expected:?}"), PATIENCE, are_there).await;
}

/// `dlock run` on the lock `job`, with a command that ends at once.
fn run(url: &str) -> Process {
    let mut command = Command::new(env::dlock_binary());
    command.args(["run", "--backend", url, "--lease", "5s", "job", "--", "true"]);
    Process::spawn("dlock run", command)
}

#[tokio::test]
async fn only_writes_that_ask_are_announced_and_again_after_a_reconnect() {
    let server = start(&[]).await;
    let (writer, listener) = (prepare(&server.url()).await, open(&server.url()));
    let mut heard = changes(&listener);
    listener.set_interest(&key("a"), Interest::Key);
    let news = |id: &EntryId| Change::Written(key("a"), id.position, Some(id.version));
    for _ in 0..2 {
        epoch(&listener).await;
        assert_eq!(next(&mut heard).await, Change::Touched(key("a")));
        let alone = written(&writer, append("a")).await;
        let first = written(&writer, Step { notify: Notify::Always, ..update("a", &alone) }).await;
        assert_eq!(next(&mut heard).await, news(&first));
        let second = written(&writer, append("a")).await;
        assert_eq!(next(&mut heard).await, news(&second));
        let quiet = written(&writer, Step { notify: Notify::No, ..update("a", &second) }).await;
        let moved = written(&writer, step("a", Action::MoveBack(first, value("moved")))).await;
        assert_eq!(next(&mut heard).await, Change::Removed(key("a"), alone.position));
        assert_eq!(next(&mut heard).await, news(&moved));
        outcome(&writer, remove("a", &quiet)).await;
        assert_eq!(next(&mut heard).await, Change::Removed(key("a"), quiet.position));
        outcome(&writer, remove("a", &moved)).await;

        tell(&server, "CLIENT KILL TYPE pubsub").await;
        assert_eq!(next(&mut heard).await, Change::Resync);
    }
    epoch(&listener).await;
    until_channels(&server, &["dlock:0:k:a".into()]).await;
    listener.set_interest(&key("a"), Interest::None);
    until_channels(&server, &[]).await;
}

#[tokio::test]
async fn interest_in_an_entry_brings_no_news_of_the_others() {
    let server = start(&[]).await;
    let (writer, listener) = (prepare(&server.url()).await, open(&server.url()));
    let mut heard = changes(&listener);
    let (other, watched) =
        (written(&writer, append("a")).await, written(&writer, append("a")).await);
    written(&listener, append("a")).await;
    for interest in [Interest::Key, Interest::Entries(vec![watched.clone()])] {
        listener.set_interest(&key("a"), interest);
        assert_eq!(next(&mut heard).await, Change::Touched(key("a")));
    }
    until_channels(&server, &[format!("dlock:0:e:{:016}:a", watched.position)]).await;
    written(&writer, append("a")).await;
    outcome(&writer, remove("a", &other)).await;
    outcome(&writer, remove("a", &watched)).await;
    assert_eq!(next(&mut heard).await, Change::Removed(key("a"), watched.position));
}

#[tokio::test]
async fn one_connection_serves_a_quiet_process_and_a_dropped_one_is_not_reused() {
    let server = start(&[]).await;
    prepare(&server.url()).await;
    let (proxy, url) = Proxy::for_url(&server.url());
    let store = open(&url);
    let mut heard = changes(&store);
    store.max_lease().await.unwrap();
    store.set_interest(&key("a"), Interest::Key);
    next(&mut heard).await;
    let (a, b) = ([append("a")], [append("b")]);
    tokio::try_join!(store.exchange(0, &a), store.exchange(1, &b), store.health()).unwrap();
    assert_eq!(proxy.connections(), 1);

    proxy.hang_existing();
    assert!(timeout(Duration::from_millis(50), send(&store, append("b"))).await.is_err());
    tell(&server, "SCRIPT FLUSH").await;
    written(&store, append("c")).await;
    assert_eq!(proxy.connections(), 2);
}

#[tokio::test]
async fn a_busy_process_opens_a_second_connection_but_does_not_need_it() {
    for limit in ["1", "100"] {
        let server = start(&[]).await;
        let (proxy, url) = Proxy::for_url(&server.url());
        let store = prepare(&url).await;
        epoch(&store).await;
        let (before, steps) = (proxy.connections(), [read("a")]);
        tell(&server, &format!("CONFIG SET maxclients {limit}")).await;
        let both_lanes = async || {
            for _ in 0..50 {
                tokio::try_join!(store.exchange(0, &steps), store.exchange(1, &steps)).unwrap();
            }
            proxy.connections() > before
        };
        eventually("a second connection", PATIENCE, both_lanes).await;
        both_lanes().await;
    }
}

#[tokio::test]
async fn a_waiting_command_keeps_one_connection() {
    let server = start(&[]).await;
    let store = prepare(&server.url()).await;
    let holder = hold(&server.url()).await;
    let (proxy, url) = Proxy::for_url(&server.url());
    let waiter = run(&url);
    let waiting = async || entries(&store, "job").await.get(1).map(|entry| entry.id.version);
    let joined = eventually("the waiter to join", PATIENCE, waiting).await;
    until_channels(&server, &["dlock:0:k:job".into()]).await;
    eventually("a renewal", PATIENCE, async || waiting().await > Some(joined)).await;
    holder.release().await.unwrap();
    assert!(waiter.wait(PATIENCE).await.success());
    assert_eq!(proxy.connections(), 1);
}

#[tokio::test]
async fn a_server_with_no_connection_to_spare_is_waited_for_with_back_off() {
    let server = start(&[]).await;
    prepare(&server.url()).await;
    let client = redis::Client::open(server.url()).unwrap();
    let mut admin = client.get_connection().unwrap();
    let mut limit = |count: u32| {
        redis::cmd("CONFIG").arg("SET").arg("maxclients").arg(count).exec(&mut admin).unwrap();
    };
    limit(1);
    let error = send(&open(&server.url()), append("a")).await.unwrap_err();
    assert!(matches!(&error, Error::Unreachable(why) if why.contains("max number")), "{error:?}");

    let (proxy, url) = Proxy::for_url(&server.url());
    let waiter = run(&url);
    eventually("three tries", PATIENCE, async || proxy.connections() >= 3).await;
    let (tries, since) = (proxy.connections(), std::time::Instant::now());
    sleep(Duration::from_secs(3)).await;
    let more = proxy.connections() - tries;
    assert!(more <= 5 * since.elapsed().as_secs(), "{more} tries in {:?}", since.elapsed());
    assert_eq!(waiter.exit_status(), None);
    limit(100);
    assert!(waiter.wait(PATIENCE).await.success());
}

#[tokio::test]
async fn a_connection_that_the_server_closed_as_idle_costs_no_failed_try() {
    let server = start(&["--timeout", "1"]).await;
    let store = prepare(&server.url()).await;
    written(&store, append("a")).await;
    until_says(&server, "INFO clients", "connected_clients:1\r").await;
    send(&store, append("b")).await.unwrap();
}
