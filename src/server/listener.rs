//! Accepting connections, and closing those that are idle or have to make room.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Router};
use axum_server::accept::{Accept, TcpConfigAcceptor, TcpKeepaliveConfig, TcpSocketConfig};
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::request::Parts;
use http::{HeaderValue, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tower::Layer;

use super::ServerOptions;
use super::connections::{ConnectionLimits, Connections, Permit};
use super::webhook::MAX_REVIEW_BYTES;
use crate::lock::Result;

/// The limit on a request's headers, which is twice the longest token. It is small because anybody
/// can make a connection buffer this much.
const MAX_HEADER_BYTES: u32 = 16 * 1024;
/// About the most that one connection buffers. Each this many bytes of a large body count as one
/// more connection.
const BYTES_PER_CONNECTION: u32 = 64 * 1024;
/// File descriptors that are left for the backends, the API server and the metrics.
const RESERVED_FILES: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// How long an idle client gets to react to a graceful shutdown, before its connection is dropped.
const CLOSE_TIME: Duration = Duration::from_secs(1);

/// A bound port.
pub struct HttpsListener {
    socket: TcpListener,
    connections: Arc<Connections>,
    first_request_timeout: Duration,
    idle_timeout: Duration,
}

/// How every connection is served.
struct Protocols {
    tls: RustlsAcceptor<TcpConfigAcceptor>,
    http: Builder<TokioExecutor>,
    router: Router,
}

/// What the requests on one connection share.
pub struct ClientConnection {
    permit: Permit,
    idle_timeout: Duration,
    activity: Mutex<Activity>,
    /// Cancelling this closes the connection once the requests under way are answered.
    closing: CancellationToken,
}

struct Activity {
    requests: usize,
    /// When the connection closes, unless a request is under way.
    deadline: Instant,
}

/// Keeps its connection from being idle, until it is dropped.
struct OpenRequest {
    connection: Arc<ClientConnection>,
    /// The request's own permit. HTTP/2 carries any number of requests at once, so each one counts
    /// as a connection.
    stream: Option<Arc<Permit>>,
}

/// Part of an HTTP/2 answer, which keeps its request's permit for as long as it is in memory.
struct Unsent {
    bytes: Bytes,
    _stream: Arc<Permit>,
}

impl HttpsListener {
    pub fn bind(options: &ServerOptions) -> io::Result<Self> {
        let address = options.listen;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self {
            // The backlog is large, because when another replica stops, all of its clients arrive
            // at once.
            socket: socket.listen(4096)?,
            connections: Connections::new(limits_within(options, raise_open_file_limit())),
            first_request_timeout: options.first_request_timeout.min(options.idle_timeout),
            idle_timeout: options.idle_timeout,
        })
    }

    /// Accepts connections until `shutdown`, and returns those that have yet to close.
    pub async fn serve(
        self,
        tls: RustlsConfig,
        router: Router,
        shutdown: &CancellationToken,
    ) -> JoinSet<()> {
        let (protocols, mut tasks) = (Arc::new(Protocols::new(tls, router)), JoinSet::new());
        while let Some((stream, permit)) = shutdown.run_until_cancelled(self.accept()).await {
            while tasks.try_join_next().is_some() {}
            let (evicted, protocols) = (permit.evicted.clone(), protocols.clone());
            let deadline = Instant::now() + self.first_request_timeout;
            let connection = Arc::new(ClientConnection {
                permit,
                idle_timeout: self.idle_timeout,
                activity: Mutex::new(Activity { requests: 0, deadline }),
                closing: shutdown.child_token(),
            });
            tasks.spawn(async move {
                tokio::select! {
                    biased;
                    () = evicted.cancelled() => {}
                    () = protocols.serve(stream, connection) => {}
                }
            });
        }
        tasks
    }

    async fn accept(&self) -> (TcpStream, Permit) {
        loop {
            if !self.connections.is_crowded(Instant::now()) {
                match self.socket.accept().await {
                    Ok((stream, peer)) => return (stream, self.connections.open(peer.ip())),
                    Err(error) => tracing::debug!(%error, "cannot accept a connection"),
                }
            }
            sleep(ACCEPT_PAUSE).await;
        }
    }
}

impl Protocols {
    fn new(tls: RustlsConfig, router: Router) -> Self {
        let keepalive = TcpKeepaliveConfig::new()
            .time(Duration::from_secs(30))
            .interval(Duration::from_secs(10))
            .retries(3);
        let socket = TcpSocketConfig::new().nodelay(true).keepalive(keepalive);
        let mut http = Builder::new(TokioExecutor::new());
        http.http1().max_buf_size(MAX_HEADER_BYTES as usize);
        // The limit on streams is high, so that a client's waiting requests cannot use them all up
        // and hold back its renewals.
        http.http2()
            .max_concurrent_streams(16_384)
            .max_header_list_size(MAX_HEADER_BYTES)
            .initial_connection_window_size(BYTES_PER_CONNECTION);
        let tls = RustlsAcceptor::new(tls).acceptor(TcpConfigAcceptor::new(socket));
        Self { tls, http, router }
    }

    async fn serve(&self, stream: TcpStream, connection: Arc<ClientConnection>) {
        // Boxed, so that the state of the handshake is freed when it ends.
        let handshake = Box::pin(self.tls.accept(stream, ()));
        let io = tokio::select! {
            () = connection.should_close() => return,
            accepted = handshake => match accepted {
                Ok((stream, _)) => TokioIo::new(Box::new(stream)),
                Err(_) => return,
            },
        };
        let service = Extension(connection.clone()).layer(self.router.clone());
        let mut serving = pin!(self.http.serve_connection(io, TowerToHyperService::new(service)));
        tokio::select! {
            biased;
            () = connection.should_close() => serving.as_mut().graceful_shutdown(),
            _ = serving.as_mut() => return,
        }
        let has_ignored_it = async {
            sleep(CLOSE_TIME).await;
            connection.idle().await;
        };
        tokio::select! {
            _ = serving => {}
            () = has_ignored_it => {}
        }
    }
}

impl ClientConnection {
    async fn should_close(&self) {
        self.closing.run_until_cancelled(self.idle()).await;
    }

    /// Waits until the connection has been without a request for too long. A request whose headers
    /// are unfinished does not count.
    async fn idle(&self) {
        loop {
            let now = Instant::now();
            let deadline = match &*self.activity.lock() {
                Activity { requests: 0, deadline, .. } => *deadline,
                _ => now + self.idle_timeout,
            };
            if deadline <= now {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut activity = self.connection.activity.lock();
        activity.requests -= 1;
        activity.deadline = Instant::now() + self.connection.idle_timeout;
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Middleware for every route, which counts each request as under way on its connection.
pub async fn count_request(
    Extension(connection): Extension<Arc<ClientConnection>>,
    mut request: Request,
    next: Next,
) -> Response {
    let stream =
        (request.version() == Version::HTTP_2).then(|| Arc::new(connection.permit.extra(1)));
    connection.activity.lock().requests += 1;
    let open = Arc::new(OpenRequest { connection, stream: stream.clone() });
    request.extensions_mut().insert(open.clone());
    let response = next.run(request).await;
    drop(open);
    match stream {
        Some(stream) => count_until_sent(response, stream).await,
        None => response,
    }
}

/// Keeps an HTTP/2 request's permit until its answer is sent or reset, because a client that does
/// not read can leave any number of answers in memory. hyper drops a body as soon as it has queued
/// the bytes, so the bytes themselves own the permit.
async fn count_until_sent(response: Response, stream: Arc<Permit>) -> Response {
    let counted = |bytes| Bytes::from_owner(Unsent { bytes, _stream: stream.clone() });
    let (mut head, body) = response.into_parts();
    // A header owns the permit too, since the answer to a release or a HEAD has no body. It is
    // marked as sensitive, which keeps it out of the connection's table for header compression.
    let no_store = HeaderValue::from_maybe_shared(counted(Bytes::from_static(b"no-store")));
    let mut no_store = no_store.expect("the value is plain text");
    no_store.set_sensitive(true);
    head.headers.insert(CACHE_CONTROL, no_store);
    let body = axum::body::to_bytes(body, usize::MAX).await.expect("every answer is in memory");
    Response::from_parts(head, Body::from(counted(body)))
}

/// Middleware for the routes that read a large body from anybody. It counts the body towards the
/// limit on anonymous connections.
pub async fn count_body(
    Extension(connection): Extension<Arc<ClientConnection>>,
    request: Request,
    next: Next,
) -> Response {
    // A body of unknown length counts as the largest that the webhook reads.
    let bytes = request.body().size_hint().upper().unwrap_or(u64::MAX).min(MAX_REVIEW_BYTES as u64);
    let weight = bytes.div_ceil(BYTES_PER_CONNECTION.into()) as usize;
    let _permit = (weight > 0).then(|| connection.permit.extra(weight));
    next.run(request).await
}

/// Counts a request's connection for `namespace`, or names the limit that keeps it anonymous.
pub fn assign_connection(head: &Parts, namespace: &str) -> Result<()> {
    let open: &Arc<OpenRequest> = head.extensions.get().expect("every request is counted");
    open.connection.permit.assign(namespace)?;
    open.stream.iter().try_for_each(|stream| stream.assign(namespace))
}

/// Lowers the limits on connections to fit within `open_files`. If connections used up the
/// process's file descriptors, it could not reach its backends.
fn limits_within(options: &ServerOptions, open_files: usize) -> ConnectionLimits {
    let room = open_files.saturating_sub(RESERVED_FILES).max(2);
    let anonymous = options.max_anonymous_connections.get().min(room / 2);
    let authenticated = options.max_connections.get().min(room - anonymous);
    let mut per_namespace = options.max_connections_per_namespace.get();
    if authenticated < options.max_connections.get() {
        per_namespace = per_namespace.min(authenticated.div_ceil(2));
        tracing::warn!(
            "the limit of {open_files} open files leaves room for only {authenticated} \
             connections, and {per_namespace} of one namespace"
        );
    }
    ConnectionLimits { anonymous, per_namespace, authenticated }
}

/// Raises the soft limit on open files to the hard limit, and returns the limit that then applies.
/// Each waiter has a connection, and container runtimes often set a soft limit of only 1024.
pub fn raise_open_file_limit() -> usize {
    const USUAL_LIMIT: u64 = 1024;
    let limit = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(USUAL_LIMIT);
    limit.try_into().unwrap_or(usize::MAX)
}
