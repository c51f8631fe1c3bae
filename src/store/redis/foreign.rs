//! Locks that other programs take with `SET key value NX PX`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{Cmd, Value, cmd};
use tokio::sync::{Semaphore, oneshot};

use super::connection::Connection;
use super::locate::{Locator, in_time};
use super::url::{RedisUrl, Topology};
use crate::host::now;
use crate::lock::{Error, Instant, Result};
use crate::store::{Config, ForeignHolder, ForeignLocks, ForeignOutcome};

const SCRIPT: &str = include_str!("foreign.lua");
const CONNECTIONS: usize = 8;

pub struct SetNx(Arc<Pipelines>);

/// Sends the calls that are waiting together, in one round trip.
struct Pipelines {
    locator: Locator,
    /// How long a connection is reused before the primary is looked up again.
    trust: Duration,
    /// The idle connections, each with the time until which it may be reused.
    idle: Mutex<Vec<(Connection, Instant)>>,
    permits: Semaphore,
    /// The calls for the next pipeline.
    waiting: Mutex<Vec<(Cmd, oneshot::Sender<Result<ForeignOutcome>>)>>,
}

impl SetNx {
    pub fn new(config: &Config) -> Result<Self> {
        let target = RedisUrl::from_config(config)?;
        let trust = match target.topology {
            Topology::Cluster => {
                return Err(Error::Invalid(
                    "the compatibility SetNX does not work on Redis Cluster: dlock follows the \
                     primary of one slot only"
                        .into(),
                ));
            }
            Topology::Standalone if target.hosts.len() == 1 => Duration::from_secs(60),
            _ => Duration::from_secs(1),
        };
        Ok(Self(Arc::new(Pipelines {
            locator: Locator::new(target, config.tls.clone()),
            trust,
            idle: Mutex::default(),
            permits: Semaphore::new(CONNECTIONS),
            waiting: Mutex::default(),
        })))
    }

    async fn run(
        &self,
        operation: &str,
        name: &str,
        owner_value: &str,
        time: Duration,
    ) -> Result<ForeignOutcome> {
        let ms = u64::from(u32::try_from(time.as_secs()).unwrap_or(u32::MAX)) * 1000
            + u64::from(time.subsec_micros().div_ceil(1000));
        let mut command = cmd("EVAL");
        command.arg(SCRIPT).arg(1).arg(name).arg(operation).arg(owner_value).arg(ms);
        let (reply, answer) = oneshot::channel();
        self.0.waiting.lock().push((command, reply));
        // A task of its own sends the pipeline, so that a caller that gives up fails no other.
        tokio::spawn(self.0.clone().send_waiting());
        answer.await.unwrap_or_else(|_| Err(Error::unreachable("the runtime is shutting down")))
    }
}

impl Pipelines {
    async fn send_waiting(self: Arc<Self>) {
        let _permit = self.permits.acquire().await;
        let calls = std::mem::take(&mut *self.waiting.lock());
        let (commands, replies): (Vec<_>, Vec<_>) =
            calls.into_iter().filter(|(_, reply)| !reply.is_closed()).unzip();
        if commands.is_empty() {
            return;
        }
        let outcomes = self.send(&commands).await;
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); replies.len()]);
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }

    async fn send(&self, commands: &[Cmd]) -> Result<Vec<Result<ForeignOutcome>>> {
        let (mut connection, trusted_until) = match self.take_idle() {
            Some(idle) => idle,
            None => (self.locator.primary().await?.connection, now() + self.trust),
        };
        commands.iter().for_each(|command| connection.queue(command));
        let (address, mut outcomes) = (connection.address.clone(), Vec::new());
        while outcomes.len() < commands.len() {
            let answer = in_time(&address, connection.receive()).await?;
            outcomes.push(outcome(&connection, answer));
        }
        // An error may mean that the server is no longer the primary.
        if outcomes.iter().all(Result::is_ok) {
            self.idle.lock().push((connection, trusted_until));
        }
        Ok(outcomes)
    }

    fn take_idle(&self) -> Option<(Connection, Instant)> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|(connection, until)| now() < *until && !connection.was_closed());
        idle.pop()
    }
}

fn outcome(connection: &Connection, answer: Value) -> Result<ForeignOutcome> {
    match connection.parse::<(i64, Value)>(answer)? {
        (0, _) => Ok(ForeignOutcome::Missed(None)),
        (1, _) => Ok(ForeignOutcome::Ours),
        (_, Value::BulkString(value)) => {
            let holder = ForeignHolder::new(&String::from_utf8_lossy(&value), None);
            Ok(ForeignOutcome::Missed(Some(holder)))
        }
        _ => Err(connection.unexpected()),
    }
}

#[async_trait]
impl ForeignLocks for SetNx {
    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        self.run("take", name, owner_value, ttl).await
    }

    async fn extend(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        self.run("extend", name, owner_value, ttl).await
    }

    async fn release(&self, name: &str, owner_value: &str, after: Duration) -> Result<()> {
        self.run("release", name, owner_value, after).await.map(drop)
    }

    async fn read_holder(&self, name: &str) -> Result<Option<ForeignHolder>> {
        Ok(match self.run("look", name, "", Duration::ZERO).await? {
            ForeignOutcome::Missed(foreign_holder) => foreign_holder,
            ForeignOutcome::Ours => None,
        })
    }
}
