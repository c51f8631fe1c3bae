//! What a Service does: it gives each new connection to the next of its endpoints.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

pub struct Service {
    pub url: String,
    endpoints: Arc<Mutex<VecDeque<SocketAddr>>>,
    _serving: AbortOnDropHandle<()>,
}

impl Service {
    pub async fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let endpoints = Arc::<Mutex<VecDeque<SocketAddr>>>::default();
        let in_turn = endpoints.clone();
        let serving = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut endpoints = in_turn.lock();
                if let Some(&next) = endpoints.front() {
                    endpoints.rotate_left(1);
                    tokio::spawn(forward(client, next));
                }
            }
        });
        Self { url, endpoints, _serving: AbortOnDropHandle::new(serving) }
    }

    pub fn add(&self, endpoint: SocketAddr) {
        self.endpoints.lock().push_back(endpoint);
    }

    /// Open connections to it go on working.
    pub fn remove(&self, endpoint: SocketAddr) {
        self.endpoints.lock().retain(|other| *other != endpoint);
    }
}

async fn forward(mut client: TcpStream, endpoint: SocketAddr) -> std::io::Result<(u64, u64)> {
    let mut server = TcpStream::connect(endpoint).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await
}
