//! One process's store, driven as the engine drives it.

use std::sync::Arc;
use std::time::Duration;

use dlock::Error;
use dlock::lock::{Key, Request};
use dlock::store::{
    self, Action, BackendKind, Change, Config, Content, Entry, EntryId, Epoch, ExchangeResult,
    Health, Lifetime, Notify, Outcome, Read, Step, Store, Value,
};
use parking_lot::Mutex;

use crate::support::eventually;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const HOLDER: &str = "o'hara\\锁";

pub struct Process {
    pub store: Arc<dyn Store>,
    changes: Arc<Mutex<Vec<Change>>>,
}

impl Process {
    pub fn new(url: &str) -> Self {
        Self::with(&config(url, None))
    }

    pub fn with(config: &Config) -> Self {
        let store = match config.url.kind() {
            BackendKind::Postgres => store::postgres::open(config),
            _ => store::mysql::open(config),
        };
        let process = Self { store: store.unwrap(), changes: Arc::default() };
        let changes = process.changes.clone();
        process.store.report_to(Arc::new(move |change| changes.lock().push(change)));
        process
    }

    /// Tries again only after time-outs, which a busy machine causes, and broken connections.
    pub async fn answer(&self, steps: &[Step]) -> ExchangeResult {
        let answered = async || match self.store.exchange(0, steps).await {
            Err(Error::Unreachable(why)) if !why.to_lowercase().contains("deadlock") => Err(why),
            answer => Ok(answer.unwrap()),
        };
        eventually("an exchange", PATIENCE, answered).await
    }

    pub async fn exchange(&self, steps: &[Step]) -> Vec<Outcome> {
        self.answer(steps).await.outcomes.into_iter().map(Result::unwrap).collect()
    }

    pub async fn epoch(&self) -> Epoch {
        self.answer(&[read("any")]).await.epoch
    }

    pub async fn entries(&self, name: &str) -> Vec<Entry> {
        match self.step(read(name)).await {
            Outcome::Read(entries) => entries,
            other => panic!("not read: {other:?}"),
        }
    }

    pub async fn step(&self, step: Step) -> Outcome {
        self.exchange(&[step]).await.remove(0)
    }

    pub async fn write(&self, step: Step) -> EntryId {
        written(&self.step(step).await)
    }

    pub async fn health(&self) -> Health {
        eventually("the server's health", PATIENCE, async || self.store.health().await).await
    }

    /// Why the server turns this process away.
    pub async fn refusal(&self) -> String {
        let refused = async || match self.store.health().await {
            Err(Error::Refused(why)) => Ok(why.to_string()),
            Err(Error::Unreachable(why)) => Err(why),
            other => panic!("not refused: {other:?}"),
        };
        eventually("a refusal", PATIENCE, refused).await
    }

    /// The changes since the last look.
    pub fn heard(&self) -> Vec<Change> {
        std::mem::take(&mut self.changes.lock())
    }

    /// Waits for a change, and forgets those so far.
    pub async fn hears(&self, wanted: impl Fn(&Change) -> bool) {
        let heard = async || self.heard().iter().any(&wanted);
        eventually("a change", PATIENCE, heard).await;
    }
}

pub fn config(url: &str, max_lease: Option<Duration>) -> Config {
    Config { max_lease, ..Config::new(url.parse().unwrap()) }
}

pub fn key(name: &str) -> Key {
    Key::from_stored(name)
}

pub fn step(name: &str, action: Action) -> Step {
    Step { key: key(name), action, notify: Notify::No }
}

/// A store does not look into the bytes.
pub fn value(text: &str) -> Value {
    let request = Arc::new(Request::new("id", HOLDER, PATIENCE));
    Value { bytes: text.to_owned().into(), request, lifetime: Lifetime::Renewed }
}

pub fn read(name: &str) -> Step {
    step(name, Action::Read(Read::ALL))
}

pub fn append(name: &str, text: &str) -> Step {
    step(name, Action::Append { value: value(text), ahead_after: Some(0) })
}

pub fn update(name: &str, id: &EntryId, text: &str) -> Step {
    step(name, Action::Update(id.clone(), value(text)))
}

pub fn remove(name: &str, id: &EntryId) -> Step {
    step(name, Action::Remove(id.clone()))
}

pub fn written(outcome: &Outcome) -> EntryId {
    match outcome {
        Outcome::Written(id, _) => id.clone(),
        other => panic!("not written: {other:?}"),
    }
}

pub fn entry(id: &EntryId, text: &str) -> Entry {
    Entry { id: id.clone(), content: Ok(Content::Claim(text.to_owned().into())) }
}
