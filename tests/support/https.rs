//! Single HTTPS connections, for callers that must decide when each opens, sends and closes.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// Opens connections to one server on this machine.
#[derive(Clone)]
pub struct Dialer {
    server: SocketAddr,
    source: Ipv4Addr,
    tls: TlsConnector,
}

/// Speaks HTTP/1.1.
pub struct HttpsConnection(BufReader<TlsStream<TcpStream>>);

impl Dialer {
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    pub fn new(server: SocketAddr, ca: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let builder = ClientConfig::builder_with_provider(provider);
        let config = builder
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { server, source: Ipv4Addr::LOCALHOST, tls: Arc::new(config).into() }
    }

    /// Connects from 127.0.0.`host`, as another pod would from an address of its own.
    pub fn as_host(&self, host: u8) -> Self {
        Self { source: Ipv4Addr::new(127, 0, 0, host), ..self.clone() }
    }

    pub async fn tcp(&self) -> io::Result<TcpStream> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((self.source, 0).into())?;
        let stream = socket.connect(self.server).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub async fn tls(&self) -> io::Result<TlsStream<TcpStream>> {
        self.tls.connect(self.server.ip().into(), self.tcp().await?).await
    }

    pub async fn open(&self) -> io::Result<HttpsConnection> {
        Ok(HttpsConnection(BufReader::with_capacity(1024, self.tls().await?)))
    }
}

impl HttpsConnection {
    pub async fn write(&mut self, text: &str) -> io::Result<()> {
        self.0.write_all(text.as_bytes()).await?;
        self.0.flush().await
    }

    /// The status and body of the answer to `request`, which is a method and a path.
    pub async fn send(
        &mut self,
        request: &str,
        token: &str,
        body: &str,
    ) -> io::Result<(u16, String)> {
        let length = body.len();
        let headers = format!("authorization: Bearer {token}\r\ncontent-length: {length}\r\n");
        self.write(&format!("{request} HTTP/1.1\r\nhost: dlock\r\n{headers}\r\n{body}")).await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let status = head.split(' ').nth(1).and_then(|status| status.parse().ok());
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().expect("a length"))];
        self.0.read_exact(&mut body).await?;
        Ok((status.expect("a status"), String::from_utf8_lossy(&body).into()))
    }

    /// Waits until the server closes it.
    pub async fn closed(&mut self) {
        let _ = self.0.read_to_end(&mut Vec::new()).await;
    }
}
