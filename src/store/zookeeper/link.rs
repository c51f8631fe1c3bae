//! Opening the process's one session, and a new one whenever it ends.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;
use zookeeper_client as zk;

use super::address::Address;
use super::fault::no_answer;
use super::layout::Layout;
use super::session::Session;
use super::settings::{Origin, RootHistory, RootSettings};
use super::spawner::on_tokio;
use crate::host::Host;
use crate::lock::{BackOff, Error, Result};
use crate::store::{Change, ChangeSink, Config, DEFAULT_MAX_LEASE, PauseTimer};

/// A connection that is silent for this long is replaced, well within a lease.
const CONNECTION_TIMEOUT: Duration = Duration::from_millis(1500);
const OPENING_TIME: Duration = Duration::from_secs(10);
const RETRY: BackOff = BackOff::new(Duration::from_millis(25), Duration::from_secs(1));
const NEW_WATCHES_AT_ONCE: usize = 128;

type Opening = Shared<BoxFuture<'static, Result<Arc<Session>>>>;

pub struct SessionLink {
    pub address: Address,
    pub layout: Layout,
    pub host: Arc<dyn Host>,
    pub stop: CancellationToken,
    pub sink: OnceLock<ChangeSink>,
    pub history: Arc<Mutex<RootHistory>>,
    config: Config,
    timer: Arc<PauseTimer>,
    current: Mutex<Option<Opening>>,
    /// How many openings in a row have failed.
    failures: AtomicU32,
}

impl SessionLink {
    pub fn new(config: &Config) -> Result<Arc<Self>> {
        let address = Address::parse(config)?;
        let layout = Layout::new(address.root.as_deref(), config.compatibility.is_some())?;
        let (host, config) = (<dyn Host>::system(), config.clone());
        let (stop, sink, history, timer, current, failures) = Default::default();
        Ok(Arc::new(Self {
            address,
            layout,
            host,
            stop,
            sink,
            history,
            config,
            timer,
            current,
            failures,
        }))
    }

    pub fn report(&self, change: Change) {
        self.sink.get().inspect(|sink| sink(change));
    }

    /// The session, if there is one now.
    pub fn open_session(&self) -> Option<Arc<Session>> {
        let session = self.current.lock().as_ref()?.peek()?.as_ref().ok()?.clone();
        (!session.over.is_cancelled()).then_some(session)
    }

    pub async fn session(self: &Arc<Self>) -> Result<Arc<Session>> {
        if self.stop.is_cancelled() {
            return Err(Error::Unreachable("the backend was closed".into()));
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

    /// Opens a session in a separate task, so that the attempt goes on if its caller is cancelled.
    fn begin_opening(self: &Arc<Self>) -> Opening {
        let (opened, opening) = oneshot::channel();
        let opening =
            opening.map(|sent| sent.unwrap_or_else(|e| Err(no_answer(e)))).boxed().shared();
        let (link, result) = (self.clone(), opening.clone());
        self.host.spawn(Box::pin(async move {
            link.back_off().await;
            let is_first = link.history.lock().max_lease.is_none();
            let session = link.host.before(link.host.now() + OPENING_TIME, link.open()).await;
            let _ = opened.send(session.unwrap_or_else(|| Err(no_answer("timed out"))));
            // The shared future counts as finished only once it is polled, so it is awaited here
            // too. Otherwise, if its caller gave up, a much later caller would get this attempt's
            // old failure.
            if result.await.is_ok() && !is_first {
                link.report(Change::Resync);
            }
        }));
        opening
    }

    /// Waits after a failed opening, for a random time that grows with each failure. A full server
    /// hangs up on new clients, and they must not all retry at once.
    async fn back_off(&self) {
        if let Some(earlier) = self.failures.fetch_add(1, Relaxed).checked_sub(1) {
            let longest = RETRY.delay(earlier);
            self.host.sleep(longest / 256 * (128 + self.host.random() as u32 % 128)).await;
        }
    }

    async fn connect(&self) -> Result<zk::Client> {
        let Address { hosts, tls, .. } = &self.address;
        let max_lease = self.config.max_lease.unwrap_or_default().max(DEFAULT_MAX_LEASE);
        let connector = (self.address.connector())
            .with_detached()
            .with_fail_eagerly()
            .with_connection_timeout(CONNECTION_TIMEOUT)
            .with_session_timeout(2 * max_lease);
        let connected = match tls {
            Some((tls, _)) => on_tokio(connector.with_tls(tls.clone()).secure_connect(hosts)).await,
            None => on_tokio(connector.connect(hosts)).await,
        };
        match connected.map_err(Error::from) {
            Err(Error::Unreachable(_)) => Err(self.address.diagnose().await),
            connected => connected,
        }
    }

    async fn open(&self) -> Result<Arc<Session>> {
        let client = self.connect().await?;
        let acls = match self.address.private_nodes {
            true => zk::Acls::creator_all(),
            false => zk::Acls::anyone_all(),
        };
        let (id, lost_lease) = (self.host.random(), self.history.lock().longest_lease());
        let watched =
            RootSettings::prepare(&client, &self.layout, acls, &self.config, id, lost_lease)
                .await?;
        let origin = Origin::from(&watched.stat);
        self.history.lock().note(origin, watched.settings.max_lease, self.host.now());
        self.failures.store(0, Relaxed);
        let session = Arc::new(Session {
            client,
            host: self.host.clone(),
            layout: self.layout.clone(),
            acls,
            origin,
            storage_id: watched.settings.id,
            settings: watched.into(),
            timer: self.timer.clone(),
            history: self.history.clone(),
            over: self.stop.child_token(),
            connected: watch::Sender::new(false),
            watched_bytes: 0.into(),
            new_watches: Semaphore::new(NEW_WATCHES_AT_ONCE),
            new_keys_have_parents: Mutex::default(),
            load: Mutex::default(),
            queues: Mutex::default(),
        });
        self.host.spawn(Box::pin(session.clone().supervise()));
        Ok(session)
    }
}
