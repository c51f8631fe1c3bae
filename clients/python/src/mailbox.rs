//! Waking an asyncio loop from the library's thread, without the interpreter's lock.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

/// The ids of the callbacks that a loop should run, and a socket that is readable when there are
/// some.
#[pyclass(frozen, module = "dlock._native")]
#[derive(Clone)]
pub struct Mailbox(Arc<Inner>);

struct Inner {
    ids: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Mailbox {
    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        // The socket is emptied first. In the other order, the byte for a later id could be lost.
        _ = (&self.0.reader).read(&mut [0; 16]);
        std::mem::take(&mut self.0.ids.lock())
    }
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self(Arc::new(Inner { ids: Mutex::default(), reader, writer })))
    }

    /// Must be called on the library's thread.
    pub fn post(&self, id: u64) {
        let mut ids = self.0.ids.lock();
        ids.push(id);
        if ids.len() == 1 {
            // A new task runs after those that are ready now, which are the other claims of this
            // batch. So the loop wakes once for all of them. A full socket is readable already.
            let inner = self.0.clone();
            tokio::spawn(async move { _ = (&inner.writer).write(&[0]) });
        }
    }
}
