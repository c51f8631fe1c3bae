//! The client for the API server, and what its errors mean.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName,
};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client as Pool;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Api, Client};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

use super::kubeconfig::tls_config;
use super::plugin::Plugin;
use crate::lock::{Error, Result};

/// How long a connection may be idle before TCP probes it. A watch sends nothing, so only probes
/// can show that its server has gone. TCP's probes reach only the nearest proxy, and HTTP/2's pings
/// go further.
const QUIET: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBES: u32 = 4;
const PING_AFTER: Duration = Duration::from_secs(10);
/// A request that is cancelled sooner than this is no sign of a bad connection.
const SLOW: Duration = Duration::from_millis(100);
/// How long a suspect connection has to answer a check before a second connection is tried beside
/// it.
const HEAD_START: Duration = Duration::from_millis(200);
const LONGEST_CHECK: Duration = Duration::from_secs(3);
/// After this many checks with no request answered in between, the connection is replaced anyway.
/// Its server may be up but cut off from etcd.
const MOST_CHECKS: u32 = 2;
/// How many watches share one connection. The API server may allow it as few as 100 streams, and
/// some must stay free for requests.
const MOST_WATCHES: usize = 48;

/// A client for `cluster`, which opens a connection for each request in flight.
///
/// kube's own client leaves Nagle's algorithm on, which delays each connection's first request by
/// 40 ms, and it sends no TCP probes. It has no settings for either, so this rebuilds its stack of
/// layers over a different connector.
pub fn client(cluster: kube::Config) -> kube::Result<Client> {
    client_offering(cluster, &[])
}

fn client_offering(mut cluster: kube::Config, protocols: &[&str]) -> kube::Result<Client> {
    // Only kube's own client supports a proxy. It cannot take a certificate from our `Plugin`, so
    // in that case it must run the credential plugin itself.
    let is_proxied = cluster.proxy_url.is_some();
    let plugin = Plugin::of(&cluster).filter(|plugin| !(is_proxied && plugin.gives_certificate()));
    cluster.auth_info.exec.take_if(|_| plugin.is_some() || !is_proxied);
    let client = if is_proxied {
        crate::store::install_crypto();
        cluster.try_into()?
    } else {
        let mut tls = tls_config(&cluster).map_err(|error| kube::Error::Service(error.into()))?;
        tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        if let Some(plugin) = plugin.clone() {
            tls.client_auth_cert_resolver = plugin;
        }
        direct_client(cluster, tls)?
    };
    Ok(match plugin {
        Some(plugin) => plugin.authorize(client),
        None => client,
    })
}

fn direct_client(cluster: kube::Config, tls: rustls::ClientConfig) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(QUIET));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    let names: Arc<dyn ResolveServerName + Send + Sync> = match cluster.tls_server_name.clone() {
        Some(name) => {
            let name = name.try_into().map_err(|error| kube::Error::Service(Box::new(error)))?;
            Arc::new(FixedServerNameResolver::new(name))
        }
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    let mut connector = TimeoutConnector::new(HttpsConnector::new(tcp, tls, false, names));
    connector.set_connect_timeout(cluster.connect_timeout);
    connector.set_read_timeout(cluster.read_timeout);
    connector.set_write_timeout(cluster.write_timeout);
    connector.set_reset_reader_on_write(cluster.reset_reader_on_write);
    let pool: Pool<_, Body> = Pool::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_AFTER)
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(cluster.base_uri_layer())
        .option_layer(cluster.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(cluster.auth_layer()?)
        .layer(cluster.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, cluster.default_namespace))
}

/// One connection for all requests and watches, where the server speaks HTTP/2.
///
/// After a request has hung, the connection races a new one, and whichever answers first is kept.
/// Replacing it every time would add TLS handshakes to a machine that may already be overloaded.
#[derive(Clone)]
pub struct Connection(Arc<Inner>);

struct Inner {
    cluster: kube::Config,
    state: watch::Sender<ConnectionState>,
    checks_since_answer: AtomicU32,
    watches: Arc<Semaphore>,
}

struct ConnectionState {
    link: ClientLink,
    is_checking: bool,
}

/// A client, and a token that is cancelled when another client replaces it.
#[derive(Clone)]
pub struct ClientLink {
    client: Client,
    pub replaced: CancellationToken,
}

impl ClientLink {
    fn new(cluster: &kube::Config) -> Result<Self> {
        let client = client_offering(cluster.clone(), &["h2", "http/1.1"]).map_err(describe)?;
        Ok(Self { client, replaced: CancellationToken::new() })
    }

    /// The Leases of one namespace, or of all.
    pub fn leases(&self, namespace: Option<&str>) -> Api<Lease> {
        match namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    async fn answers(&self) -> bool {
        matches!(self.client.apiserver_version().await, Ok(_) | Err(kube::Error::Api(_)))
    }
}

impl Connection {
    pub fn new(mut cluster: kube::Config) -> Result<Self> {
        // The engine retries, at a pace that suits the lease.
        cluster.default_retry = false;
        let state = watch::Sender::new(ConnectionState {
            link: ClientLink::new(&cluster)?,
            is_checking: false,
        });
        let watches = Arc::new(Semaphore::new(MOST_WATCHES));
        Ok(Self(Arc::new(Inner { cluster, state, checks_since_answer: 0.into(), watches })))
    }

    async fn link(&self) -> ClientLink {
        let mut states = self.0.state.subscribe();
        let state = states.wait_for(|state| !state.is_checking).await;
        state.expect("self has the sender").link.clone()
    }

    /// A link for a watch, which must hold the permit for as long as it runs. If no permit is left,
    /// the watch gets a connection of its own.
    pub async fn link_for_watch(&self) -> Result<(ClientLink, Option<OwnedSemaphorePermit>)> {
        let (mut link, permit) = (self.link().await, self.0.watches.clone().try_acquire_owned());
        if permit.is_err() {
            link.client = ClientLink::new(&self.0.cluster)?.client;
        }
        Ok((link, permit.ok()))
    }

    /// Makes one request about the Leases of a namespace, or of all.
    pub async fn leases<T, F: Future<Output = kube::Result<T>>>(
        &self,
        namespace: Option<&str>,
        request: impl FnOnce(Api<Lease>) -> F,
    ) -> kube::Result<T> {
        self.request(|link| request(link.leases(namespace))).await
    }

    pub async fn server_version(&self) -> Result<String> {
        let version = self.request(|link| async move { link.client.apiserver_version().await });
        Ok(version.await.map_err(describe)?.git_version)
    }

    /// Whether `/readyz` fails to report the server ready. Every user may read that path, so even a
    /// 403 counts. A 401 only means that the credentials are wrong, and a 404 that the path is not
    /// served.
    pub async fn is_unready(&self) -> bool {
        let request = http::Request::get("/readyz").body(Vec::new()).expect("a valid request");
        let answer = self.request(|link| async move { link.client.request_text(request).await });
        answer.await.is_err_and(|error| !is_status(&error, 401) && !is_status(&error, 404))
    }

    async fn request<T, F: Future<Output = kube::Result<T>>>(
        &self,
        request: impl FnOnce(ClientLink) -> F,
    ) -> kube::Result<T> {
        let link = self.link().await;
        let replaced = link.replaced.clone();
        let mut pending =
            PendingRequest { connection: self, since: Some(Instant::now()), link: &replaced };
        let answer = replaced.run_until_cancelled(request(link)).await;
        pending.since = None;
        let silent = || kube::Error::Service("its connection went silent".into());
        let answer = answer.ok_or_else(silent)?;
        // A plugin's new certificate takes effect only in a new handshake.
        let needs_handshake = answer.as_ref().is_err_and(|error| is_status(error, 401))
            && self.0.cluster.auth_info.exec.is_some();
        self.0.checks_since_answer.store(if needs_handshake { MOST_CHECKS } else { 0 }, Relaxed);
        if needs_handshake {
            self.check();
        }
        answer
    }

    /// Begins to check the connection, and holds new requests back until that is done.
    ///
    /// The check is a task of its own, so that a slow handshake outlasts the request that needs it.
    pub fn check(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if self.0.state.send_if_modified(|state| !std::mem::replace(&mut state.is_checking, true)) {
            let connection = self.clone();
            runtime.spawn(async move {
                let better = connection.better_link().await;
                connection.0.state.send_modify(|state| {
                    state.is_checking = false;
                    if let Some(link) = better {
                        connection.0.checks_since_answer.store(0, Relaxed);
                        std::mem::replace(&mut state.link, link).replaced.cancel();
                    }
                });
            });
        }
    }

    async fn better_link(&self) -> Option<ClientLink> {
        let (old, fresh) =
            (self.0.state.borrow().link.clone(), || ClientLink::new(&self.0.cluster).ok());
        if self.0.checks_since_answer.fetch_add(1, Relaxed) >= MOST_CHECKS {
            return fresh();
        }
        let second = async {
            sleep(HEAD_START).await;
            let link = fresh()?;
            link.answers().await;
            Some(link)
        };
        let race = async {
            tokio::select! {
                biased;
                answers = old.answers() => if answers { None } else { fresh() },
                link = second => link,
            }
        };
        timeout(LONGEST_CHECK, race).await.unwrap_or_else(|_| fresh())
    }
}

/// Starts a check of the connection if its request is cancelled after waiting for at least
/// [`SLOW`].
struct PendingRequest<'a> {
    connection: &'a Connection,
    link: &'a CancellationToken,
    since: Option<Instant>,
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() >= SLOW) && !self.link.is_cancelled() {
            self.connection.check();
        }
    }
}

pub fn is_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// What an error from the API server means for a lock.
pub fn describe(error: kube::Error) -> Error {
    let described = match &error {
        kube::Error::Api(status) if matches!(status.code, 408 | 410 | 429 | 500..) => {
            Error::unreachable(format!(
                "the API server answered {}: {}",
                status.code, status.message
            ))
        }
        kube::Error::Api(status) => {
            Error::refused(format!("the API server refused: {}", status.message))
        }
        kube::Error::Service(cause) if let Some(own) = cause.downcast_ref::<Error>() => {
            return own.clone();
        }
        _ => {
            let cause = std::iter::successors(error.source(), |cause| (*cause).source()).last();
            let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
            Error::unreachable(format!("the API server cannot be reached: {cause}"))
        }
    };
    described.with_source(error)
}
