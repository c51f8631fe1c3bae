//! What a claim asks the library for.

use std::time::Duration;

use dlock::{Client, Guard, Lock};

use crate::client::With;
use crate::connection::Connection;
use crate::errors::Failure;

/// The arguments of `Client.lock`, other than the time-out.
pub struct LockOptions {
    pub name: String,
    pub tag: Option<String>,
    pub shared: bool,
    pub permits: Option<u32>,
    pub priority: i32,
    pub preempt_after: Option<Duration>,
    pub lease: Option<Duration>,
    pub holder: Option<String>,
}

impl LockOptions {
    fn describe(&self, client: &Client) -> Lock {
        (client.lock(&self.name))
            .priority(self.priority)
            .with(self.tag.as_deref(), Lock::tag)
            .with(self.shared.then_some(()), |lock, ()| lock.shared())
            .with(self.permits, Lock::permits)
            .with(self.preempt_after, Lock::preempt_after)
            .with(self.lease, Lock::lease)
            .with(self.holder.as_deref(), Lock::holder)
    }
}

/// One lock, or several to take together.
pub struct Request {
    pub locks: Vec<LockOptions>,
    pub timeout: Option<Duration>,
}

impl Request {
    pub async fn describe(&self, connection: &Connection) -> Result<Lock, Failure> {
        let client = connection.client().await?;
        let locks = self.locks.iter().map(|lock| lock.describe(&client));
        Ok(locks.reduce(Lock::and).expect("a request has a lock"))
    }

    pub async fn acquire(&self, connection: &Connection) -> Result<Guard, Failure> {
        let lock = self.describe(connection).await?;
        Ok(match self.timeout {
            Some(limit) => lock.acquire_within(limit).await?,
            None => lock.acquire().await?,
        })
    }

    /// For each lock that was named, its index in `Guard::tokens`, which has a repeated lock once.
    pub fn token_indices(&self) -> Vec<usize> {
        let mut distinct = Vec::new();
        let indices = self.locks.iter().map(|lock| {
            let name = (&lock.name, &lock.tag);
            distinct.iter().position(|other| *other == name).unwrap_or_else(|| {
                distinct.push(name);
                distinct.len() - 1
            })
        });
        indices.collect()
    }
}
