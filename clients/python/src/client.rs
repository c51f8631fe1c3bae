//! The Python object behind `dlock.Client`.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::blocking::wait_for;
use crate::claim::{Claim, Source};
use crate::connection::{Connection, Target};
use crate::errors::{Failure, duration, number, time_limit};
use crate::process::{CLOSING_TIME, Process, ProcessLocal, catch_panic};
use crate::request::{LockOptions, Request};

#[pyclass(frozen, module = "dlock._native")]
pub struct Client {
    target: Target,
    /// None once the client is closed. This is locked only under the interpreter's lock, so no
    /// fork finds it locked.
    connection: Mutex<Option<ProcessLocal<Arc<Connection>>>>,
}

#[pymethods]
impl Client {
    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are the arguments of `dlock.connect`")]
    fn backend(
        py: Python<'_>,
        url: &str,
        namespace: Option<&str>,
        holder: Option<&str>,
        user: Option<&str>,
        password: Option<&str>,
        password_file: Option<PathBuf>,
        ca: Option<&[u8]>,
        identity: Option<(Vec<u8>, Vec<u8>)>,
        compatibility: Option<&str>,
        table: Option<&str>,
        max_lease: Option<f64>,
        kubeconfig: Option<PathBuf>,
        context: Option<&str>,
    ) -> PyResult<Self> {
        use dlock::ClientBuilder as Builder;
        let compatibility = compatibility.map(str::parse).transpose().map_err(Failure::Library)?;
        let builder = dlock::Client::builder(url)
            .with(namespace, Builder::namespace)
            .with(holder, Builder::holder)
            .with(user, Builder::user)
            .with(password, Builder::password)
            .with(password_file, Builder::password_file)
            .with(ca, Builder::ca_certificate)
            .with(identity, |builder, (chain, key)| builder.client_certificate(chain, key))
            .with(compatibility, Builder::compatibility)
            .with(table, Builder::table)
            .with(duration("max_lease", max_lease)?, Builder::max_lease)
            .with(kubeconfig, Builder::kubeconfig)
            .with(context, Builder::context);
        Self::new(py, Target::Backend(Box::new(builder)))
    }

    #[staticmethod]
    fn operator(
        py: Python<'_>,
        server: String,
        token_file: PathBuf,
        ca_file: Option<PathBuf>,
    ) -> PyResult<Self> {
        Self::new(py, Target::Operator(dlock::RemoteConfig { server, token_file, ca_file }))
    }

    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Self> {
        Self::new(py, Target::Environment)
    }

    /// A claim that has not been started.
    #[expect(clippy::too_many_arguments, reason = "they are the arguments of `Client.lock`")]
    fn claim(
        &self,
        py: Python<'_>,
        name: String,
        tag: Option<String>,
        timeout: Option<f64>,
        shared: bool,
        permits: Option<i64>,
        priority: i64,
        preempt_after: Option<f64>,
        lease: Option<f64>,
        holder: Option<String>,
    ) -> PyResult<Claim> {
        let lock = LockOptions {
            name,
            tag,
            shared,
            permits: permits.map(|permits| number("permits", permits)).transpose()?,
            priority: number("priority", priority)?,
            preempt_after: duration("preempt_after", preempt_after)?,
            lease: duration("lease", lease)?,
            holder,
        };
        let request = Request { locks: vec![lock], timeout: time_limit(timeout)? };
        Ok(Claim::new(self.connection(py)?, Source::Locks(request)))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let connection = self.connection.lock().take();
        if let Some(connection) = connection.as_ref().and_then(ProcessLocal::get) {
            connection.closing.cancel();
            let closed = connection.process.run(connection.closed.clone().cancelled_owned());
            wait_for(py, Some(CLOSING_TIME), move |time| closed.recv_timeout(time).ok())?;
        }
        Ok(())
    }
}

impl Client {
    /// Makes the library's client at once, so that bad settings are raised here.
    fn new(py: Python<'_>, target: Target) -> PyResult<Self> {
        let process = Process::get(py)?;
        let connection = Connection::new(process, target.clone());
        let local = ProcessLocal::new(process, connection.clone());
        let made = process.run(catch_panic(async move { connection.client().await.map(drop) }));
        wait_for(py, None, move |time| made.recv_timeout(time).ok())?.transpose()?;
        Ok(Self { target, connection: Mutex::new(Some(local)) })
    }

    /// This process's connection. The first call after a fork makes a new one.
    fn connection(&self, py: Python<'_>) -> PyResult<Arc<Connection>> {
        let mut slot = self.connection.lock();
        if let Some(connection) = slot.as_ref().ok_or_else(Failure::closed)?.get() {
            return Ok(connection.clone());
        }
        let process = Process::get(py)?;
        let connection = Connection::new(process, self.target.clone());
        *slot = Some(ProcessLocal::new(process, connection.clone()));
        Ok(connection)
    }
}

/// Passes Python's optional arguments to the library's builders.
pub trait With: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl With for dlock::ClientBuilder {}
impl With for dlock::Lock {}
