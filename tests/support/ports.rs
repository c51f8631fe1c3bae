use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;

use parking_lot::Mutex;

/// Below the shared servers' ports and the kernel's ephemeral ones.
const PORTS: Range<u16> = 10_000..24_000;

/// Holding the UDP port of the same number tells other test processes that a TCP port is
/// taken, even while its server is down.
static RESERVATIONS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());

/// A loopback TCP port that stays reserved for the caller until this process ends.
pub fn free_port() -> u16 {
    for _ in PORTS {
        let port = rand::random_range(PORTS);
        let address = (Ipv4Addr::LOCALHOST, port);
        if let Ok(reservation) = UdpSocket::bind(address)
            && is_unused(port)
        {
            RESERVATIONS.lock().push(reservation);
            return port;
        }
    }
    panic!("no free port in {PORTS:?}");
}

/// Binds without listening: a child forked meanwhile by another thread holds a copy of the
/// socket for a moment, and a listening copy would keep the server from binding.
fn is_unused(port: u16) -> bool {
    let socket = tokio::net::TcpSocket::new_v4().expect("open a socket");
    socket.set_reuseaddr(true).expect("set SO_REUSEADDR");
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}
