//! The Unix socket through which `dlock probe` asks `dlock run` or the sidecar. The request is one
//! byte for the kind of probe, and the answer is the result in JSON.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::{ProbeKind, ProbeResult, Prober};

/// How long `dlock probe` keeps trying to connect, since the kubelet may probe before `dlock run`
/// listens.
const START_TIME: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

/// Answers probes in the background.
pub fn serve(prober: Prober, path: &Path) -> anyhow::Result<()> {
    // The volume survives a restart of the container, so the previous run's socket may still be
    // there.
    let _ = std::fs::remove_file(path);
    let listener =
        UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(reply(prober.clone(), stream))),
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    });
    Ok(())
}

async fn reply(prober: Prober, mut stream: UnixStream) -> io::Result<()> {
    let is_liveness = stream.read_u8().await? == ProbeKind::Liveness as u8;
    let result =
        prober.answer(if is_liveness { ProbeKind::Liveness } else { ProbeKind::Readiness }).await;
    stream.write_all(&serde_json::to_vec(&result)?).await
}

/// Asks the process that listens on `path` for the result of a probe.
pub fn ask(path: &Path, kind: ProbeKind) -> anyhow::Result<ProbeResult> {
    let started = Instant::now();
    let mut stream = loop {
        match std::os::unix::net::UnixStream::connect(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
                    && started.elapsed() < START_TIME =>
            {
                std::thread::sleep(RETRY);
            }
            result => {
                break result
                    .with_context(|| format!("dlock does not listen on {}", path.display()))?;
            }
        }
    };
    stream.write_all(&[kind as u8])?;
    serde_json::from_reader(io::BufReader::new(stream)).context("dlock gave no answer")
}
