//! A plain HTTP server for probes and metrics.
//!
//! Any pod can connect to such a server, and must not be able to use up the descriptors and the
//! memory that renewals need.

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::by_address::ByAddress;

const MOST_HEADER_BYTES: usize = 8192;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

/// Answers one request on each connection, until this future is dropped. A new connection beyond
/// `most_connections` closes the oldest one from the address that has the most, and so not the
/// kubelet's or Prometheus's.
pub async fn serve<S, B>(listener: TcpListener, most_connections: usize, service: S)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MOST_HEADER_BYTES);
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let (mut open, mut replies) = (ByAddress::<AbortHandle>::default(), JoinSet::new());
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        while let Some(ended) = replies.try_join_next() {
            if let Ok((address, id)) = ended {
                open.remove(address, id);
            }
        }
        let reply = server.serve_connection(TokioIo::new(stream), service.clone());
        open.insert(peer.ip(), 1, |id| replies.spawn(reply.map(move |_| (peer.ip(), id))));
        if open.weight() > most_connections {
            open.evict().inspect(AbortHandle::abort);
        }
        // A task that was aborted closes its connection only when it next runs.
        tokio::task::yield_now().await;
    }
}
