//! The client for the API server, and what its errors mean.

use std::error::Error as _;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use parking_lot::Mutex;

use crate::lock::{Error, Result};

/// A client that is made anew after a request hung, since its idle connections may be dead too.
pub struct Connection {
    cluster: kube::Config,
    client: Mutex<Option<Client>>,
}

impl Connection {
    pub fn new(mut cluster: kube::Config) -> Result<Self> {
        // The engine retries, at a pace that suits the lease.
        cluster.default_retry = false;
        let connection = Self { cluster, client: Mutex::default() };
        connection.client()?;
        Ok(connection)
    }

    pub fn client(&self) -> Result<Client> {
        let mut slot = self.client.lock();
        let client = match slot.take() {
            Some(client) => client,
            None => Client::try_from(self.cluster.clone()).map_err(describe)?,
        };
        Ok(slot.insert(client).clone())
    }

    /// The Leases of one namespace, or of all.
    pub fn leases(&self, namespace: Option<&str>) -> Result<Api<Lease>> {
        let client = self.client()?;
        Ok(match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        })
    }

    pub fn discard(&self) {
        self.client.lock().take();
    }

    /// Discards the client if the result is dropped before it is finished.
    pub fn attempt(&self) -> Attempt<'_> {
        Attempt(Some(self))
    }
}

pub struct Attempt<'a>(Option<&'a Connection>);

impl Attempt<'_> {
    pub fn finish(mut self) {
        self.0 = None;
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.0 {
            connection.discard();
        }
    }
}

pub fn is_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// What an error from the API server means for a lock.
pub fn describe(error: kube::Error) -> Error {
    match &error {
        kube::Error::Api(status) if matches!(status.code, 408 | 410 | 429 | 500..) => {
            Error::Unreachable(format!(
                "the API server answered {}: {}",
                status.code, status.message
            ))
        }
        kube::Error::Api(status) => {
            Error::Refused(format!("the API server refused: {}", status.message))
        }
        _ => {
            let cause = std::iter::successors(error.source(), |cause| (*cause).source()).last();
            let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
            Error::Unreachable(format!("the API server cannot be reached: {cause}"))
        }
    }
}
