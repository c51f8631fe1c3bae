//! Sharing connections to the primary.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::connector::Connector;
use super::primary::Session;
use super::{Fault, Primary, StatementResult};
use crate::lock::{Error, Result};

/// With two lanes, one batch commits while the next is prepared. More would only make batches
/// smaller.
pub(super) const LANES: usize = 2;

/// How many idle connections are kept: one for each lane, and two for notifications, listings and
/// health checks.
pub(super) const MOST_IDLE: usize = LANES + 2;
/// The most connections in use at once, so that a slow server is not flooded with them.
const MOST_IN_USE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(15);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);
const GOODBYE: Duration = Duration::from_millis(100);

/// A pool of sessions. Until [`Pool::widen`] is called, its users take turns on one connection.
pub struct Pool {
    pub primary: Arc<Primary>,
    connector: Connector,
    permits: Arc<Semaphore>,
    is_wide: AtomicBool,
    idle: Mutex<Vec<Session>>,
    lent: AtomicUsize,
    /// Signalled whenever a [`PooledSession`] ends, whether or not its session was given back.
    pub returned: Notify,
    interrupted: Notify,
    /// The scripts that [`PooledSession::give_back_after`] is running in the background.
    last_scripts: TaskTracker,
}

impl Pool {
    pub fn new(primary: Primary) -> Arc<Self> {
        Arc::new(Self {
            primary: Arc::new(primary),
            connector: Connector::default(),
            permits: Arc::new(Semaphore::new(1)),
            is_wide: AtomicBool::new(false),
            idle: Mutex::default(),
            lent: AtomicUsize::new(0),
            returned: Notify::new(),
            interrupted: Notify::new(),
            last_scripts: TaskTracker::new(),
        })
    }

    /// Lets the pool use several connections at once from here on.
    pub fn widen(&self) {
        if !self.is_wide.swap(true, SeqCst) {
            self.permits.add_permits(MOST_IN_USE - 1);
        }
    }

    pub fn is_wide(&self) -> bool {
        self.is_wide.load(SeqCst)
    }

    pub async fn lend(self: &Arc<Self>) -> Result<PooledSession> {
        let turn = self.permits.clone().acquire_owned().await.expect("it is never closed");
        let session = loop {
            let mut returned = std::pin::pin!(self.returned.notified());
            if let Some(session) = self.take_idle() {
                break session;
            }
            tokio::select! {
                biased;
                () = &mut returned => {}
                connected = self.connector.connect(&self.primary) => match connected {
                    // The server is full, so wait for a connection that this process already has.
                    Err(Fault::Full(_)) if self.lent.load(SeqCst) > 0 => returned.await,
                    connected => break connected?,
                },
            }
        };
        self.lent.fetch_add(1, SeqCst);
        Ok(PooledSession { pool: self.clone(), session: Some(session), _permit: turn })
    }

    /// Takes an idle session. One that listens for notifications is preferred, because using it is
    /// the only way to notice that its connection has died.
    fn take_idle(&self) -> Option<Session> {
        let mut idle = self.idle.lock();
        idle.retain(|session| self.primary.is_current(session));
        let listening = idle.iter().position(|session| session.listening.is_some());
        let chosen = listening.or(idle.len().checked_sub(1))?;
        Some(idle.remove(chosen))
    }

    /// Closes the idle sessions for which `is_sound` gives false.
    #[cfg(feature = "postgres")]
    pub fn check_idle(&self, is_sound: impl FnMut(&mut Session) -> bool) {
        self.idle.lock().retain_mut(is_sound);
    }

    pub(super) fn keep(&self, session: Session) {
        let mut idle = self.idle.lock();
        if idle.len() < if self.is_wide() { MOST_IDLE } else { 1 } {
            idle.push(session);
        }
    }

    /// Runs a script on the primary, without checking the marker. The script must be safe to
    /// repeat.
    pub async fn run(self: &Arc<Self>, script: &str) -> Result<Vec<StatementResult>> {
        let attempt = || async {
            let mut loan = self.lend().await?;
            let link = &mut loan.session().link;
            let answers = match link.run(script.to_owned()).await {
                // The connection still works, so it is kept: a full server might refuse a new one.
                Err(busy @ Fault::Busy(_)) => {
                    link.run(self.primary.dialect.roll_back()).await?;
                    Err(busy)
                }
                answers => Ok(answers?),
            };
            loan.give_back();
            answers
        };
        self.with_retry(attempt).await
    }

    /// Runs work that the engine does not time out itself, with a time limit. It tries once more
    /// after any fault but [`Fault::Other`], such as a broken connection.
    pub async fn with_retry<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        match self.with_timeout(attempt()).await {
            Err(Fault::Other(error)) => Err(error),
            Err(_) => Ok(self.with_timeout(attempt()).await?),
            Ok(done) => Ok(done),
        }
    }

    async fn with_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let silent = || Error::unreachable(format!("the database did not answer in {TIMEOUT:?}"));
        tokio::select! {
            done = timeout(TIMEOUT, work) => done.unwrap_or_else(|_| Err(silent().into())),
            () = self.interrupted.notified() => Err(Fault::Gone("the database is silent".into())),
        }
    }

    /// If the pool has only one connection, cancels the work that runs outside the engine's time
    /// limits. That work may be stuck on a dead connection, and the next exchange needs a fresh
    /// one.
    pub(super) fn interrupt(&self) {
        if !self.is_wide() {
            self.interrupted.notify_waiters();
        }
    }

    /// Waits briefly for the scripts in the background, and closes the idle connections.
    pub(super) async fn flush(&self) {
        self.last_scripts.close();
        let _ = timeout(FLUSH_TIMEOUT, self.last_scripts.wait()).await;
        let idle = std::mem::take(&mut *self.idle.lock());
        let _ = timeout(GOODBYE, join_all(idle.into_iter().map(|idle| idle.link.close()))).await;
    }
}

/// A session in use. Unless it is given back, its connection is closed.
pub struct PooledSession {
    pool: Arc<Pool>,
    session: Option<Session>,
    _permit: OwnedSemaphorePermit,
}

impl PooledSession {
    pub fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("only giving it back takes the session")
    }

    pub fn give_back(mut self) {
        if let Some(session) = self.session.take() {
            self.pool.keep(session);
        }
    }

    /// Runs a script in the background, and then gives the session back. Nobody waits for the
    /// script, so it must be one that can be lost.
    pub(super) fn give_back_after(mut self, script: String) {
        let pool = self.pool.clone();
        self.pool.last_scripts.clone().spawn(async move {
            match pool.with_timeout(self.session().link.run(script)).await {
                Ok(_) => self.give_back(),
                Err(fault) => tracing::debug!(?fault, "cannot notify waiters"),
            }
        });
    }
}

impl Drop for PooledSession {
    fn drop(&mut self) {
        // Whatever broke or stalled this connection has probably done so to the others.
        if self.session.take().is_some() {
            self.pool.idle.lock().clear();
        }
        self.pool.lent.fetch_sub(1, SeqCst);
        self.pool.returned.notify_waiters();
    }
}
