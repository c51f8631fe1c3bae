//! A Unix socket that serves only this process.

use std::io;

use tokio::net::UnixListener;
pub use tokio::net::UnixStream as Stream;

use super::Endpoint;

pub struct Listener {
    socket: UnixListener,
    directory: directory::Directory,
}

impl Listener {
    /// Binds the socket `name` in a new directory.
    pub async fn bind(name: &str) -> io::Result<Self> {
        let directory = directory::create()?;
        Ok(Self { socket: UnixListener::bind(directory.as_ref().join(name))?, directory })
    }

    pub fn endpoint(&self) -> Endpoint<'_> {
        Endpoint::Directory(self.directory.as_ref())
    }

    /// The next connection from this process. Those from other processes are closed.
    pub async fn accept(&self) -> io::Result<Stream> {
        let this_process = Some(std::process::id().cast_signed());
        loop {
            let (stream, _) = self.socket.accept().await?;
            if stream.peer_cred().is_ok_and(|peer| peer.pid() == this_process) {
                return Ok(stream);
            }
        }
    }
}

/// A name in Linux's abstract socket namespace, so that a container needs no writable directory.
#[cfg(target_os = "linux")]
mod directory {
    pub type Directory = Box<std::path::Path>;

    pub fn create() -> std::io::Result<Directory> {
        Ok(std::path::Path::new(&format!("\0dlock-{:032x}", rand::random::<u128>())).into())
    }
}

/// A temporary directory that only this user may enter. It is removed with the listener.
#[cfg(target_os = "macos")]
mod directory {
    use std::os::unix::fs::PermissionsExt;

    pub type Directory = tempfile::TempDir;

    pub fn create() -> std::io::Result<Directory> {
        tempfile::Builder::new()
            .prefix("dlock-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
    }
}
