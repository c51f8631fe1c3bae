//! Connections to the primary that are not in use.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::epoch::Knowledge;
use super::primary::Session;
use super::{Answer, Fault, Primary};
use crate::lock::{Error, Result};

/// One for each lane, and two for notifications, listings and health.
pub(super) const MOST_IDLE: usize = super::store::LANES + 2;
/// A server that is slow to accept connections must not be buried in them.
const MOST_CONNECTING: usize = 16;
const PATIENCE: Duration = Duration::from_secs(15);
const GOODBYE: Duration = Duration::from_millis(100);

/// Lends sessions to whoever asks, so that a process with one lock needs one connection.
pub struct Pool {
    pub primary: Primary,
    idle: Mutex<Vec<Session>>,
    returned: Notify,
    connecting: Arc<Semaphore>,
}

impl Pool {
    pub fn new(primary: Primary) -> Arc<Self> {
        let connecting = Arc::new(Semaphore::new(MOST_CONNECTING));
        Arc::new(Self { primary, idle: Mutex::default(), returned: Notify::new(), connecting })
    }

    /// Borrows a session. Connecting goes on if the call is dropped, for the next caller's sake.
    pub(super) async fn lend(self: &Arc<Self>) -> Result<Loan<'_>> {
        let mut connected = pin!(async {
            let permit = self.connecting.clone().acquire_owned().await;
            let pool = self.clone();
            let (sender, receiver) = tokio::sync::oneshot::channel();
            tokio::spawn(async move {
                if let Err(Ok(session)) =
                    sender.send(pool.primary.connect(Knowledge::Nothing).await)
                {
                    pool.keep(session);
                }
                drop(permit);
            });
            receiver.await.unwrap_or_else(|_| Err(Error::Unreachable("shutting down".into())))
        });
        let session = loop {
            let returned = self.returned.notified();
            let idle = self.idle.lock().pop();
            match idle {
                Some(session) if self.primary.is_current(&session) => break session,
                Some(_) => continue,
                None => {}
            }
            tokio::select! {
                biased;
                session = &mut connected => break session?,
                () = returned => {}
            }
        };
        Ok(Loan { pool: self, session: Some(session) })
    }

    pub(super) fn keep(&self, session: Session) {
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(session);
            self.returned.notify_waiters();
        }
    }

    /// Runs a script on the primary. It must be safe to repeat, and is not checked for its epoch.
    pub async fn run(self: &Arc<Self>, script: &str) -> Result<Vec<Answer>> {
        let attempt = || async {
            let mut loan = self.lend().await?;
            let answers = loan.session().link.run(script.to_owned()).await?;
            loan.give_back();
            Ok(answers)
        };
        patiently(attempt).await
    }

    pub(super) async fn close_idle(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        let _ = timeout(GOODBYE, join_all(idle.into_iter().map(|idle| idle.link.close()))).await;
    }
}

/// Does work that the engine does not time, and once more if an idle connection proves broken.
pub(super) async fn patiently<T, F>(attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T, Fault>>,
{
    let attempts = async {
        let first = attempt().await;
        match first {
            Err(Fault::Other(error)) => return Err(error),
            Ok(done) => return Ok(done),
            Err(_) => {}
        }
        Ok(attempt().await?)
    };
    let silent = |_| Error::Unreachable(format!("the database did not answer in {PATIENCE:?}"));
    timeout(PATIENCE, attempts).await.map_err(silent)?
}

/// A session in use. Unless it is given back, its connection is closed.
pub(super) struct Loan<'a> {
    pool: &'a Pool,
    session: Option<Session>,
}

impl Loan<'_> {
    pub fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("only giving it back takes the session")
    }

    pub fn give_back(mut self) {
        if let Some(session) = self.session.take() {
            self.pool.keep(session);
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // Whatever broke or stalled this connection has probably done so to the others.
        if self.session.is_some() {
            self.pool.idle.lock().clear();
        }
    }
}
