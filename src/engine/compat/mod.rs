//! Sharing locks with programs that lock another way.
//!
//! dlock's own queue decides whose turn it is. The claim that the queue grants must then take the
//! foreign lock too, and counts as the first waiter until it has done so.

mod acquisition_times;
mod claims;
mod follow;
mod foreign_lock;
mod view;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;

use self::foreign_lock::Compat;
use super::timeout::with_timeout;
use crate::host::Host;
use crate::lock::{HeartbeatRef, Key, Record, Result, Ticket, Token};
use crate::store::{
    Backend, Compatibility, FollowHandle, ForeignLocks, Health, Heartbeat, Move, Pace,
    RecordListener,
};

/// How many foreign locks a listing reads concurrently.
const READS_AT_ONCE: usize = 4;

/// A backend whose holders also hold the `foreign` lock of the same name.
pub fn with_compatibility(
    inner: Arc<dyn Backend>,
    kind: Compatibility,
    foreign: Arc<dyn ForeignLocks>,
    host: Arc<dyn Host>,
) -> Arc<dyn Backend> {
    Arc::new(Compat { inner, kind, foreign, host, acquisition_times: Arc::default() })
}

#[async_trait]
impl Backend for Compat {
    async fn inspect(&self, key: &Key) -> Result<Arc<Record>> {
        self.with_foreign_holder(key, self.inner.inspect(key).await?).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
        let this = self.clone();
        let looks = self.inner.list(prefix).map(move |listed| {
            let this = this.clone();
            async move {
                let (key, record) = listed?;
                let record = match record {
                    Ok(record) => this.with_foreign_holder(&key, record).await,
                    unreadable => unreadable,
                };
                Ok((key, record))
            }
        });
        looks.buffered(READS_AT_ONCE).boxed()
    }

    fn follow(&self, key: &Key, pace: Pace, listener: RecordListener) -> FollowHandle {
        if key.is_heartbeat() {
            return self.inner.follow(key, pace, listener);
        }
        follow::start(self.clone(), key.clone(), pace, listener)
    }

    async fn revoke(&self, key: &Key, holder: &str, reason: &str) -> Result<()> {
        self.inner.revoke(key, holder, reason).await
    }

    fn heartbeat(&self, namespace: &str, owner: &str, lease: Duration) -> Heartbeat {
        self.inner.heartbeat(namespace, owner, lease)
    }

    async fn adopt(&self, key: &Key, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()> {
        self.inner.adopt(key, ticket, heartbeat).await
    }

    async fn health(&self) -> Result<Health> {
        let health = self.inner.health().await?;
        with_timeout(&*self.host, self.foreign.check()).await?;
        Ok(health)
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        self.inner.record_move(end).await
    }

    async fn init(&self) -> Result<()> {
        self.inner.init().await?;
        with_timeout(&*self.host, self.foreign.check()).await
    }
}
