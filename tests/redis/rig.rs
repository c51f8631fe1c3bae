//! Private servers, and the steps that most of these tests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dlock::lock::{Key, Result, Version};
use dlock::store::{Config, Health, Outcome, RecordStore, Step, Write, Written};
use dlock::{Client, Guard};

pub use crate::support::redis::{ask, start, tell, until_in_step, until_says};
use crate::support::{Server, eventually};

pub const PATIENCE: Duration = Duration::from_secs(90);
/// Also the longest lease, and so the pause after a promotion.
pub const LEASE: Duration = Duration::from_secs(5);

pub type Store = Arc<dyn RecordStore>;

pub async fn replicate(replica: &Server, primary: &Server) {
    tell(replica, &format!("REPLICAOF 127.0.0.1 {}", primary.port())).await;
    until_in_step(replica, primary).await;
}

/// Keeps every later write from the replica, once it has the marker.
pub async fn make_lag(replica: &Server) {
    until_says(replica, "INFO keyspace", "keys=1").await;
    tell(replica, "CONFIG SET masterauth wrong masteruser nobody").await;
    tell(replica, "CLIENT KILL TYPE master").await;
}

pub fn config(url: &str) -> Config {
    Config::new(url.parse().unwrap())
}

pub fn open(url: &str) -> Store {
    dlock::store::redis::open(&config(url)).unwrap()
}

pub fn open_with_limit(url: &str, limit: Duration) -> Store {
    dlock::store::redis::open(&Config { max_lease: Some(limit), ..config(url) }).unwrap()
}

/// A store that has declared the server empty, with [`LEASE`] as its limit.
pub async fn prepare(url: &str) -> Store {
    let store = open_with_limit(url, LEASE);
    eventually("init", PATIENCE, async || store.init().await).await;
    store
}

pub async fn health(store: &Store) -> Health {
    eventually("a health report", PATIENCE, async || store.health().await).await
}

pub fn key(name: &str) -> Key {
    Key::new(None, name, None).unwrap()
}

/// A write that grants nothing, as a renewal is.
pub fn write(name: &str, expected: Option<Version>) -> Write {
    let value = Some("record".into());
    Write { key: key(name), expected, value, grants: false, notify: false, holder: None }
}

pub fn grant(name: &str) -> Write {
    Write { grants: true, ..write(name, None) }
}

/// One try.
pub async fn send(store: &Store, write: Write) -> Result<Outcome> {
    store.exchange(0, &[Step::Write(write)]).await?.remove(0)
}

/// Tries until the server answers.
pub async fn outcome(store: &Store, write: Write) -> Outcome {
    eventually("an outcome", PATIENCE, async || send(store, write.clone()).await).await
}

pub async fn written(store: &Store, write: Write) -> Written {
    match outcome(store, write).await {
        Outcome::Written(written) => written,
        other => panic!("not written: {other:?}"),
    }
}

/// The pause that a grant meets.
pub async fn pause(store: &Store) -> Duration {
    match outcome(store, grant("paused")).await {
        Outcome::Paused(left) => left,
        other => panic!("not paused: {other:?}"),
    }
}

/// Takes the lock `job`, as a process of its own.
pub async fn hold(url: &str) -> Guard {
    let client = Client::connect(url).await.unwrap();
    client.lock("job").lease(LEASE).acquire_within(PATIENCE).await.unwrap()
}

/// Takes the lock `job`, which must be out of the old holder's hands by then.
pub async fn succeed(url: &str, old: &Guard) {
    let new = hold(url).await;
    assert!(!old.is_held(), "two holders");
    assert!(new.token() > old.token(), "the token went back");
    // The old holder may have heard early that it lost the lock. One that is cut off would not.
    assert!(old.tenure().borrow().deadline.stop_by < dlock::host::now(), "the pause was too short");
}

/// Three processes take turns on a key with Cluster's special characters in it.
pub async fn contend(url: &str) {
    let (last_token, inside) = (AtomicU64::new(0), tokio::sync::Mutex::new(()));
    let contender = async || {
        let client = Client::connect(url).await.unwrap();
        for _ in 0..10 {
            let guard = client.lock("{a}{}").lease(LEASE).acquire_within(PATIENCE).await.unwrap();
            let alone = inside.try_lock().expect("two holders");
            assert!(last_token.swap(guard.token(), Ordering::SeqCst) < guard.token());
            tokio::time::sleep(Duration::from_millis(2)).await;
            drop(alone);
            guard.release().await.unwrap();
        }
    };
    tokio::join!(contender(), contender(), contender());
}
