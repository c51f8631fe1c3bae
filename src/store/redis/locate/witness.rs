//! Those who elect primaries, asked after each batch whether theirs is still the same.

use futures::future::try_join_all;
use redis::{Cmd, Value};

use crate::lock::Result;
use crate::store::redis::connection::{Connection, unreachable};

/// A Sentinel, or another primary of the Cluster.
pub struct Witness {
    pub connection: Connection,
    pub question: Cmd,
    /// What it said when it named the primary.
    pub answer: Value,
}

/// The witnesses are a bare majority, so all must agree. If one is slow or gone, connecting
/// again picks others.
pub async fn confirm(witnesses: &mut [Witness]) -> Result<()> {
    try_join_all(witnesses.iter_mut().map(Witness::confirm)).await.map(drop)
}

impl Witness {
    async fn confirm(&mut self) -> Result<()> {
        if self.connection.call(&self.question).await? == self.answer {
            return Ok(());
        }
        Err(unreachable(&self.connection.address, "says that the primary has changed"))
    }
}
