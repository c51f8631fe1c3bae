//! One process's store, driven as the engine drives it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dlock::Error;
use dlock::lock::{Key, Version};
use dlock::store::{
    self, BackendKind, Change, Config, Health, Outcome, RecordStore, Step, Stored, Write, Written,
};
use parking_lot::Mutex;

use crate::support::eventually;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Process {
    pub store: Arc<dyn RecordStore>,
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
    pub async fn exchange(&self, steps: &[Step]) -> Vec<Outcome> {
        let answered = async || match self.store.exchange(0, steps).await {
            Err(Error::Unreachable(why)) if !why.to_lowercase().contains("deadlock") => Err(why),
            outcomes => Ok(outcomes.unwrap().into_iter().map(Result::unwrap).collect()),
        };
        eventually("an exchange", PATIENCE, answered).await
    }

    pub async fn step(&self, step: Step) -> Outcome {
        self.exchange(&[step]).await.remove(0)
    }

    pub async fn write(&self, step: Step) -> Written {
        written(&self.step(step).await)
    }

    pub async fn health(&self) -> Health {
        eventually("the server's health", PATIENCE, async || self.store.health().await).await
    }

    /// Why the server turns this process away.
    pub async fn refusal(&self) -> String {
        let refused = async || match self.store.health().await {
            Err(Error::Refused(why)) => Ok(why),
            Err(Error::Unreachable(why)) => Err(why),
            other => panic!("not refused: {other:?}"),
        };
        eventually("a refusal", PATIENCE, refused).await
    }

    /// Waits for a change, and forgets those so far.
    pub async fn hears(&self, wanted: impl Fn(&Change) -> bool) {
        let heard = async || self.changes.lock().drain(..).any(|change| wanted(&change));
        eventually("a change", PATIENCE, heard).await;
    }
}

pub fn config(url: &str, max_lease: Option<Duration>) -> Config {
    Config { max_lease, ..Config::new(url.parse().unwrap()) }
}

pub fn key(name: &str) -> Key {
    Key::from_stored(name)
}

pub fn read(name: &str) -> Step {
    Step::Read(key(name))
}

pub fn swap(name: &str, expected: Option<Version>, value: Option<&str>) -> Step {
    Step::Write(write(name, expected, value))
}

/// A create that makes a grant.
pub fn grant(name: &str) -> Step {
    Step::Write(Write { grants: true, ..write(name, None, Some("held")) })
}

pub fn write(name: &str, expected: Option<Version>, value: Option<&str>) -> Write {
    let value = value.map(|value| Bytes::from(value.to_owned()));
    Write { key: key(name), expected, value, grants: false, notify: false, holder: None }
}

pub fn written(outcome: &Outcome) -> Written {
    match outcome {
        Outcome::Written(written) => *written,
        other => panic!("not written: {other:?}"),
    }
}

pub fn found(version: Version, value: &str) -> Outcome {
    Outcome::Current(Some(Stored { version, value: value.to_owned().into() }))
}
