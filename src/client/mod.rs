//! Taking a lock from a Rust program.

mod acquire;
mod builder;
pub(crate) mod extension;
mod from_env;
mod guard;
mod inner;
mod lock;
#[cfg(feature = "remote")]
mod remote;
mod renewer;
mod several;
mod shards;
mod target;

use std::sync::Arc;

use compact_str::CompactString;
use tokio_util::task::TaskTracker;

pub use self::acquire::{DEFAULT_LEASE, Progress};
pub use self::builder::ClientBuilder;
#[cfg(feature = "operator")]
pub(crate) use self::from_env::variable;
pub use self::guard::Guard;
use self::inner::ClientInner;
pub use self::lock::Lock;
#[cfg(all(feature = "remote", not(feature = "internals")))]
pub(crate) use self::remote::Remote;
#[cfg(all(feature = "remote", feature = "internals"))]
pub use self::remote::Remote;
#[cfg(feature = "remote")]
pub use self::remote::RemoteConfig;
#[cfg(not(feature = "internals"))]
pub(crate) use self::renewer::LeaseState;
#[cfg(feature = "internals")]
pub use self::renewer::LeaseState;
pub use self::several::MAX_LOCKS_TOGETHER;
pub use self::shards::Shards;
use crate::engine::Engine;
use crate::host::Host;
use crate::store::{Claims, Store};

/// A client for taking locks. Clones share connections, and their requests share round trips.
#[derive(Clone)]
pub struct Client {
    shared: Arc<ClientInner>,
    namespace: Option<Arc<str>>,
    holder: CompactString,
}

impl Client {
    /// A client that keeps its locks in a [store of your own](crate::custom_store).
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn from_store(store: Arc<dyn Store>) -> Self {
        Self::new(Arc::new(Engine::start(store, <dyn Host>::system(), false)))
    }

    /// A client over a backend, or over the operator's claim API.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    #[doc(hidden)]
    pub fn new(claims: Arc<dyn Claims>) -> Self {
        Self::on_host(claims, <dyn Host>::system())
    }

    /// A client that takes its clocks and tasks from `host`.
    #[doc(hidden)]
    pub fn on_host(claims: Arc<dyn Claims>, host: Arc<dyn Host>) -> Self {
        let name = crate::host::name();
        let holder = if name.is_empty() { "unnamed".into() } else { name.into() };
        let leaving = TaskTracker::new();
        leaving.close();
        let shared = Arc::new(ClientInner { claims, host, leaving });
        Self { shared, namespace: None, holder }
    }

    /// Takes this client's locks in a namespace: their keys become `<namespace>/<name>`.
    #[must_use]
    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Starts to describe a claim on the lock `name`.
    pub fn lock(&self, name: &str) -> Lock {
        Lock::new(self.shared.clone(), self.namespace.as_deref(), name, &self.holder)
    }

    /// Waits until the claims of dropped guards and abandoned waits are released, and other
    /// processes have been notified. Call it before the program exits. If the backend is
    /// unreachable, this takes a lease.
    pub async fn flush(&self) {
        self.shared.leaving.wait().await;
        self.shared.claims.flush().await;
    }
}
