//! A loopback TCP proxy that slows or breaks the network on demand.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};
use url::Url;

use super::free_port;

/// How many reads from one side may be on their way to the other.
const CHUNKS_IN_FLIGHT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// Runs on a thread of its own, so it works whatever the test's runtime is doing.
///
/// Bytes that a fault holds back arrive after `heal`, as TCP's retransmissions would.
/// To lose them, call `disconnect` first.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    rules: watch::Sender<Rules>,
    /// Also the number of the next connection.
    connections: AtomicU64,
    bytes: [AtomicU64; 2],
    round_trips: AtomicU64,
}

#[derive(Clone, Copy)]
struct Rules {
    target: SocketAddr,
    distance: Duration,
    refusing: bool,
    blocked: [bool; 2],
    /// Connections with a lower number are closed.
    closed_below: u64,
    hung_below: u64,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> Self {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
        let listener = std::net::TcpListener::bind(address).expect("bind the proxy");
        let shared = Arc::new(Shared {
            rules: watch::Sender::new(Rules {
                target,
                distance: Duration::ZERO,
                refusing: false,
                blocked: [false; 2],
                closed_below: 0,
                hung_below: 0,
            }),
            connections: AtomicU64::new(0),
            bytes: Default::default(),
            round_trips: AtomicU64::new(0),
        });
        let stop = CancellationToken::new();
        let serving = stop.clone().run_until_cancelled_owned(shared.clone().serve(listener));
        thread::spawn(move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().expect("start a runtime");
            runtime.block_on(serving);
        });
        Self { address, shared, _stop: stop.drop_guard() }
    }

    /// A proxy for the loopback server in `url`, and the same URL through that proxy.
    pub fn for_url(url: &str) -> (Self, String) {
        let mut url = Url::parse(url).expect("a URL with one host");
        let port = url.port().expect("a URL with a port");
        let proxy = Self::start((Ipv4Addr::LOCALHOST, port).into());
        url.set_port(Some(proxy.port())).expect("a URL with a host");
        (proxy, url.into())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Adds this much to each round trip, and to the making of a connection. `heal` leaves it.
    pub fn set_distance(&self, round_trip: Duration) {
        self.change(|rules| rules.distance = round_trip);
    }

    /// Closes the open connections. New ones work.
    pub fn disconnect(&self) {
        self.change(|rules| rules.closed_below = self.connections());
    }

    /// Closes the open connections, and each new one at once.
    pub fn cut(&self) {
        self.change(|rules| rules.refusing = true);
        self.disconnect();
    }

    /// Ends a `cut`, and no other fault.
    pub fn accept_again(&self) {
        self.change(|rules| rules.refusing = false);
    }

    /// Lets nothing through, and tells neither side.
    pub fn black_hole(&self) {
        self.change(|rules| rules.blocked = [true; 2]);
    }

    pub fn black_hole_one_way(&self, direction: Direction) {
        self.change(|rules| rules.blocked[direction as usize] = true);
    }

    /// Black-holes the open connections. New ones work.
    pub fn hang_existing(&self) {
        self.hang_first(self.connections());
    }

    /// Black-holes the first `count` connections that were accepted.
    pub fn hang_first(&self, count: u64) {
        self.change(|rules| rules.hung_below = count);
    }

    /// Ends every fault.
    pub fn heal(&self) {
        self.change(|rules| {
            rules.refusing = false;
            rules.blocked = [false; 2];
            rules.hung_below = 0;
        });
    }

    /// Sends new connections elsewhere, as a changed DNS name would. Open ones stay.
    pub fn retarget(&self, target: SocketAddr) {
        self.change(|rules| rules.target = target);
    }

    /// How many bytes have been passed on.
    pub fn bytes(&self, direction: Direction) -> u64 {
        self.shared.bytes[direction as usize].load(SeqCst)
    }

    /// How many round trips have been made one after the other, on any connections. Requests that
    /// were on their way together count once.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(SeqCst)
    }

    /// How many connections have been accepted.
    pub fn connections(&self) -> u64 {
        self.shared.connections.load(SeqCst)
    }

    fn change(&self, change: impl FnOnce(&mut Rules)) {
        self.shared.rules.send_modify(change);
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, listener: std::net::TcpListener) {
        listener.set_nonblocking(true).expect("unblock the socket");
        let listener = TcpListener::from_std(listener).expect("register the socket");
        loop {
            let (client, _) = listener.accept().await.expect("accept a connection");
            let number = self.connections.fetch_add(1, SeqCst);
            if self.rules.borrow().refusing {
                continue;
            }
            let shared = self.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = shared.until(|rules| number < rules.closed_below) => {}
                    _ = shared.relay(number, client) => {}
                }
            });
        }
    }

    async fn relay(&self, number: u64, mut client: TcpStream) -> std::io::Result<()> {
        let rules = self.until_open(number, Direction::ToServer).await;
        if !rules.distance.is_zero() {
            sleep(rules.distance).await;
        }
        let mut server = TcpStream::connect(rules.target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let asked_in = AtomicU64::new(0);
        tokio::join!(
            self.pump(number, Direction::ToServer, &asked_in, from_client, to_server),
            self.pump(number, Direction::ToClient, &asked_in, from_server, to_client),
        );
        Ok(())
    }

    /// `asked_in` is the number of the round trip in which this connection's server was last asked.
    async fn pump(
        &self,
        number: u64,
        direction: Direction,
        asked_in: &AtomicU64,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) {
        let (sender, mut in_flight) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let read = async {
            let mut buffer = vec![0; 16 * 1024];
            loop {
                let length = from.read(&mut buffer).await.unwrap_or(0);
                let due = Instant::now() + self.rules.borrow().distance / 2;
                let round_trip = match direction {
                    Direction::ToServer => self.round_trips.load(SeqCst) + 1,
                    Direction::ToClient => asked_in.load(SeqCst),
                };
                let _ = sender.send((due, round_trip, buffer[..length].to_vec())).await;
                if length == 0 {
                    return std::future::pending().await;
                }
            }
        };
        let write = async {
            while let Some((due, round_trip, bytes)) = in_flight.recv().await {
                // A timer would round the wait up to a millisecond.
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                // A fault hides the end of the stream too.
                self.until_open(number, direction).await;
                self.bytes[direction as usize].fetch_add(bytes.len() as u64, SeqCst);
                match direction {
                    Direction::ToServer => asked_in.fetch_max(round_trip, SeqCst),
                    Direction::ToClient => self.round_trips.fetch_max(round_trip, SeqCst),
                };
                if bytes.is_empty() || to.write_all(&bytes).await.is_err() {
                    let _ = to.shutdown().await;
                    return;
                }
            }
        };
        tokio::select! {
            () = read => {}
            () = write => {}
        }
    }

    async fn until_open(&self, number: u64, direction: Direction) -> Rules {
        self.until(|rules| {
            number >= rules.hung_below.max(rules.closed_below) && !rules.blocked[direction as usize]
        })
        .await
    }

    async fn until(&self, condition: impl FnMut(&Rules) -> bool) -> Rules {
        let mut rules = self.rules.subscribe();
        *rules.wait_for(condition).await.expect("self is the sender")
    }
}
