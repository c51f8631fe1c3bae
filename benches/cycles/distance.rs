//! A relay that puts a server one millisecond away, as in a data centre.
//!
//! The tests' proxy cannot do this, because Tokio rounds a timer up to the next millisecond.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use url::Url;

const ROUND_TRIP: Duration = Duration::from_millis(1);

/// Bytes for a server, and when they are due there. No bytes mean that the client has closed.
type Delayed = (Instant, Arc<TcpStream>, Vec<u8>);

/// The URL of a new relay to the loopback server in `url`. It runs until the benchmark ends.
pub fn relay_to(url: &str) -> String {
    let mut url = Url::parse(url).unwrap();
    let (server_port, listener) = (url.port().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    // All bytes wait equally long, so one queue serves every connection.
    let (delay, delayed) = mpsc::channel::<Delayed>();
    thread::spawn(move || {
        for (due, server, bytes) in delayed {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if bytes.is_empty() || (&*server).write_all(&bytes).is_err() {
                let _ = server.shutdown(Shutdown::Both);
            }
        }
    });
    thread::spawn(move || {
        for client in listener.incoming() {
            let server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).unwrap();
            join(client.unwrap(), server, delay.clone());
        }
    });
    url.into()
}

/// The whole round trip is spent on the way to the server.
fn join(client: TcpStream, server: TcpStream, delay: mpsc::Sender<Delayed>) {
    let [client, server] = [client, server].map(|socket| {
        socket.set_nodelay(true).unwrap();
        Arc::new(socket)
    });
    let (to_client, from_server) = (client.clone(), server.clone());
    thread::spawn(move || {
        let _ = io::copy(&mut &*from_server, &mut &*to_client);
        let _ = to_client.shutdown(Shutdown::Both);
    });
    thread::spawn(move || {
        let mut buffer = [0; 16 * 1024];
        loop {
            let length = (&*client).read(&mut buffer).unwrap_or(0);
            delay
                .send((Instant::now() + ROUND_TRIP, server.clone(), buffer[..length].into()))
                .unwrap();
            if length == 0 {
                return;
            }
        }
    });
}
