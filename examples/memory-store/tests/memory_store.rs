use std::sync::Arc;

use dlock::conformance::Fixture;
use dlock::{Client, Error};
use memory_store::MemoryStore;

fn fixture() -> Fixture {
    let store = MemoryStore::default();
    Fixture::new(move || Arc::new(store.clone()))
}

dlock::conformance_tests!(fixture());

#[tokio::test]
async fn clients_of_one_store_exclude_each_other() {
    let store = MemoryStore::default();
    let [one, other] = [store.clone(), store].map(|store| Client::from_store(Arc::new(store)));
    let guard = one.lock("nightly").acquire().await.unwrap();
    assert!(matches!(other.lock("nightly").try_acquire().await, Err(Error::NotAcquired(_))));
    guard.release().await.unwrap();
    assert!(other.lock("nightly").try_acquire().await.is_ok());
}
