//! A loopback port that serves only this process. On Windows, sqlx connects over nothing but TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpListener;
pub use tokio::net::TcpStream as Stream;
use windows_sys::Win32::Foundation::{ERROR_INSUFFICIENT_BUFFER, NO_ERROR};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    GetExtendedTcpTable, MIB_TCP_STATE_ESTAB, TCP_TABLE_OWNER_PID_CONNECTIONS,
};
use windows_sys::Win32::Networking::WinSock::AF_INET;

use super::Endpoint;

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// Binds a free port. Only a Unix socket has a use for the name.
    pub async fn bind(_name: &str) -> io::Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        Ok(Self { address: socket.local_addr()?, socket })
    }

    pub fn endpoint(&self) -> Endpoint<'_> {
        Endpoint::Loopback(self.address)
    }

    /// The next connection from this process. Those from other processes are closed.
    pub async fn accept(&self) -> io::Result<Stream> {
        loop {
            let (stream, peer) = self.socket.accept().await?;
            if owner(peer, self.address)? == Some(std::process::id()) {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
        }
    }
}

/// The process that owns the established connection from `local` to `remote`, if there is one.
fn owner(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<u32>> {
    // The table has addresses and ports in network byte order.
    let address =
        |ip: u32, port: u32| SocketAddr::from((ip.to_ne_bytes(), u16::from_be(port as u16)));
    let table = connection_table()?;
    // The table is a count, followed by that many `MIB_TCPROW_OWNER_PID`s of six words each.
    let mut rows = table[1..].as_chunks().0.iter().take(table[0] as usize);
    Ok(rows.find_map(|&[state, local_ip, local_port, remote_ip, remote_port, process]| {
        let is_match = state.cast_signed() == MIB_TCP_STATE_ESTAB
            && address(local_ip, local_port) == local
            && address(remote_ip, remote_port) == remote;
        is_match.then_some(process)
    }))
}

/// The machine's IPv4 connections, as a `MIB_TCPTABLE_OWNER_PID`.
fn connection_table() -> io::Result<Vec<u32>> {
    let mut bytes: u32 = 4096;
    loop {
        let mut table = vec![0u32; bytes.div_ceil(4) as usize];
        let (buffer, class) = (table.as_mut_ptr().cast(), TCP_TABLE_OWNER_PID_CONNECTIONS);
        // SAFETY: the buffer has room for `bytes` bytes, and the call keeps no pointer.
        match unsafe { GetExtendedTcpTable(buffer, &raw mut bytes, 0, AF_INET.into(), class, 0) } {
            NO_ERROR => return Ok(table),
            // The call has set `bytes` to the size that it needs.
            ERROR_INSUFFICIENT_BUFFER => {}
            code => return Err(io::Error::from_raw_os_error(code.cast_signed())),
        }
    }
}
