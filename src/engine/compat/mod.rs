//! Sharing locks with programs that lock another way.
//!
//! dlock's own queue decides whose turn it is. The claim that the queue grants must then take the
//! foreign lock too, and counts as the first waiter until it has done so.

mod acquisition_times;
mod claims;
mod follow;
mod view;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;

use self::acquisition_times::AcquisitionTimes;
use self::view::ForeignLockState;
use super::core::{LONGEST_TRY, no_answer};
use crate::host::Host;
use crate::lock::{Error, HeartbeatRef, Key, Record, Result, Ticket, Token};
use crate::store::{
    Backend, Compatibility, FollowHandle, ForeignHolder, ForeignLocks, Health, Heartbeat, Move,
    Pace, RecordListener,
};

/// How often the claim whose turn it is tries to take the foreign lock.
const POLL: Duration = Duration::from_millis(200);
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

#[derive(Clone)]
struct Compat {
    inner: Arc<dyn Backend>,
    kind: Compatibility,
    foreign: Arc<dyn ForeignLocks>,
    host: Arc<dyn Host>,
    acquisition_times: Arc<AcquisitionTimes>,
}

/// The other programs' name for a lock.
fn name(key: &Key) -> String {
    [key.name(), key.tag().unwrap_or_default()].concat()
}

impl Compat {
    /// The owner value that dlock writes into the foreign lock for this claim. It is a hash, so
    /// every process derives the same value, and nobody can recover the claim's id from it.
    fn mark(&self, key: &Key, ticket: &Ticket) -> String {
        let claim = [key.as_stored(), ticket.id.as_str(), ticket.owner.as_str()].join("\0");
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, claim.as_bytes());
        self.foreign.mark(digest.as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes))
    }

    async fn with_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = self.host.before(self.host.now() + LONGEST_TRY, work).await;
        answer.unwrap_or_else(|| Err(no_answer(LONGEST_TRY)))
    }

    async fn read_holder(&self, key: &Key) -> Result<Option<ForeignHolder>> {
        self.with_timeout(self.foreign.read_holder(&name(key))).await
    }

    /// Reads the foreign lock once, and adjusts the record to show who really holds the lock.
    async fn with_foreign_holder(&self, key: &Key, record: Arc<Record>) -> Result<Arc<Record>> {
        if key.is_heartbeat() {
            return Ok(record);
        }
        let mut foreign_holder = match self.read_holder(key).await {
            // No foreign lock can have this name, so its claims were made without compatibility.
            Err(Error::Invalid(_)) => return Ok(record),
            found => found?,
        };
        let hold = record.holders().first().map_or(ForeignLockState::Pending, |claim| {
            let mark = self.mark(key, &claim.request.ticket);
            match foreign_holder.take_if(|foreign_holder| foreign_holder.mark == mark) {
                Some(_) => ForeignLockState::Taken,
                None if view::is_known_taken(claim) => {
                    ForeignLockState::Lost(view::why_lost(self.kind, foreign_holder.as_ref()))
                }
                None => ForeignLockState::Pending,
            }
        });
        let foreign =
            foreign_holder.map(|found| view::claim_of(self.kind, &found, self.host.wall()));
        Ok(Arc::new(view::show(&record, &hold, foreign)))
    }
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
        self.with_timeout(self.foreign.check()).await?;
        Ok(health)
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        self.inner.record_move(end).await
    }

    async fn init(&self) -> Result<()> {
        self.inner.init().await?;
        self.with_timeout(self.foreign.check()).await
    }
}
