//! The [`Backend`] itself. Dropping it stops its tasks, and leaves its session and claims.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::address::Address;
use super::claims::Call;
use super::heartbeat;
use super::keys::Keys;
use super::layout::Layout;
use super::session::{Link, Session};
use super::survey::{self, Survey};
use crate::host::Host;
use crate::lock::{
    Error, Grant, HeartbeatRef, Key, Record, Request, Result, Standing, Ticket, Token,
};
use crate::store::{
    Backend, Claims, Compatibility, Config, Following, Health, Heartbeat, Listener, Pace, Wait,
};

pub struct ZooKeeper {
    keys: Arc<Keys>,
    _stop: DropGuard,
}

impl ZooKeeper {
    pub fn new(config: &Config) -> Result<Self> {
        let curator = match config.compatibility {
            None => false,
            Some(Compatibility::Curator) => true,
            Some(other) => {
                return Err(Error::Invalid(format!(
                    "the compatibility {other} does not work on ZooKeeper: only Curator does"
                )));
            }
        };
        let address = Address::parse(config)?;
        let layout = Layout::new(address.root.as_deref(), curator)?;
        let (host, stop) = (<dyn Host>::system(), CancellationToken::new());
        let link = Link::new(address, layout, config.max_lease, host.clone(), stop.clone());
        let keys = Keys::new(link, host, stop.clone());
        keys.spawn(survey::sweep(keys.clone(), config.serves_cluster));
        Ok(Self { keys, _stop: stop.drop_guard() })
    }

    fn call(&self, key: &Key) -> Result<Call<'_>> {
        Ok(Call { keys: &self.keys, slot: self.keys.slot(key)? })
    }
}

#[async_trait]
impl Claims for ZooKeeper {
    async fn claim(&self, key: &Key, request: &Arc<Request>, wait: Wait) -> Result<Standing> {
        self.call(key)?.claim(request, wait).await
    }

    async fn renew(&self, key: &Key, ticket: &Ticket, token: Token, ready: bool) -> Result<Grant> {
        self.call(key)?.renew(ticket, token, ready).await
    }

    async fn release(&self, key: &Key, ticket: &Ticket, keep_for: Option<Duration>) -> Result<()> {
        self.call(key)?.release(ticket, keep_for).await
    }

    /// The server itself tells waiters, so nothing is ever owed.
    async fn flush(&self) {}
}

#[async_trait]
impl Backend for ZooKeeper {
    async fn inspect(&self, key: &Key) -> Result<Arc<Record>> {
        Survey::new(&self.keys).inspect(key).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
        Survey::new(&self.keys).list(prefix)
    }

    fn follow(&self, key: &Key, _: Pace, listener: Listener) -> Following {
        self.keys.follow(key, listener)
    }

    async fn revoke(&self, key: &Key, holder: &str, reason: &str) -> Result<()> {
        self.call(key)?.revoke(holder, reason).await
    }

    fn heartbeat(&self, namespace: &str, owner: &str, lease: Duration) -> Heartbeat {
        heartbeat::start(&self.keys, Key::heartbeat(namespace, owner, lease), owner, lease)
    }

    async fn adopt(&self, key: &Key, ticket: &Ticket, heartbeat: &HeartbeatRef) -> Result<()> {
        self.call(key)?.adopt(ticket, heartbeat).await
    }

    async fn health(&self) -> Result<Health> {
        let ask = |session: Arc<Session>| async move {
            // Only a write shows that there is a quorum, and that this user may lock.
            session.client.set_data(&session.layout.zxid(), &[], None).await?;
            let settings = *session.settings.lock();
            let validity = session.validity(settings.max_lease);
            let warning = (validity < settings.max_lease / 2).then(|| {
                let timeout = session.client.session_timeout();
                format!(
                    "the server's maxSessionTimeout of {timeout:?} makes a renewal good for \
                     {validity:?} at most, whatever the lease"
                )
            });
            Ok(Health {
                server_version: "ZooKeeper".into(),
                storage_id: format!("zookeeper-{:016x}", settings.id),
                max_lease: settings.max_lease,
                paused_for: session.paused_for(),
                warnings: warning.into_iter().collect(),
            })
        };
        let mut health = self.keys.persist(None, ask).await?;
        if let Some(version) = self.keys.link.address.server_version().await {
            health.server_version = format!("ZooKeeper {version}");
        }
        Ok(health)
    }

    async fn init(&self) -> Result<()> {
        self.keys.persist(None, |_| async { Ok(()) }).await
    }
}
