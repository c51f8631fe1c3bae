//! The client for the API server, and what its errors mean.

use std::error::Error as _;
use std::time::Duration;

use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client as Pool;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Api, Client};
use parking_lot::Mutex;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

use crate::lock::{Error, Result};

/// A watch only listens, so it takes TCP's probes to notice that its server has gone.
const QUIET: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBES: u32 = 4;

/// A client for `cluster`.
///
/// kube's own leaves Nagle's algorithm on, which holds each connection's first request back for
/// 40 ms, and sends no probes. It has no settings for those, so this is its stack over another
/// connector.
pub fn client(cluster: kube::Config) -> kube::Result<Client> {
    if cluster.proxy_url.is_some() {
        return cluster.try_into();
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(QUIET));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    let mut connector = TimeoutConnector::new(cluster.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(cluster.connect_timeout);
    connector.set_read_timeout(cluster.read_timeout);
    connector.set_write_timeout(cluster.write_timeout);
    connector.set_reset_reader_on_write(cluster.reset_reader_on_write);
    let pool: Pool<_, Body> =
        Pool::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let service = ServiceBuilder::new()
        .layer(cluster.base_uri_layer())
        .option_layer(cluster.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(cluster.auth_layer()?)
        .layer(cluster.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, cluster.default_namespace))
}

/// A client that is made anew after a request hung, since its idle connections may be dead too.
pub struct Connection {
    cluster: kube::Config,
    client: Mutex<Option<Client>>,
}

impl Connection {
    pub fn new(mut cluster: kube::Config) -> Result<Self> {
        // The engine retries, at a pace that suits the lease.
        cluster.default_retry = false;
        let connection = Self { cluster, client: Mutex::default() };
        connection.client()?;
        Ok(connection)
    }

    pub fn client(&self) -> Result<Client> {
        let mut slot = self.client.lock();
        let made = slot.take().map_or_else(|| client(self.cluster.clone()), Ok);
        Ok(slot.insert(made.map_err(describe)?).clone())
    }

    /// The Leases of one namespace, or of all.
    pub fn leases(&self, namespace: Option<&str>) -> Result<Api<Lease>> {
        let client = self.client()?;
        Ok(match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        })
    }

    /// Anybody may ask, unless the credentials themselves are wrong.
    pub async fn is_unready(&self) -> bool {
        let Ok(client) = self.client() else { return false };
        let request = http::Request::get("/readyz").body(Vec::new()).expect("a valid request");
        let answer = client.request_text(request).await;
        answer.is_err_and(|error| !is_status(&error, 401) && !is_status(&error, 404))
    }

    pub fn discard(&self) {
        self.client.lock().take();
    }

    /// Discards the client if the result is dropped before it is finished.
    pub fn attempt(&self) -> Attempt<'_> {
        Attempt(Some(self))
    }
}

pub struct Attempt<'a>(Option<&'a Connection>);

impl Attempt<'_> {
    pub fn finish(mut self) {
        self.0 = None;
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.0 {
            connection.discard();
        }
    }
}

pub fn is_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// What an error from the API server means for a lock.
pub fn describe(error: kube::Error) -> Error {
    match &error {
        kube::Error::Api(status) if matches!(status.code, 408 | 410 | 429 | 500..) => {
            Error::Unreachable(format!(
                "the API server answered {}: {}",
                status.code, status.message
            ))
        }
        kube::Error::Api(status) => {
            Error::Refused(format!("the API server refused: {}", status.message))
        }
        _ => {
            let cause = std::iter::successors(error.source(), |cause| (*cause).source()).last();
            let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
            Error::Unreachable(format!("the API server cannot be reached: {cause}"))
        }
    }
}
