//! A store that keeps its entries in memory, so its locks bind only this process.
//!
//! It is the example of `docs/adding-a-store.md`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use dlock::custom_store::{
    Action, Capabilities, ChangeFeed, ChangeSink, Content, Entry, EntryId, Epoch, ExchangeResult,
    Health, Interest, Outcome, Step, Store, Value,
};
use dlock::{Key, Result, Token};
use futures::StreamExt;
use futures::stream::{self, BoxStream};

const MAX_LEASE: Duration = Duration::from_secs(30);

/// Clones share their entries, as processes that use one server do.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Table>>);

impl MemoryStore {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("no step panics")
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lanes: 1,
            max_batch: 64,
            max_positions: 64,
            reads_head: false,
            fixed_order: None,
            feed: ChangeFeed::None,
        }
    }

    fn report_to(&self, _sink: ChangeSink) {}

    fn set_interest(&self, _key: &Key, _interest: Interest) {}

    async fn max_lease(&self) -> Result<Duration> {
        Ok(MAX_LEASE)
    }

    async fn exchange(&self, _lane: usize, steps: &[Step]) -> Result<ExchangeResult> {
        let mut table = self.table();
        Ok(ExchangeResult {
            epoch: Epoch { max_lease: MAX_LEASE, ..Epoch::default() },
            outcomes: steps.iter().map(|step| Ok(table.run(step))).collect(),
        })
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Vec<Entry>>)>> {
        let table = self.table();
        let keys = table.queues.iter().filter(|(key, _)| key.as_stored().starts_with(prefix));
        let listed = keys.map(|(key, queue)| Ok((key.clone(), Ok(queue.clone()))));
        stream::iter(listed.collect::<Vec<_>>()).boxed()
    }

    async fn health(&self) -> Result<Health> {
        Ok(Health {
            server_version: "memory".into(),
            storage_id: format!("{:p}", self.0),
            max_lease: MAX_LEASE,
            ..Health::default()
        })
    }
}

#[derive(Default)]
struct Table {
    /// Each key's entries, in the order of their positions. No queue is empty.
    queues: BTreeMap<Key, Vec<Entry>>,
    /// Gives out both positions and versions. It outlives every key, so neither ever repeats.
    counter: u64,
}

impl Table {
    fn run(&mut self, Step { key, action, .. }: &Step) -> Outcome {
        match action {
            Action::Append { value, .. } => self.insert(key, None, value),
            Action::Update(id, value) if self.remove(key, id) => {
                self.insert(key, Some(id.position), value)
            }
            Action::MoveBack(id, value) if self.remove(key, id) => self.insert(key, None, value),
            Action::Remove(id) if self.remove(key, id) => Outcome::Removed,
            Action::Update(..) | Action::MoveBack(..) | Action::Remove(_) => Outcome::Missed,
            Action::Read(read) => {
                let range = read.after + 1..=read.up_to;
                let queue = self.queues.get(key).into_iter().flatten();
                let found = queue.filter(|entry| range.contains(&entry.id.position));
                Outcome::Read(found.cloned().collect())
            }
        }
    }

    /// Writes an entry with a new version, at `position` or else at the back.
    fn insert(&mut self, key: &Key, position: Option<Token>, value: &Value) -> Outcome {
        self.counter += 1;
        let position = position.unwrap_or(self.counter);
        let id = EntryId { position, version: self.counter, ..EntryId::default() };
        let entry = Entry { id: id.clone(), content: Ok(Content::Claim(value.bytes.clone())) };
        let queue = self.queues.entry(key.clone()).or_default();
        queue.insert(queue.partition_point(|entry| entry.id.position < position), entry);
        Outcome::Written(id, None)
    }

    /// Removes an entry if it still has this version, and says whether it did.
    fn remove(&mut self, key: &Key, id: &EntryId) -> bool {
        let Some(queue) = self.queues.get_mut(key) else { return false };
        let Some(index) = queue.iter().position(|entry| entry.id == *id) else { return false };
        queue.remove(index);
        if queue.is_empty() {
            self.queues.remove(key);
        }
        true
    }
}
