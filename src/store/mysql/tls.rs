//! Starting TLS in the middle of a login, on behalf of a driver that knows nothing of it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::store::sql::relay::{self, Stream, Upstream};

/// `CLIENT_SSL`, in the second byte of the capabilities.
const TLS_FLAG: u8 = 0x08;
/// A request for TLS consists of this many bytes from the start of the client's first packet.
const TLS_REQUEST_BYTES: usize = 32;
const OK: u8 = 0x00;
const SWITCH_PLUGIN: u8 = 0xfe;
const ERROR: u8 = 0xff;
/// The packet with which a server that uses `caching_sha2_password` asks for the password itself.
const SEND_PASSWORD: [u8; 2] = [1, 4];
/// The packet with which a driver that uses `sha256_password` asks for a key to encrypt the
/// password.
const SEND_KEY: [u8; 1] = [1];

/// Relays the login, and then the rest of the connection.
pub async fn relay_login(
    mut driver: Stream,
    mut upstream: Upstream<'_>,
    password: &str,
) -> io::Result<()> {
    let (_, greeting) = read(&mut upstream.socket).await?;
    write(&mut driver, 0, &greeting).await?;
    if greeting.first() == Some(&ERROR) {
        return Ok(());
    }
    // The capabilities follow the version's NUL, an id of 4 bytes, a nonce of 8 and a filler.
    let flags = greeting.iter().position(|byte| *byte == 0).and_then(|end| greeting.get(end + 15));
    let (_, mut response) = read(&mut driver).await?;
    if flags.is_none_or(|flags| flags & TLS_FLAG == 0) || response.len() < TLS_REQUEST_BYTES {
        return Err(relay::no_tls());
    }
    response[1] |= TLS_FLAG;
    write(&mut upstream.socket, 1, &response[..TLS_REQUEST_BYTES]).await?;
    let mut server = upstream.start_tls().await?;
    write(&mut server, 2, &response).await?;

    // Over TLS the server expects the password in clear text. The driver does not know of the TLS
    // and would encrypt it, so the relay sends the password itself.
    let password = [password.as_bytes(), &[0]].concat();
    loop {
        let (sequence, packet) = read(&mut server).await?;
        if packet == SEND_PASSWORD {
            write(&mut server, sequence.wrapping_add(1), &password).await?;
            continue;
        }
        write(&mut driver, sequence, &packet).await?;
        match packet.first() {
            Some(&SWITCH_PLUGIN) => {
                let (sequence, answer) = read(&mut driver).await?;
                write(&mut server, sequence, if answer == SEND_KEY { &password } else { &answer })
                    .await?;
            }
            Some(&OK | &ERROR) => {
                relay::forward(driver, server);
                return Ok(());
            }
            _ => {}
        }
    }
}

/// A packet's sequence number and payload.
async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let header = from.read_u32_le().await?;
    let mut payload = vec![0; header as usize & 0xff_ffff];
    from.read_exact(&mut payload).await?;
    Ok(((header >> 24) as u8, payload))
}

async fn write(to: &mut (impl AsyncWrite + Unpin), sequence: u8, payload: &[u8]) -> io::Result<()> {
    let header = payload.len() as u32 | u32::from(sequence) << 24;
    to.write_all(&[&header.to_le_bytes(), payload].concat()).await?;
    to.flush().await
}
