//! A store's sessions. The first also carries the subscriptions, and a second is opened only while
//! the process is busy.
//!
//! A caller takes a session out, and puts it back only after a success. So a session whose last use
//! failed or was cancelled is never used again.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{MissedTickBehavior, interval_at, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::locate::in_time;
use super::session::Session;
use super::shared::Shared;
use crate::host::now;
use crate::lock::{Error, Instant, Result};
use crate::store::{Change, ExchangeResult, Health, Step};

/// A process is busy once this many exchanges find the first session in use within [`BUSY_PERIOD`].
const BUSY_COLLISIONS: u32 = 32;
/// The period over which collisions are counted. The second session is opened at most once in each.
const BUSY_PERIOD: Duration = Duration::from_secs(2);
/// How often to unsubscribe from unused channels, and to close an unused second session.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3);
/// After this long without an answer, a health check tries a fresh connection.
const IDLE_SESSION_TIMEOUT: Duration = Duration::from_secs(2);

/// A session that is being opened. This runs in its own task, so that it goes on when a caller
/// times out, and the next caller can use the result.
type Opening = AbortOnDropHandle<Result<Session>>;

pub struct Pool {
    sessions: Arc<Sessions>,
    /// The task that runs [`Sessions::maintain`]. It starts with the first subscription, or the
    /// first use of the second session.
    task: OnceLock<AbortOnDropHandle<()>>,
}

struct Sessions {
    shared: Arc<Shared>,
    /// Whoever holds this mutex may use the first session. It contains any unfinished attempt to
    /// open that session.
    turn: tokio::sync::Mutex<Option<Opening>>,
    /// The first session, while no caller has it.
    idle: Mutex<Option<Box<Session>>>,
    second: tokio::sync::Mutex<SecondSession>,
    wake_task: Notify,
}

#[derive(Default)]
struct SecondSession {
    idle: Option<Box<Session>>,
    opening: Option<Opening>,
    used_since_cleanup: bool,
    collisions: u32,
    period_ends: Instant,
}

impl Pool {
    pub fn new(shared: Arc<Shared>) -> Self {
        let sessions = Sessions {
            shared,
            turn: Default::default(),
            idle: Default::default(),
            second: Default::default(),
            wake_task: Notify::new(),
        };
        Self { sessions: Arc::new(sessions), task: OnceLock::new() }
    }

    /// Wakes the background task, which updates the subscriptions and receives their messages.
    pub fn listen(&self) {
        self.start_task();
        self.sessions.wake_task.notify_one();
    }

    fn start_task(&self) {
        self.task
            .get_or_init(|| AbortOnDropHandle::new(tokio::spawn(self.sessions.clone().maintain())));
    }

    pub async fn connect(&self) -> Result<()> {
        let mut turn = self.sessions.turn.lock().await;
        self.sessions.put_back(self.sessions.take(&mut turn).await?);
        Ok(())
    }

    pub async fn exchange(&self, steps: &[Step]) -> Result<ExchangeResult> {
        let sessions = &self.sessions;
        let mut turn = match sessions.turn.try_lock() {
            Ok(turn) => turn,
            Err(_) => {
                if let Ok(mut second) = sessions.second.try_lock()
                    && let Some(mut session) = second.take(&sessions.shared)
                {
                    self.start_task();
                    let answer = session.exchange(steps).await?;
                    second.idle = Some(session);
                    return Ok(answer);
                }
                sessions.turn.lock().await
            }
        };
        let mut session = sessions.take(&mut turn).await?;
        let answer = session.exchange(steps).await?;
        sessions.put_back(session);
        Ok(answer)
    }

    pub async fn health(&self) -> Result<Health> {
        let sessions = &self.sessions;
        let mut turn = sessions.turn.lock().await;
        // An idle connection may have died long ago, so its failure says nothing about the server's
        // health. A fresh connection is tried next.
        if let Some(mut session) = sessions.take_idle()
            && let Ok(Ok(health)) = timeout(IDLE_SESSION_TIMEOUT, session.health()).await
        {
            sessions.put_back(session);
            return Ok(health);
        }
        let mut session = sessions.take(&mut turn).await?;
        let health = in_time(&session.connection.address.clone(), session.health()).await?;
        sessions.put_back(session);
        Ok(health)
    }
}

impl Sessions {
    fn take_idle(&self) -> Option<Box<Session>> {
        let mut session = self.idle.lock().take()?;
        // Under a steady load the background task never finds the session idle, so callers update
        // the subscriptions too.
        self.shared.feed.update_subscriptions(&mut session.connection);
        (!session.is_over()).then_some(session)
    }

    async fn take(&self, opening: &mut Option<Opening>) -> Result<Box<Session>> {
        if let Some(session) = self.take_idle() {
            return Ok(session);
        }
        // Whatever ended the first session has probably ended the second too.
        if let Ok(mut second) = self.second.try_lock() {
            (second.idle, second.opening) = (None, None);
        }
        let opened = opening.get_or_insert_with(|| open(&self.shared)).await;
        *opening = None;
        let stopped = |error| Error::unreachable(format!("connecting to Redis stopped: {error}"));
        let mut session = Box::new(opened.map_err(stopped)??);
        let shared = self.shared.clone();
        shared.feed.restart();
        session.connection.receive_messages(Box::new(move |kind, parts| {
            shared.feed.change(kind, parts).into_iter().for_each(|c| shared.feed.report(c));
        }));
        Ok(session)
    }

    fn put_back(&self, session: Box<Session>) {
        *self.idle.lock() = Some(session);
        if self.shared.feed.is_in_use() {
            self.wake_task.notify_one();
        }
    }

    /// Reads messages while the first session is idle, and periodically drops unused subscriptions
    /// and an unused second session.
    async fn maintain(self: Arc<Self>) {
        let mut tidy =
            interval_at(tokio::time::Instant::now() + CLEANUP_INTERVAL, CLEANUP_INTERVAL);
        tidy.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                // `Resync` makes the engine read its keys again, which opens a new session.
                () = poll_fn(|cx| self.poll_closed(cx)) => self.shared.feed.report(Change::Resync),
                () = self.wake_task.notified() => {}
                _ = tidy.tick() => {
                    self.shared.feed.leave_idle_keys();
                    if let Ok(mut second) = self.second.try_lock()
                        && !std::mem::take(&mut second.used_since_cleanup)
                    {
                        second.idle = None;
                    }
                }
            }
        }
    }

    /// Updates the idle session's subscriptions and receives their messages. Returns `Ready` when
    /// the connection, and with it the subscriptions, is lost.
    fn poll_closed(&self, cx: &mut Context) -> Poll<()> {
        let (feed, mut idle) = (&self.shared.feed, self.idle.lock());
        let Some(session) = idle.as_mut().filter(|_| feed.is_in_use()) else {
            return Poll::Pending;
        };
        // The first poll may receive the answer to HELLO, which allows subscriptions. The second
        // poll sends the subscriptions that were queued in between.
        if session.connection.poll_closed(cx).is_pending() {
            feed.update_subscriptions(&mut session.connection);
            std::task::ready!(session.connection.poll_closed(cx));
        }
        *idle = None;
        Poll::Ready(())
    }
}

impl SecondSession {
    /// Takes the second session if it is open, and otherwise counts a collision. Callers never wait
    /// for it to open, since the server may have no connection to spare.
    fn take(&mut self, shared: &Arc<Shared>) -> Option<Box<Session>> {
        self.used_since_cleanup = true;
        if let Some(opened) = self.opening.take_if(|opening| opening.is_finished()) {
            self.idle = opened.now_or_never().and_then(|opened| opened.ok()?.ok()).map(Box::new);
        }
        if let Some(mut session) = self.idle.take()
            && !session.is_over()
        {
            return Some(session);
        }
        if self.period_ends < now() {
            (self.collisions, self.period_ends) = (0, now() + BUSY_PERIOD);
        }
        self.collisions += 1;
        if self.collisions == BUSY_COLLISIONS {
            self.opening.get_or_insert_with(|| open(shared));
        }
        None
    }
}

fn open(shared: &Arc<Shared>) -> Opening {
    AbortOnDropHandle::new(tokio::spawn(Session::open(shared.clone(), false)))
}
