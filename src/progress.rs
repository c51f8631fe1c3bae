//! Telling the user what a claim waits for.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;

use crate::client::Progress;
use crate::host;
use crate::lock::{Instant, Key, Token};
use crate::stderr::say;

/// An outage that lasts this long is reported even with `--quiet`.
const LONG_OUTAGE: Duration = Duration::from_secs(10);

/// Prints a message when the reason for waiting changes, and nothing if the lock was free.
#[derive(Clone)]
pub struct ProgressReporter {
    key: Key,
    quiet: bool,
    situation: Arc<Mutex<Option<String>>>,
    failing_since: Arc<Mutex<Option<Instant>>>,
}

impl ProgressReporter {
    /// With `quiet`, the reporter prints only a long outage, and a wait that goes past its limit.
    pub fn new(key: &Key, quiet: bool) -> Self {
        Self { key: key.clone(), quiet, situation: Arc::default(), failing_since: Arc::default() }
    }

    pub fn report(&self, progress: Progress) {
        let (situation, message) = match progress {
            Progress::Extended(queue, longest) => {
                let reason = match queue.paused_for {
                    Some(_) => queue.to_string(),
                    None => format!("{queue}, which seems to have stopped renewing"),
                };
                let (key, seconds) = (&self.key, longest.as_secs());
                return say(format_args!("waiting up to {seconds}s longer for {key}: {reason}"));
            }
            Progress::Waiting(queue) => {
                *self.failing_since.lock() = None;
                if self.quiet {
                    return;
                }
                let situation = match queue.paused_for {
                    Some(_) => "paused".into(),
                    None => queue.holders.iter().map(|holder| &holder.name).join("\0"),
                };
                (situation, queue.to_string())
            }
            Progress::Retrying(error) => {
                let now = host::now();
                let since = *self.failing_since.lock().get_or_insert(now);
                if self.quiet && now - since < LONG_OUTAGE {
                    return;
                }
                (error.to_string(), format!("{error}; trying again"))
            }
        };
        if self.situation.lock().replace(situation.clone()) != Some(situation) {
            say(format_args!("waiting for {}: {message}", self.key));
        }
    }

    pub fn acquired(&self, token: Token) {
        if self.situation.lock().take().is_some() {
            say(format_args!("acquired {} with fencing token {token}", self.key));
        }
    }
}
