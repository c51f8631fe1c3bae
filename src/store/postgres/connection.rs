//! A connection that both runs scripts and receives notifications.
//!
//! The driver delivers notifications only through a `PgListener`, which must come from one of the
//! driver's pools. Such a pool retries and reconnects by itself. This module prevents both, so that
//! dlock sees every failure and surveys every new connection.

use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPool, PgPoolOptions};
use tokio::runtime::{Builder, Handle};
use tokio::time::timeout;

use super::fault::fault;
use crate::store::sql::{self, Connection, Fault, StatementResult};

/// Long enough for the driver's pool to begin its first attempt, and well short of the 10 ms that
/// it waits before its second.
const BEFORE_SECOND_ATTEMPT: Duration = Duration::from_millis(2);

/// A runtime that has shut down, and so drops at once any task that it is given.
static STOPPED: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().build().expect("it needs no resource");
    let handle = runtime.handle().clone();
    runtime.shutdown_background();
    handle
});

struct ListeningConnection {
    listener: Option<PgListener>,
    pool: PgPool,
}

pub async fn open(options: &PgConnectOptions) -> Result<Box<dyn Connection>, Fault> {
    if let Some(connection) = attempt(options).await? {
        return Ok(connection);
    }
    // The driver's pool hid the error. Only a plain connection shows whether the server is down,
    // starting or full.
    let plain = options.connect().await.map_err(fault)?;
    let _ = sqlx::Connection::close(plain).await;
    attempt(options).await?.ok_or_else(|| Fault::Full("the server turns connections away".into()))
}

/// Makes one attempt to connect. Returns `None` after an error that the driver's pool hides in
/// order to retry.
async fn attempt(options: &PgConnectOptions) -> Result<Option<Box<dyn Connection>>, Fault> {
    let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
    let pool = pool.connect_lazy_with(options.clone());
    let mut connecting = pin!(PgListener::connect_with(&pool));
    let early = timeout(BEFORE_SECOND_ATTEMPT, &mut connecting).await;
    // A path with a NUL is invalid, so any retry by the pool fails at once, without I/O.
    pool.set_connect_options(options.clone().socket("/\0"));
    let connected = match early {
        Ok(connected) => connected,
        Err(_) => connecting.await,
    };
    match connected {
        Ok(mut listener) => {
            listener.eager_reconnect(false);
            listener.ignore_pool_close_event(true);
            Ok(Some(Box::new(ListeningConnection { listener: Some(listener), pool: pool.clone() })))
        }
        Err(sqlx::Error::Io(error)) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(None),
        Err(error) => Err(fault(error)),
    }
}

impl ListeningConnection {
    fn listener(&mut self) -> &mut PgListener {
        self.listener.as_mut().expect("only closing takes the listener")
    }
}

#[async_trait]
impl Connection for ListeningConnection {
    async fn run(&mut self, script: String) -> Result<Vec<StatementResult>, Fault> {
        sql::run(self.listener(), script, |result| (result.rows_affected(), 0)).await.map_err(fault)
    }

    fn poll_notice(&mut self, context: &mut Context<'_>) -> Poll<Result<String, Fault>> {
        // `try_recv` is safe to cancel, and the socket keeps the waker.
        let notice = ready!(pin!(self.listener().try_recv()).poll(context)).map_err(fault)?;
        let lost = || Fault::Gone("the connection was lost".into());
        Poll::Ready(notice.map(|notice| notice.payload().to_owned()).ok_or_else(lost))
    }

    async fn close(mut self: Box<Self>) {
        self.listener = None;
        self.pool.close().await;
    }
}

impl Drop for ListeningConnection {
    fn drop(&mut self) {
        // Dropping a listener spawns a task that waits for the server, which would keep a stalled
        // connection open for ever. On the stopped runtime, that task is dropped at once.
        let _stopped = STOPPED.enter();
        self.listener = None;
    }
}
