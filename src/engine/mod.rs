//! Claims over a store: batching, waiting and expiry.
//!
//! Keys are shared out among a few lanes. A lane has one batch in flight, and whatever arrives
//! meanwhile is the next batch. Each key in use has a state, which turns what is asked of the key
//! into steps of that batch.

mod alarm;
mod call;
mod compat;
mod connect;
mod core;
pub(crate) mod fair_queue;
mod heartbeat;
mod key;
mod lane;
mod monitor;
pub mod renewal;
mod scheduler;
mod sweep;
mod timeout;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use self::call::Op;
pub use self::compat::with_compatibility;
pub use self::connect::connect;
#[cfg(feature = "kubernetes")]
pub use self::connect::connect_to_cluster;
use self::core::Core;
#[cfg(feature = "internals")]
pub use self::key::record_of;
use self::lane::Lane;
use self::monitor::HeartbeatMonitors;
use self::timeout::with_timeout;
use crate::host::Host;
use crate::lock::{
    Claim, ClaimStatus, Error, Grant, HeartbeatRef, Key, Record, Request, Result, Ticket, Token,
};
use crate::store::{
    Backend, Claims, FollowHandle, Health, Heartbeat, Move, Pace, RecordListener, Store, Wait,
};

const MAX_REASON_BYTES: usize = 256;
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

/// The [`Backend`] for any [`Store`]. Dropping it stops its tasks.
pub struct Engine(Arc<Core>);

impl Engine {
    /// Starts the lanes. For `serves_cluster`, see [`crate::store::Config`].
    pub fn start(store: Arc<dyn Store>, host: Arc<dyn Host>, serves_cluster: bool) -> Self {
        let (core, inboxes) = Core::new(store, host, serves_cluster);
        let monitors = HeartbeatMonitors::new(core.clone());
        for (index, inbox) in inboxes.into_iter().enumerate() {
            core.spawn(Lane::new(core.clone(), monitors.clone(), index, inbox).run());
        }
        core.spawn(sweep::run(core.clone()));
        Self(core)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[async_trait]
impl Claims for Engine {
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<ClaimStatus> {
        self.0.claim(key, request, wait).await
    }

    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        self.0.renew(key, ticket, token, ready).await
    }

    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        self.0.ask(key, |reply| Op::Leave { ticket: ticket.clone(), keep_for, reply }).await
    }

    async fn flush(&self) {
        let host = &self.0.host;
        host.before(host.now() + LONGEST_FLUSH, self.0.store.flush()).await;
    }

    async fn holders(&self, key: &Key) -> Result<Vec<String>> {
        Ok(names(self.0.read(key).await?.holders()))
    }

    async fn tags(&self, key: &Key) -> Result<BTreeMap<String, Vec<String>>> {
        let (mut listing, mut tags) = (self.list(key.name()), BTreeMap::new());
        while let Some((found, record)) = listing.try_next().await? {
            if let Some(tag) = found.tag().filter(|_| found.name() == key.name()) {
                tags.insert(tag.to_owned(), names(&record?.claims));
            }
        }
        Ok(tags)
    }
}

#[async_trait]
impl Backend for Engine {
    async fn inspect(&self, key: &Key) -> Result<Arc<Record>> {
        let record = self.0.read(key).await?;
        self.0.with_last_renewals(record, &mut Default::default()).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
        sweep::list(self.0.clone(), prefix)
    }

    fn follow(&self, key: &Key, pace: Pace, listener: RecordListener) -> FollowHandle {
        self.0.follow(key, pace, listener)
    }

    async fn revoke(&self, key: &Key, holder: &str, reason: &str) -> Result<()> {
        if reason.len() > MAX_REASON_BYTES {
            return Err(Error::Invalid(format!(
                "the reason is over {MAX_REASON_BYTES} bytes long"
            )));
        }
        let (holder, reason) = (holder.to_owned(), reason.to_owned());
        self.0.ask(key, |reply| Op::Revoke { holder, reason, positions: None, reply }).await
    }

    fn heartbeat(&self, namespace: &str, owner: &str, lease: Duration) -> Heartbeat {
        heartbeat::start(&self.0, Key::heartbeat(namespace, owner, lease), owner, lease)
    }

    async fn adopt(&self, key: &Key, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()> {
        self.0.check_session(Some(heartbeat))?;
        let (ticket, adopter) = (ticket.clone(), heartbeat.clone());
        self.0.ask(key, |reply| Op::Adopt { ticket, heartbeat: adopter, reply }).await?;
        self.0.check_session(Some(heartbeat))
    }

    async fn health(&self) -> Result<Health> {
        with_timeout(&*self.0.host, self.0.store.health()).await
    }

    async fn record_move(&self, end: &Move) -> Result<Token> {
        self.0.store.record_move(end).await
    }

    async fn init(&self) -> Result<()> {
        with_timeout(&*self.0.host, self.0.store.init()).await
    }
}

fn names(claims: &[Claim]) -> Vec<String> {
    claims.iter().map(|claim| claim.request.holder.to_string()).collect()
}
