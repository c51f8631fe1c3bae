//! Telling the user what a claim waits for.

use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

use super::say;
use crate::client::{Guard, Lock, Progress};
use crate::lock::Key;

/// Speaks when the situation changes, and not at all if the lock was free.
#[derive(Clone)]
pub struct Narrator {
    key: Key,
    situation: Arc<Mutex<Option<String>>>,
}

impl Narrator {
    pub fn new(key: &Key) -> Self {
        Self { key: key.clone(), situation: Arc::default() }
    }

    pub fn follow(&self, lock: Lock) -> Lock {
        let this = self.clone();
        lock.on_progress(move |progress| this.report(progress))
    }

    fn report(&self, progress: Progress) {
        let (situation, message) = match progress {
            Progress::Waiting(queue) if queue.paused_for.is_some() => {
                ("paused".into(), queue.to_string())
            }
            Progress::Waiting(queue) => {
                (queue.holders.iter().map(|holder| &holder.name).join("\0"), queue.to_string())
            }
            Progress::Retrying(error) => (error.to_string(), format!("{error}; trying again")),
        };
        if self.situation.lock().replace(situation.clone()) != Some(situation) {
            say(format_args!("waiting for {}: {message}", self.key));
        }
    }

    pub fn acquired(&self, guard: &Guard) {
        if self.situation.lock().take().is_some() {
            say(format_args!("acquired {} with fencing token {}", self.key, guard.token()));
        }
    }
}
