//! One case's own keys in a store, and the calls that the cases share.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::engine::Engine;
use crate::host::Host;
use crate::lock::{ClaimStatus, Error, Grant, Key, QueueStatus, Request, Result};
use crate::store::{Backend, Store, Wait};

/// A lease that no test outlasts by accident.
pub const LONG: Duration = Duration::from_secs(20);
/// A lease that a test can wait out.
pub const SHORT: Duration = Duration::from_secs(2);
pub const NOW: Wait = Wait::ThenStay(Duration::ZERO);
const PATIENCE: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// The storage that a case of the conformance suite runs on.
pub struct Fixture {
    open: Box<dyn Fn() -> Arc<dyn Store>>,
    pub(super) namespace: String,
}

impl Fixture {
    /// A case calls `open` once for each process that it plays. Each store that `open` returns must
    /// reach the same storage, and should share nothing else with the others.
    pub fn new(open: impl Fn() -> Arc<dyn Store> + 'static) -> Self {
        Self { open: Box::new(open), namespace: unique("conformance") }
    }

    /// Puts the case's keys in this namespace, for a backend whose namespaces must be created
    /// first. No other case may use it. By default a case makes up a new one.
    #[must_use]
    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self }
    }

    pub(super) fn store(&self) -> Arc<dyn Store> {
        (self.open)()
    }

    /// A backend that shares nothing with the others but the server.
    pub(super) fn process(&self) -> Arc<dyn Backend> {
        Arc::new(Engine::start(self.store(), <dyn Host>::system(), false))
    }

    pub(super) fn client(&self) -> Client {
        Client::from_store(self.store()).in_namespace(&self.namespace)
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(Some(&self.namespace), name, None).unwrap()
    }
}

fn unique(prefix: &str) -> String {
    format!("{prefix}-{:016x}", rand::random::<u64>())
}

/// Repeats `check` until it gives a value, and panics if that takes too long.
pub async fn eventually<T>(what: &str, check: impl AsyncFn() -> Option<T>) -> T {
    let repeat = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => sleep(RETRY_PAUSE).await,
            }
        }
    };
    timeout(PATIENCE * 2, repeat).await.unwrap_or_else(|_| panic!("waited too long for {what}"))
}

/// Repeats `call` until there is an answer, as a client does: a busy machine may time a try out.
pub async fn answer<T>(call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let answered = async || match call().await {
        Err(error @ Error::Unreachable(_)) => {
            eprintln!("trying again: {error}");
            None
        }
        answer => Some(answer),
    };
    eventually("an answer", answered).await
}

pub fn request(name: &str, lease: Duration) -> Arc<Request> {
    request_with(name, |request| request.lease = lease)
}

pub fn request_with(name: &str, change: impl FnOnce(&mut Request)) -> Arc<Request> {
    let mut request = Request::new(&unique(name), name, LONG);
    change(&mut request);
    Arc::new(request)
}

pub async fn claim(
    backend: &Arc<dyn Backend>,
    key: &Key,
    request: &Arc<Request>,
    wait: Wait,
) -> ClaimStatus {
    answer(async || backend.claim(key, request, wait).await).await.unwrap()
}

pub async fn hold(backend: &Arc<dyn Backend>, key: &Key, request: &Arc<Request>) -> Grant {
    match claim(backend, key, request, Wait::ThenStay(PATIENCE)).await {
        ClaimStatus::Held(grant) => grant,
        other => panic!("{} was not granted: {other:?}", request.holder),
    }
}

pub async fn queue(backend: &Arc<dyn Backend>, key: &Key, request: &Arc<Request>) -> QueueStatus {
    match claim(backend, key, request, NOW).await {
        ClaimStatus::Waiting(queue) => queue,
        other => panic!("{} does not wait: {other:?}", request.holder),
    }
}

pub async fn release(backend: &Arc<dyn Backend>, key: &Key, request: &Request) {
    answer(async || backend.release(key, &request.ticket, None).await).await.unwrap();
}

/// The names in the queue, holders first.
pub async fn names(backend: &Arc<dyn Backend>, key: &Key) -> Vec<String> {
    let record = answer(async || backend.inspect(key).await).await.unwrap();
    record.claims.iter().map(|claim| claim.request.holder.to_string()).collect()
}
