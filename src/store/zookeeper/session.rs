//! The process's one session, and its replacement when it is of no more use.
//!
//! A session is never closed, only left: its nodes stay for others to adopt.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use zookeeper_client as zk;

use super::address::Address;
use super::fault::{Fault, Try};
use super::history::History;
use super::layout::Layout;
use super::load::Load;
use super::settings::{Origin, Settings};
use super::writer::{self, Job};
use crate::host::Host;
use crate::lock::Error;
use crate::store::DEFAULT_MAX_LEASE;

/// A connection that is silent for this long is replaced, well within a lease.
const CONNECTION_TIMEOUT: Duration = Duration::from_millis(1500);
/// The client library waits ever longer between reconnections, so it gets only this long.
const RECONNECTION_TIME: Duration = Duration::from_secs(4);
/// To restore watches, the client library sends requests that grow with their number, until the
/// server refuses them. With more than this, a new session is the quicker way back.
const MAX_RESTORED_WATCHES: usize = 4096;
/// The longest that one step may take, with its retries.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Session {
    pub client: zk::Client,
    pub host: Arc<dyn Host>,
    pub layout: Layout,
    pub acls: zk::Acls<'static>,
    pub origin: Origin,
    pub settings: Mutex<Settings>,
    /// Cancelled when the session has ended, or was given up.
    pub over: CancellationToken,
    pub jobs: mpsc::UnboundedSender<Job>,
    /// Numbers listings in the order of their sending, across sessions.
    pub listings: Arc<AtomicU64>,
    /// Whether the last key that was new to this process had no parent. The next is likely alike.
    pub parents_are_missing: AtomicBool,
    pub load: Load,
    history: Arc<Mutex<History>>,
    /// It has one clone for each watch.
    watches: Arc<()>,
}

impl Session {
    pub fn id(&self) -> i64 {
        self.client.session_id().0
    }

    /// How long a claim is safe after a write through this session was sent.
    ///
    /// A follower forwards the write at once, but tells the leader only later that the session
    /// is alive. So the leader may count the time-out from a ping some way back.
    pub fn validity(&self, lease: Duration) -> Duration {
        lease.min(self.client.session_timeout() / 2)
    }

    /// How much longer this process makes no claims, because the root lost its nodes.
    pub fn paused_for(&self) -> Option<Duration> {
        self.history.lock().paused_for(self.host.now())
    }

    /// What a watch reports. It counts as one of the session's until then.
    pub fn event(
        &self,
        watcher: zk::OneshotWatcher,
    ) -> impl Future<Output = zk::EventType> + use<> {
        let counted = self.watches.clone();
        async move {
            let _counted = counted;
            watcher.changed().await.event_type
        }
    }

    /// The result of `work`, unless the session is over first.
    pub async fn during<T>(&self, work: impl Future<Output = Try<T>>) -> Try<T> {
        tokio::select! {
            biased;
            () = self.over.cancelled() => Err(ended()),
            result = work => result,
        }
    }

    async fn follow_settings(&self) -> Try<()> {
        let path = self.layout.settings();
        loop {
            let (data, stat, watcher) = match self.client.get_and_watch_data(&path).await {
                Ok(found) => found,
                Err(error) => match Fault::from(error) {
                    Fault::Interrupted(_) if !self.client.state().is_terminated() => {
                        self.host.sleep(CONNECTION_TIMEOUT / 10).await;
                        continue;
                    }
                    fault => return Err(fault),
                },
            };
            if Origin::from(&stat) != self.origin {
                return Ok(());
            }
            let settings = Settings::decode(&data, &self.layout)?;
            self.history.lock().note(self.origin, settings.max_lease, self.host.now());
            *self.settings.lock() = settings;
            if watcher.changed().await.event_type == zk::EventType::NodeDeleted {
                return Ok(());
            }
        }
    }

    async fn until_lost(&self) {
        let mut states = self.client.state_watcher();
        loop {
            let state = states.state();
            if state.is_terminated() {
                return;
            }
            let limit = match state {
                zk::SessionState::Disconnected
                    if Arc::strong_count(&self.watches) > MAX_RESTORED_WATCHES =>
                {
                    return;
                }
                zk::SessionState::Disconnected => RECONNECTION_TIME,
                _ => Duration::MAX,
            };
            if tokio::time::timeout(limit, states.changed()).await.is_err() {
                return;
            }
        }
    }
}

pub fn ended() -> Fault {
    Fault::Interrupted("the session ended".into())
}

type Opening = Shared<BoxFuture<'static, Try<Arc<Session>>>>;

/// Opens sessions, one at a time.
pub struct Link {
    pub address: Address,
    pub layout: Layout,
    max_lease: Option<Duration>,
    host: Arc<dyn Host>,
    stop: CancellationToken,
    listings: Arc<AtomicU64>,
    history: Arc<Mutex<History>>,
    current: Mutex<Option<Opening>>,
}

impl Link {
    pub fn new(
        address: Address,
        layout: Layout,
        max_lease: Option<Duration>,
        host: Arc<dyn Host>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (listings, history, current) = Default::default();
        Arc::new(Self { address, layout, max_lease, host, stop, listings, history, current })
    }

    pub async fn session(self: &Arc<Self>) -> Try<Arc<Session>> {
        if self.stop.is_cancelled() {
            return Err(Error::Unreachable("the backend was closed".into()).into());
        }
        let opening = {
            let mut current = self.current.lock();
            match current.as_ref().map(Shared::peek) {
                Some(Some(Ok(session))) if !session.over.is_cancelled() => {
                    return Ok(session.clone());
                }
                Some(None) => {}
                _ => *current = None,
            }
            current.get_or_insert_with(|| self.begin_opening()).clone()
        };
        opening.await
    }

    /// In a task of its own, so that it goes on when a caller gives up.
    fn begin_opening(self: &Arc<Self>) -> Opening {
        let (opened, opening) = oneshot::channel();
        let opening = opening.map(|sent| sent.unwrap_or_else(|_| Err(ended()))).boxed().shared();
        let (link, result) = (self.clone(), opening.clone());
        self.host.spawn(Box::pin(async move {
            let session = link.host.before(link.host.now() + PATIENCE, link.open()).await;
            let _ =
                opened.send(session.unwrap_or_else(|| Err(Fault::Interrupted("timed out".into()))));
            // Awaited here too, or the next caller would be handed a failure that is long past.
            let _ = result.await;
        }));
        opening
    }

    async fn connect(&self) -> Try<zk::Client> {
        let Address { hosts, tls, .. } = &self.address;
        let connector = (self.address.connector())
            .with_detached()
            .with_fail_eagerly()
            .with_connection_timeout(CONNECTION_TIMEOUT)
            .with_session_timeout(2 * self.max_lease.unwrap_or_default().max(DEFAULT_MAX_LEASE));
        let connected = match tls {
            Some((tls, _)) => connector.with_tls(tls.clone()).secure_connect(hosts).await,
            None => connector.connect(hosts).await,
        };
        match connected.map_err(Fault::from) {
            Err(Fault::Interrupted(_)) => Err(self.address.diagnose().await.into()),
            connected => connected,
        }
    }

    async fn open(&self) -> Try<Arc<Session>> {
        let client = self.connect().await?;
        let acls = match self.address.private_nodes {
            true => zk::Acls::creator_all(),
            false => zk::Acls::anyone_all(),
        };
        let (settings, origin) =
            Settings::prepare(&client, &self.layout, acls, self.max_lease, self.host.random())
                .await?;
        self.history.lock().note(origin, settings.max_lease, self.host.now());
        let (jobs, queue) = mpsc::unbounded_channel();
        let session = Arc::new(Session {
            client,
            host: self.host.clone(),
            layout: self.layout.clone(),
            acls,
            origin,
            settings: Mutex::new(settings),
            over: self.stop.child_token(),
            jobs,
            listings: self.listings.clone(),
            parents_are_missing: AtomicBool::new(false),
            load: Load::default(),
            history: self.history.clone(),
            watches: Arc::new(()),
        });
        let served = session.clone();
        self.host.spawn(Box::pin(async move {
            tokio::select! {
                () = writer::run(&served, queue) => {}
                () = served.over.cancelled() => {}
                () = served.until_lost() => tracing::warn!("the ZooKeeper session was lost"),
                _ = served.follow_settings() => {}
            }
            served.over.cancel();
        }));
        Ok(session)
    }
}
