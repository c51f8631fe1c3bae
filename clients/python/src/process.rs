//! The library's thread, and what happens to it when the process forks or exits.

use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, mem, ptr, thread};

use futures::FutureExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::errors::Failure;

/// How long closing a client, or exiting, waits for releases. A claim that is left then expires.
pub const CLOSING_TIME: Duration = Duration::from_secs(2);
/// How long a fork waits for the library's thread to pause.
const PAUSING_TIME: Duration = Duration::from_secs(1);

/// Null until the first use, and again in the child after a fork.
static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// Held by a thread while it forks. Dropping it lets the library's thread go on.
    static PAUSE: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) };
}

/// The library's thread in one process.
///
/// Claims are made only on that thread. A child that made them on the thread that forked would
/// draw the same random claim ids as its parent.
pub struct Process {
    pub runtime: Handle,
    /// Cancelled when the interpreter has exited.
    pub exiting: CancellationToken,
    /// One task for each connection, which ends when all its claims are released.
    pub connections: TaskTracker,
}

impl Process {
    /// Starts the thread if need be. The interpreter's lock keeps two callers from doing so.
    pub fn get(_: Python<'_>) -> io::Result<&'static Self> {
        if let Some(process) = Self::current() {
            return Ok(process);
        }
        // Idle threads for name lookups end at once. They would otherwise wait in parking_lot's
        // global table, where a child would find them although they do not exist there.
        let runtime =
            Builder::new_current_thread().enable_all().thread_keep_alive(Duration::ZERO).build()?;
        let process = Self {
            runtime: runtime.handle().clone(),
            exiting: CancellationToken::new(),
            connections: TaskTracker::new(),
        };
        let run = move || runtime.block_on(std::future::pending::<()>());
        thread::Builder::new().name("dlock".into()).spawn(run)?;
        let process: &Self = Box::leak(Box::new(process));
        CURRENT.store(ptr::from_ref(process).cast_mut(), Ordering::Release);
        Ok(process)
    }

    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from `Box::leak`, and nothing writes through it.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
    }

    /// Runs `work` on the library's thread, and sends its result.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (sender, receiver) = mpsc::channel();
        self.runtime.spawn(async move { _ = sender.send(work.await) });
        receiver
    }
}

/// The result of `work`, with a panic as a failure, so that its caller is not left waiting.
pub async fn catch_panic(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let caught = AssertUnwindSafe(work).catch_unwind().await;
    caught.unwrap_or_else(|panic| Err(Failure::from_panic(panic)))
}

/// A value that only the process that made it can reach. A child does not even drop its copy,
/// since that could release the parent's lock or write to the parent's sockets.
pub struct ProcessLocal<T> {
    owner: &'static Process,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(owner: &'static Process, value: T) -> Self {
        Self { owner, value: Some(value) }
    }

    /// None in a child.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| ptr::eq(self.owner, CURRENT.load(Ordering::Acquire)))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.value.take());
        }
    }
}

/// Python's own `atexit` would be too early: later handlers and daemon threads could still be
/// working under a lock. Its fork hooks would miss servers that fork in C.
pub fn register_hooks(_: Python<'_>) -> PyResult<()> {
    // SAFETY: the hooks do not call Python, and Python never unloads an extension module.
    let has_failed = unsafe {
        libc::pthread_atfork(Some(pause), Some(resume), Some(forget_parent)) != 0
            || pyo3::ffi::Py_AtExit(Some(release_all)) != 0
    };
    if has_failed {
        return Err(PyRuntimeError::new_err("dlock cannot register its fork and exit handlers"));
    }
    Ok(())
}

/// Holds the library's thread between two tasks during a fork. Otherwise the child could inherit a
/// global mutex that is locked, or a global value that is half initialised.
extern "C" fn pause() {
    // The library's own thread forks only to run a credential plugin.
    let Some(process) = Process::current().filter(|_| Handle::try_current().is_err()) else {
        return;
    };
    let ((paused, has_paused), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    process.runtime.spawn(async move {
        _ = paused.send(());
        _ = resumed.recv();
    });
    _ = has_paused.recv_timeout(PAUSING_TIME);
    PAUSE.set(Some(resume));
}

extern "C" fn resume() {
    PAUSE.take();
}

extern "C" fn forget_parent() {
    mem::forget(PAUSE.take());
    CURRENT.store(ptr::null_mut(), Ordering::Release);
}

extern "C" fn release_all() {
    if let Some(process) = Process::current() {
        process.exiting.cancel();
        process.connections.close();
        _ = process.run(process.connections.wait()).recv_timeout(CLOSING_TIME);
    }
}
