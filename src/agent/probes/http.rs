//! The server through which `dlock run` answers the kubelet's HTTP probes.

use std::convert::Infallible;

use anyhow::Context;
use clap::ValueEnum;
use http::{Response, StatusCode};
use hyper::service::service_fn;
use tokio::net::TcpListener;

use super::{ProbeKind, Prober};
use crate::api::injection::{PROBE_PATH, PROBE_PORT_ANNOTATION};
use crate::plain_http;

const MOST_CONNECTIONS: usize = 32;

/// Answers probes in the background, on the pod's address.
pub async fn serve(prober: Prober, port: u16) -> anyhow::Result<()> {
    let listener = TcpListener::bind((&*prober.0.pod_ip, port)).await.with_context(|| {
        format!(
            "cannot listen on port {port}: choose another in the annotation {PROBE_PORT_ANNOTATION}"
        )
    })?;
    let service = service_fn(move |request: http::Request<_>| {
        let prober = prober.clone();
        async move {
            let mut response = Response::new(String::new());
            *response.status_mut() = answer(&prober, request.uri().path()).await;
            Ok::<_, Infallible>(response)
        }
    });
    tokio::spawn(plain_http::serve(listener, MOST_CONNECTIONS, service));
    Ok(())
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
