//! Using the `srvr` command to learn what the client library does not report: a server's version,
//! and why it accepts no session.

use std::io::{
    self,
    ErrorKind::{ConnectionReset, UnexpectedEof},
};
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::address::Address;
use crate::lock::{Error, Message, printable};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 256;

impl Address {
    /// The server's version, such as `3.8.0`. `None` if no server reports it.
    pub async fn server_version(&self) -> Option<String> {
        let asks = self.hosts.split(',').map(|host| {
            Box::pin(async move {
                let answer = self.ask(host).await.map_err(drop)?;
                let version = answer.strip_prefix("Zookeeper version: ").ok_or(())?;
                let number = version.split(['-', ',', '\n']).next().unwrap_or(version);
                Ok::<_, ()>(printable(number).into_owned())
            })
        });
        futures::future::select_ok(asks).await.ok().map(|(version, _)| version)
    }

    /// Why no server took a session.
    pub async fn diagnose(&self) -> Error {
        let hosts = &self.hosts;
        let asks = hosts.split(',').map(|host| self.ask(host));
        let mut cause = Message::from("");
        for answer in futures::future::join_all(asks).await {
            cause = match answer {
                Ok(answer) if answer.contains("not currently serving") => {
                    cause = "the ensemble has no quorum".into();
                    break;
                }
                Ok(answer) if answer.is_empty() => {
                    "the server hung up: check TLS, the client certificate and maxClientCnxns"
                        .into()
                }
                Ok(_) => "no server took a session".into(),
                Err(error) if error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) => {
                    return Error::refused(format!(
                        "TLS with ZooKeeper at {hosts} failed: {error}"
                    ))
                    .with_source(error);
                }
                Err(error) => Message::from(error.to_string()).with_source(error),
            };
        }
        Error::Unreachable(cause.reworded(format!("cannot reach ZooKeeper at {hosts}: {cause}")))
    }

    async fn ask(&self, host: &str) -> io::Result<String> {
        let asking = async {
            let tcp = TcpStream::connect(host).await?;
            let Some((_, connector)) = &self.tls else { return srvr(tcp).await };
            let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
            let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned());
            srvr(connector.connect(name.map_err(io::Error::other)?, tcp).await?).await
        };
        tokio::time::timeout(TIMEOUT, asking).await?
    }
}

async fn srvr(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<String> {
    stream.write_all(b"srvr").await?;
    stream.flush().await?;
    let mut answer = Vec::with_capacity(MAX_ANSWER_BYTES);
    match stream.read_buf(&mut answer).await {
        // A server that has no connection to spare hangs up in either of these ways.
        Err(error) if !matches!(error.kind(), UnexpectedEof | ConnectionReset) => Err(error),
        _ => Ok(String::from_utf8_lossy(&answer).into_owned()),
    }
}
