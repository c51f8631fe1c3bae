//! One try of an HTTP, TCP, gRPC or exec probe, judged as the kubelet would.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{HTTPGetAction, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use reqwest::header::{ACCEPT, HeaderMap, HeaderName, USER_AGENT};
use reqwest::redirect::Policy;
use tokio::net::TcpStream;

use super::grpc;
use super::rules::Schedule;

const MAX_REDIRECTS: usize = 10;

/// `Ok` if the probe passed, or else the reason that it failed.
pub type ProbeResult = Result<(), String>;

pub async fn run(probe: &Probe, pod_ip: &str) -> ProbeResult {
    let limit = Schedule::of(probe).timeout;
    let trying = async {
        if let Some(action) = &probe.http_get {
            http(action, &address(action.host.as_deref(), pod_ip, &action.port)?).await
        } else if let Some(action) = &probe.tcp_socket {
            tcp(&address(action.host.as_deref(), pod_ip, &action.port)?).await
        } else if let Some(action) = &probe.grpc {
            let address = address(None, pod_ip, &IntOrString::Int(action.port))?;
            grpc::check(&address, action.service.as_deref().unwrap_or_default()).await
        } else if let Some(words) = probe.exec.as_ref().and_then(|action| action.command.clone()) {
            tokio::task::spawn_blocking(move || exec(&words, limit)).await?
        } else {
            bail!("the probe has no handler that dlock knows")
        }
    };
    match tokio::time::timeout(limit, trying).await {
        Ok(result) => result.map_err(|error| format!("{error:#}")),
        Err(_) => Err(format!("no answer came within {limit:?}")),
    }
}

fn address(host: Option<&str>, pod_ip: &str, port: &IntOrString) -> Result<String> {
    let port = match port {
        IntOrString::Int(port) => *port,
        IntOrString::String(name) => {
            name.parse().with_context(|| format!("no port is named {name}"))?
        }
    };
    let host = host.filter(|host| !host.is_empty()).unwrap_or(pod_ip);
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

/// Passes if `address` takes a connection.
pub async fn tcp(address: &str) -> Result<()> {
    TcpStream::connect(address).await.with_context(|| format!("cannot connect to {address}"))?;
    Ok(())
}

async fn http(action: &HTTPGetAction, address: &str) -> Result<()> {
    let mut headers = HeaderMap::new();
    for header in action.http_headers.iter().flatten() {
        headers.append(header.name.parse::<HeaderName>()?, header.value.parse()?);
    }
    // Applications recognize probes by `kube-probe` in the user agent, to keep them out of logs and
    // exempt them from authentication.
    headers.entry(USER_AGENT).or_insert("kube-probe/dlock".parse()?);
    headers.entry(ACCEPT).or_insert("*/*".parse()?);
    let redirects = Policy::custom(|next| {
        if next.url().host() != next.previous()[0].host() {
            next.stop()
        } else if next.previous().len() >= MAX_REDIRECTS {
            next.error("too many redirects")
        } else {
            next.follow()
        }
    });
    // Like the kubelet, this does not verify certificates, since they do not name the pod's
    // address.
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(redirects)
        .tls_danger_accept_invalid_certs(true);
    let scheme = action.scheme.as_deref().unwrap_or("http");
    let path = action.path.as_deref().unwrap_or_default();
    let url = format!("{scheme}://{address}/{}", path.strip_prefix('/').unwrap_or(path));
    let status = client.build()?.get(url).headers(headers).send().await?.status();
    ensure!(status.is_success() || status.is_redirection(), "HTTP status {status}");
    Ok(())
}

/// Runs an exec probe, blocking its own thread. `dlock run` reaps only the main thread's children
/// as orphans, so it cannot take this child's exit status.
fn exec(words: &[String], limit: Duration) -> Result<()> {
    let (program, arguments) = words.split_first().context("the probe's command is empty")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    // SAFETY: setting the signal mask is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let group = Pid::from_raw(child.id().cast_signed());
    let (_running, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if finished.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            let _ = killpg(group, Signal::SIGKILL);
        }
    });
    let status = child.wait()?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}
