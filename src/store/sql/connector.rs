//! Opening connections without burying the server in them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::epoch::Knowledge;
use super::primary::Session;
use super::{Fault, Primary};

/// How old an attempt may be for another caller to take it over. It doubles whenever one was older.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(4);

/// Runs each attempt to connect as a task. If its caller gives up, the next caller takes it over,
/// so that a slow server is reached in the end, and over one connection.
#[derive(Default)]
pub struct Connector(Mutex<State>);

#[derive(Default)]
struct State {
    unclaimed: Vec<Attempt>,
    /// How many attempts in a row were abandoned as too old.
    abandoned: u32,
    back_off: Option<BackOff>,
}

/// The rest that a server gets after it had no connection to spare.
struct BackOff {
    length: Duration,
    until: Instant,
    why: String,
}

struct Attempt {
    started: Instant,
    task: AbortOnDropHandle<Result<Session, Fault>>,
}

/// Leaves an unfinished attempt for the next caller when it is dropped.
struct Claimed<'a>(&'a Connector, Option<Attempt>);

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().unclaimed.extend(self.1.take());
    }
}

impl Connector {
    pub async fn connect(&self, primary: &Arc<Primary>) -> Result<Session, Fault> {
        loop {
            let attempt = self.0.lock().next_attempt(primary)?;
            let is_old_news = attempt.task.is_finished();
            let mut claimed = Claimed(self, None);
            let result = (&mut claimed.1.insert(attempt).task).await;
            claimed.1 = None;
            let result = result.unwrap_or_else(|_| Err(Fault::Gone("shutting down".into())));
            self.0.lock().note(&result);
            if !is_old_news || result.as_ref().is_ok_and(|session| primary.is_current(session)) {
                return result;
            }
        }
    }
}

impl State {
    fn next_attempt(&mut self, primary: &Arc<Primary>) -> Result<Attempt, Fault> {
        if let Some(attempt) = self.unclaimed.pop() {
            let patience = FIRST_PATIENCE * (1 << self.abandoned.min(4));
            if attempt.task.is_finished() || attempt.started.elapsed() < patience {
                return Ok(attempt);
            }
            self.abandoned += 1;
        }
        if let Some(back_off) = self.back_off.as_ref().filter(|rest| Instant::now() < rest.until) {
            return Err(Fault::Full(back_off.why.clone()));
        }
        let primary = primary.clone();
        let task = tokio::spawn(async move { primary.connect(Knowledge::Nothing).await });
        Ok(Attempt { started: Instant::now(), task: AbortOnDropHandle::new(task) })
    }

    fn note(&mut self, result: &Result<Session, Fault>) {
        match result {
            Ok(_) => (self.abandoned, self.back_off) = (0, None),
            Err(Fault::Full(why)) => {
                let length = self.back_off.as_ref().map_or(FIRST_BACK_OFF, |last| last.length * 2);
                let length = length.min(LONGEST_BACK_OFF);
                let until = Instant::now() + length.mul_f64(rand::random_range(0.5..1.0));
                self.back_off = Some(BackOff { length, until, why: why.clone() });
            }
            Err(_) => {}
        }
    }
}
