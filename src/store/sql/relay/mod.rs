//! TLS for a driver that cannot be told how to check a certificate.
//!
//! sqlx trusts the system's roots in addition to any CA that it is given, and refuses certificates
//! that psql and mysql accept. So sqlx connects without TLS to a socket in this process, and
//! this module relays the traffic to the server over TLS.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod local;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{copy, split};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub use self::local::Stream;
use super::{Fault, HostPort};

/// A connection to the server that is still in the clear.
pub struct Upstream<'a> {
    pub socket: TcpStream,
    host: &'a HostPort,
    config: &'a Arc<ClientConfig>,
}

impl Upstream<'_> {
    pub async fn start_tls(self) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.host.name.clone()).map_err(io::Error::other)?;
        TlsConnector::from(self.config.clone()).connect(name, self.socket).await
    }
}

/// The error for a server that does not offer TLS.
pub fn no_tls() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server does not offer it")
}

/// Where the driver finds the relay.
#[allow(dead_code, reason = "each system uses one kind")]
pub enum Endpoint<'a> {
    /// The directory that holds the relay's Unix socket.
    Directory(&'a Path),
    Loopback(SocketAddr),
}

/// The socket that the driver connects to. It serves only this process, because another could
/// otherwise log in with this one's certificate or password.
pub struct Relay(local::Listener);

impl Relay {
    /// Starts to listen. A Unix socket gets the file name `name`.
    pub async fn bind(name: &str) -> Result<Self, Fault> {
        local::Listener::bind(name).await.map(Self).map_err(fault)
    }

    pub fn endpoint(&self) -> Endpoint<'_> {
        self.0.endpoint()
    }

    /// Accepts the next connection from this process, and opens one to `host` for it.
    pub async fn accept<'a>(
        &self,
        host: &'a HostPort,
        config: &'a Arc<ClientConfig>,
    ) -> io::Result<(Stream, Upstream<'a>)> {
        let driver = self.0.accept().await?;
        let socket = TcpStream::connect((&*host.name, host.port)).await?;
        socket.set_nodelay(true)?;
        Ok((driver, Upstream { socket, host, config }))
    }
}

/// Passes bytes both ways, until either side hangs up.
pub fn forward(mut driver: Stream, server: TlsStream<TcpStream>) {
    tokio::spawn(async move {
        let ((mut from_driver, mut to_driver), (mut from_server, mut to_server)) =
            (driver.split(), split(server));
        tokio::select! {
            _ = copy(&mut from_driver, &mut to_server) => {}
            _ = copy(&mut from_server, &mut to_driver) => {}
        }
    });
}

/// Waits for the driver to connect, unless the relay fails first. The relay's error is preferred,
/// because it names the real cause.
pub async fn connect<T>(
    relaying: impl Future<Output = io::Result<()>>,
    driver: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    tokio::select! {
        biased;
        Err(error) = relaying => Err(fault(error)),
        connected = driver => connected,
    }
}

fn fault(error: io::Error) -> Fault {
    Fault::new(error.into(), |_, message| Fault::Gone(message))
}
