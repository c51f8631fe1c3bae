//! Locks that other programs take with `SET key value NX PX`.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{Cmd, Script, Value};
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::locate::{Locator, in_time};
use super::url::{RedisUrl, Topology};
use crate::host::now;
use crate::lock::{Error, Instant, Result};
use crate::store::batcher::{Batcher, OpenBatch};
use crate::store::{Config, ForeignHolder, ForeignLocks, ForeignOutcome};

const SOURCE: &str = include_str!("foreign.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
const CONNECTIONS: usize = 8;

type Answer = Result<Option<ForeignOutcome>>;

pub struct SetNx(Arc<Pipelines>);

/// Sends the calls that are waiting together, in one round trip.
struct Pipelines {
    locator: Locator,
    /// How long a connection is reused before the primary is looked up again.
    trust: Duration,
    /// The idle connections, each with the time until which it may be reused.
    idle: Mutex<Vec<(Connection, Instant)>>,
    permits: Semaphore,
    batcher: Batcher<Cmd, Answer>,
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
            batcher: Batcher::default(),
        })))
    }

    async fn run(
        &self,
        operation: &str,
        name: &str,
        owner_value: &str,
        time: Duration,
    ) -> Result<ForeignOutcome> {
        let command = |verb, script| {
            let mut command = Cmd::with_capacity(7, 128 + name.len());
            command.arg(verb).arg(script).arg(1).arg(name).arg(operation).arg(owner_value);
            command.arg(milliseconds(time));
            command
        };
        match self.call(command("EVALSHA", SCRIPT.get_hash())).await? {
            Some(outcome) => Ok(outcome),
            None => (self.call(command("EVAL", SOURCE)).await?)
                .ok_or_else(|| Error::unreachable("Redis did not run the script")),
        }
    }

    /// Returns `None` if the command did nothing: a `SET` found the key taken, or the server does
    /// not have the script.
    async fn call(&self, command: Cmd) -> Answer {
        let answer = self.0.batcher.call(command, |batch| self.0.clone().send_batch(batch)).await;
        answer.unwrap_or_else(|| Err(Error::unreachable("the runtime is shutting down")))
    }
}

impl Pipelines {
    async fn send_batch(self: Arc<Self>, batch: OpenBatch<Cmd, Answer>) {
        let _permit = self.permits.acquire().await;
        let (commands, replies): (Vec<_>, Vec<_>) = batch.close().into_iter().unzip();
        if commands.is_empty() {
            return;
        }
        let outcomes = self.send(&commands).await;
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); replies.len()]);
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }

    async fn send(&self, commands: &[Cmd]) -> Result<Vec<Answer>> {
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

fn milliseconds(time: Duration) -> u64 {
    u64::from(u32::try_from(time.as_secs()).unwrap_or(u32::MAX)) * 1000
        + u64::from(time.subsec_micros().div_ceil(1000))
}

fn outcome(connection: &Connection, answer: Value) -> Answer {
    match answer {
        Value::Nil => Ok(None),
        Value::ServerError(error) if error.code() == "NOSCRIPT" => Ok(None),
        Value::Okay | Value::Int(1) => Ok(Some(ForeignOutcome::Ours)),
        Value::Int(0) => Ok(Some(ForeignOutcome::Missed(None))),
        Value::BulkString(value) => {
            let holder = ForeignHolder::new(&String::from_utf8_lossy(&value), None);
            Ok(Some(ForeignOutcome::Missed(Some(holder))))
        }
        other => connection.parse::<()>(other).and(Err(connection.unexpected())),
    }
}

#[async_trait]
impl ForeignLocks for SetNx {
    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        let mut set = Cmd::with_capacity(6, 64 + name.len());
        set.arg("SET").arg(name).arg(owner_value).arg("NX").arg("PX").arg(milliseconds(ttl));
        match self.call(set).await? {
            Some(taken) => Ok(taken),
            // The key may have this owner value already.
            None => self.extend(name, owner_value, ttl).await,
        }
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
