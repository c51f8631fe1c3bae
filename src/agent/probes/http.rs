//! The server through which `dlock run` answers the kubelet's HTTP probes.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;
use futures::FutureExt;
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use super::{ProbeKind, Prober};
use crate::api::injection::{PROBE_PATH, PROBE_PORT_ANNOTATION};
use crate::by_address::ByAddress;

/// Any pod can connect to this server, and must not be able to use up the descriptors and the
/// memory that renewals need. A new connection beyond this limit closes the oldest one from the
/// address that has the most, and so not the kubelet's.
const MOST_CONNECTIONS: usize = 32;
const MOST_HEADER_BYTES: usize = 8192;
const RETRY: Duration = Duration::from_millis(20);

/// Answers probes in the background, on the pod's address.
pub async fn serve(prober: Prober, port: u16) -> anyhow::Result<()> {
    let listener = TcpListener::bind((&*prober.0.pod_ip, port)).await.with_context(|| {
        format!(
            "cannot listen on port {port}: choose another in the annotation {PROBE_PORT_ANNOTATION}"
        )
    })?;
    tokio::spawn(async move {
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
            let prober = prober.clone();
            open.insert(peer.ip(), 1, |id| {
                replies.spawn(reply(prober, stream).map(move |()| (peer.ip(), id)))
            });
            if open.weight() > MOST_CONNECTIONS {
                open.evict().inspect(AbortHandle::abort);
            }
            // A task that was aborted closes its connection only when it next runs.
            tokio::task::yield_now().await;
        }
    });
    Ok(())
}

async fn reply(prober: Prober, stream: TcpStream) {
    let prober = &prober;
    let service = service_fn(|request: http::Request<_>| async move {
        let mut response = Response::new(String::new());
        *response.status_mut() = answer(prober, request.uri().path()).await;
        Ok::<_, Infallible>(response)
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MOST_HEADER_BYTES);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

async fn answer(prober: &Prober, path: &str) -> StatusCode {
    let kind = path.strip_prefix(PROBE_PATH).and_then(|kind| ProbeKind::from_str(kind, false).ok());
    let is_exec =
        |kind: &ProbeKind| prober.original(*kind).is_some_and(|probe| probe.exec.is_some());
    match kind.filter(|kind| !is_exec(kind)) {
        Some(kind) if prober.answer_and_log(kind).await => StatusCode::OK,
        Some(_) => StatusCode::SERVICE_UNAVAILABLE,
        None => StatusCode::NOT_FOUND,
    }
}
