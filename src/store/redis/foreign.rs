//! Locks that other programs take with `SET key value NX PX`.

use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{Value, cmd};
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::locate::{Locator, in_time};
use super::url::{RedisUrl, Topology};
use crate::host::now;
use crate::lock::{Error, Instant, Result};
use crate::store::{Config, ForeignHolder, ForeignLocks, ForeignOutcome};

const SCRIPT: &str = include_str!("foreign.lua");
const CONNECTIONS: usize = 8;

pub struct SetNx {
    locator: Locator,
    /// How long a connection is reused before the primary is looked up again.
    trust: Duration,
    /// The idle connections, each with the time until which it may be reused.
    idle: Mutex<Vec<(Connection, Instant)>>,
    permits: Semaphore,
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
        let locator = Locator::new(target, config.tls.clone());
        Ok(Self { locator, trust, idle: Mutex::default(), permits: Semaphore::new(CONNECTIONS) })
    }

    async fn run(
        &self,
        operation: &str,
        name: &str,
        owner_value: &str,
        time: Duration,
    ) -> Result<ForeignOutcome> {
        let _permit = self.permits.acquire().await;
        let (mut connection, trusted_until) = match self.take_idle() {
            Some(idle) => idle,
            None => (self.locator.primary().await?.connection, now() + self.trust),
        };
        let ms = u64::from(u32::try_from(time.as_secs()).unwrap_or(u32::MAX)) * 1000
            + u64::from(time.subsec_micros().div_ceil(1000));
        let mut command = cmd("EVAL");
        command.arg(SCRIPT).arg(1).arg(name).arg(operation).arg(owner_value).arg(ms);
        let address = connection.address.clone();
        let answer = in_time(&address, connection.call(&command)).await?;
        let attempt = match connection.parse::<(i64, Value)>(answer)? {
            (0, _) => ForeignOutcome::Missed(None),
            (1, _) => ForeignOutcome::Ours,
            (_, Value::BulkString(value)) => ForeignOutcome::Missed(Some(ForeignHolder::new(
                &String::from_utf8_lossy(&value),
                None,
            ))),
            _ => return Err(connection.unexpected()),
        };
        self.idle.lock().push((connection, trusted_until));
        Ok(attempt)
    }

    fn take_idle(&self) -> Option<(Connection, Instant)> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|(connection, until)| now() < *until && !connection.was_closed());
        idle.pop()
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
