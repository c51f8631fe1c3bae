//! Opening connections without flooding a server that is slow or full.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::primary::Session;
use super::{Fault, Primary};
use crate::lock::{BackOff, Message};

/// An unfinished attempt that is older than this is abandoned rather than taken over by the next
/// caller. The limit doubles with each abandoned attempt.
const TIME_LIMIT: BackOff = BackOff::new(Duration::from_secs(1), Duration::from_secs(16));
const RETRY: BackOff = BackOff::new(Duration::from_millis(250), Duration::from_secs(4));

/// Runs each attempt to connect as a task. If its caller gives up, the next caller takes the
/// attempt over. A slow server is thus reached in the end, without a pile of half-open connections.
#[derive(Default)]
pub struct Connector(Mutex<ConnectorState>);

#[derive(Default)]
struct ConnectorState {
    unclaimed: Vec<ConnectAttempt>,
    /// How many attempts in a row were abandoned as too old.
    abandoned: u32,
    back_off: Option<TurnedAway>,
    /// The process has had a connection, and so may have a claim to renew.
    was_connected: bool,
    /// Until this time, the process does not keep the server's last free connection. See
    /// [`connect`].
    yields_until: Option<Instant>,
}

/// What came of an attempt.
enum Connected {
    Session(Box<Session>),
    /// The attempt got the server's last free connection and closed it again. The process should
    /// leave that connection to others for this long.
    Yielded(Duration, Message),
}

/// The delay before the next attempt, after the server had no connection to spare.
struct TurnedAway {
    /// How many attempts in a row were turned away.
    count: u32,
    until: Instant,
    why: Message,
}

struct ConnectAttempt {
    started: Instant,
    task: AbortOnDropHandle<Result<Connected, Fault>>,
}

/// If the caller is cancelled, this guard saves its unfinished attempt for the next caller.
struct AttemptGuard<'a>(&'a Connector, Option<ConnectAttempt>);

impl Drop for AttemptGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().unclaimed.extend(self.1.take());
    }
}

impl Connector {
    pub async fn connect(&self, primary: &Arc<Primary>) -> Result<Session, Fault> {
        loop {
            let attempt = self.0.lock().next_attempt(primary)?;
            let is_stale = attempt.task.is_finished();
            let mut claimed = AttemptGuard(self, None);
            let result = (&mut claimed.1.insert(attempt).task).await;
            claimed.1 = None;
            let result = result.unwrap_or_else(|_| Err(Fault::Gone("shutting down".into())));
            let result = self.0.lock().note(result);
            if result.as_ref().map_or(!is_stale, |session| primary.is_current(session)) {
                return result;
            }
        }
    }
}

impl ConnectorState {
    fn next_attempt(&mut self, primary: &Arc<Primary>) -> Result<ConnectAttempt, Fault> {
        if let Some(attempt) = self.unclaimed.pop() {
            let time_limit = TIME_LIMIT.delay(self.abandoned);
            if attempt.task.is_finished() || attempt.started.elapsed() < time_limit {
                return Ok(attempt);
            }
            self.abandoned += 1;
        }
        if let Some(back_off) = self.back_off.as_ref().filter(|rest| Instant::now() < rest.until) {
            return Err(Fault::Full(back_off.why.clone()));
        }
        let was_turned_away = self.back_off.is_some() && !self.was_connected;
        let yields = was_turned_away && self.yields_until.is_none_or(|end| Instant::now() < end);
        let task = tokio::spawn(connect(primary.clone(), yields));
        Ok(ConnectAttempt { started: Instant::now(), task: AbortOnDropHandle::new(task) })
    }

    fn note(&mut self, result: Result<Connected, Fault>) -> Result<Session, Fault> {
        let why = match result {
            Ok(Connected::Session(session)) => {
                (self.abandoned, self.back_off, self.was_connected) = (0, None, true);
                return Ok(*session);
            }
            Ok(Connected::Yielded(length, why)) => {
                self.yields_until.get_or_insert(Instant::now() + length);
                why
            }
            Err(Fault::Full(why)) => {
                self.yields_until = None;
                why
            }
            Err(fault) => return Err(fault),
        };
        // A process that has been connected may hold a lock. It retries sooner, so that it gets in
        // before processes that only want one.
        let earlier = self.back_off.as_ref().map_or(0, |last| last.count);
        let length = RETRY.delay(if self.was_connected { 0 } else { earlier });
        let until = Instant::now() + length.mul_f64(rand::random_range(0.5..1.0));
        self.back_off = Some(TurnedAway { count: earlier + 1, until, why: why.clone() });
        Err(Fault::Full(why))
    }
}

/// Connects to the primary. With `yields`, the connection is kept only if the server has another to
/// spare.
///
/// On a server that was full, the last slot may be free only because a holder's connection broke.
/// That holder notices at its next renewal, and needs the slot back then.
async fn connect(primary: Arc<Primary>, yields: bool) -> Result<Connected, Fault> {
    let session = primary.connect().await?;
    if yields {
        match primary.connect().await {
            Ok(spare) => spare.link.close().await,
            Err(Fault::Full(why)) => {
                let length = session.survey.marker.max_lease * 2 / 5;
                session.link.close().await;
                return Ok(Connected::Yielded(length, why));
            }
            Err(_) => {}
        }
    }
    Ok(Connected::Session(Box::new(session)))
}
