//! Reading and writing a store with no engine in between.

use std::sync::Arc;

use super::fixture::{Fixture, LONG, answer, request};
use crate::lock::Key;
use crate::store::{Action, Content, Entry, Lifetime, Notify, Outcome, Read, Step, Store, Value};

/// One key of a store.
pub struct RawKey {
    store: Arc<dyn Store>,
    key: Key,
}

impl RawKey {
    pub fn open(fixture: &Fixture, key: &Key) -> Self {
        let store = fixture.store();
        store.report_to(Arc::new(drop));
        Self { store, key: key.clone() }
    }

    pub async fn run(&self, action: Action) -> Outcome {
        let steps = [Step { key: self.key.clone(), action, notify: Notify::Always }];
        let result = answer(async || self.store.exchange(0, &steps).await).await;
        result.unwrap().outcomes.remove(0).unwrap()
    }

    pub async fn only_entry(&self) -> Entry {
        match self.run(Action::Read(Read::ALL)).await {
            Outcome::Read(mut entries) if entries.len() == 1 => entries.remove(0),
            other => panic!("the key does not have one entry: {other:?}"),
        }
    }

    /// The bytes of the key's only entry.
    pub async fn read(&self) -> Vec<u8> {
        match self.only_entry().await.content {
            Ok(Content::Claim(bytes)) => bytes.into(),
            other => panic!("the entry is not a claim: {other:?}"),
        }
    }

    /// Replaces the bytes of the key's only entry.
    pub async fn write(&self, bytes: &[u8]) {
        while self.run(Action::Update(self.only_entry().await.id, value(bytes))).await
            == Outcome::Missed
        {}
    }
}

/// These bytes, as a process that does not own their entry writes them.
pub fn value(bytes: &[u8]) -> Value {
    let (bytes, request) = (bytes.to_vec().into(), request("holder", LONG));
    Value { bytes, request, lifetime: Lifetime::Unchanged }
}
