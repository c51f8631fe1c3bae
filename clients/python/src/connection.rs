//! A library client, within one process.

use std::sync::{Arc, Weak};

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::errors::Failure;
use crate::process::Process;

/// What a client talks to. It is kept so that a child can connect again after a fork.
#[derive(Clone)]
pub enum Target {
    Backend(Box<dlock::ClientBuilder>),
    Operator(dlock::RemoteConfig),
    Environment,
}

/// It closes when the Python client and all its claims are gone, or when it is told to.
pub struct Connection {
    pub process: &'static Process,
    /// Cancelling this ends every wait and releases every lock.
    pub closing: CancellationToken,
    /// Cancelled once that is done.
    pub closed: CancellationToken,
    pub claims: TaskTracker,
    target: Target,
    /// The task that `new` starts owns the client, which must be dropped on the library's thread.
    client: Weak<OnceCell<dlock::Client>>,
}

impl Connection {
    pub fn new(process: &'static Process, target: Target) -> Arc<Self> {
        let client = Arc::default();
        let (closing, closed) = (process.exiting.child_token(), CancellationToken::new());
        let claims = TaskTracker::new();
        let connection = Arc::new(Self {
            process,
            closing: closing.clone(),
            closed: closed.clone(),
            claims: claims.clone(),
            target,
            client: Arc::downgrade(&client),
        });
        let close = async move {
            closing.cancelled().await;
            claims.close();
            claims.wait().await;
            if let Some(client) = client.get() {
                client.flush().await;
            }
            closed.cancel();
        };
        process.connections.spawn_on(close, &process.runtime);
        connection
    }

    /// The library's client, which the first call makes.
    pub async fn client(&self) -> Result<dlock::Client, Failure> {
        let client = self.client.upgrade().ok_or_else(Failure::closed)?;
        // The box keeps this large future out of every claim's task.
        Ok(client.get_or_try_init(|| Box::pin(connect(self.target.clone()))).await?.clone())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

async fn connect(target: Target) -> dlock::Result<dlock::Client> {
    match target {
        Target::Backend(builder) => builder.connect().await,
        Target::Operator(config) => dlock::Client::remote(config),
        Target::Environment => dlock::Client::from_env().await,
    }
}
