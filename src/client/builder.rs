//! The settings of a client that talks to a backend itself.

use std::path::PathBuf;
use std::time::Duration;

use super::Client;
use crate::lock::{Error, MIN_LEASE, Result};
use crate::store::{BackendKind, Compatibility, Config, Credentials, Tls};

/// The highest limit on leases that a backend can be given.
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

/// The settings of a [`Client`] that talks to a backend itself. [`Client::builder`] makes one.
///
/// A setting outranks the same setting in the URL. One that the backend has no use for is refused
/// by [`connect`](Self::connect).
#[derive(Clone, Default)]
#[must_use = "nothing happens until `connect` is called"]
pub struct ClientBuilder {
    url: String,
    namespace: Option<String>,
    holder: Option<String>,
    credentials: Credentials,
    tls: Tls,
    compatibility: Option<Compatibility>,
    table: Option<String>,
    max_lease: Option<Duration>,
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
}

impl Client {
    /// Starts to describe a client for the backend at `url`, for settings that
    /// [`Client::connect`] does not take.
    pub fn builder(url: &str) -> ClientBuilder {
        ClientBuilder { url: url.to_owned(), ..ClientBuilder::default() }
    }

    /// A client that talks to the backend at `url` itself. It connects when it is first used.
    ///
    /// On `kubernetes`, its locks are in the pod's or the kubeconfig's namespace, like those of
    /// `dlock run` and the operator. On other backends its locks have no namespace.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }
}

impl ClientBuilder {
    /// Takes the client's locks in a namespace, as [`Client::in_namespace`] does.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.to_owned());
        self
    }

    /// The name that others see on the client's claims. By default it is the pod's or the host's.
    pub fn holder(mut self, holder: &str) -> Self {
        self.holder = Some(holder.to_owned());
        self
    }

    /// The user to log in as. It needs no escaping.
    pub fn user(mut self, user: &str) -> Self {
        self.credentials.user = Some(user.to_owned());
        self
    }

    /// The password to log in with. It needs no escaping.
    pub fn password(mut self, password: &str) -> Self {
        self.credentials.password = Some(password.to_owned());
        self
    }

    /// A file whose text is used in place of [`password`](Self::password). It is read again at each
    /// login, so the password may rotate. ZooKeeper does not take one.
    pub fn password_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.credentials.password_file = Some(file.into());
        self
    }

    /// Turns TLS on, and trusts the certificates in this PEM text in place of the system's roots.
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.ca = Some(pem.into());
        self
    }

    /// Turns TLS on, and shows the server this certificate chain. The chain and its private key are
    /// PEM text.
    pub fn client_certificate(
        mut self,
        chain: impl Into<Vec<u8>>,
        private_key: impl Into<Vec<u8>>,
    ) -> Self {
        self.tls.identity = Some((chain.into(), private_key.into()));
        self
    }

    /// Also excludes programs that lock in this other way.
    pub fn compatibility(mut self, compatibility: Compatibility) -> Self {
        self.compatibility = Some(compatibility);
        self
    }

    /// The table of those programs, for [`Compatibility::LockTable`] and
    /// [`Compatibility::ShedLock`], as `[SCHEMA.]NAME[?zone=ZONE]`.
    pub fn table(mut self, table: &str) -> Self {
        self.table = Some(table.to_owned());
        self
    }

    /// Sets the backend's longest lease, as a `LockBackend`'s `maxLeaseDuration` does. The limit is
    /// kept in the backend and binds every client. It is also how long grants pause after a
    /// failover. Without this call the limit stays as it is, which at first is 30 s.
    pub fn max_lease(mut self, max_lease: Duration) -> Self {
        self.max_lease = Some(max_lease);
        self
    }

    /// The kubeconfig to use on `kubernetes`, as with kubectl's `--kubeconfig`.
    pub fn kubeconfig(mut self, file: impl Into<PathBuf>) -> Self {
        self.kubeconfig = Some(file.into());
        self
    }

    /// The kubeconfig's context to use on `kubernetes`, as with kubectl's `--context`.
    pub fn context(mut self, context: &str) -> Self {
        self.context = Some(context.to_owned());
        self
    }

    /// Checks the settings and reads local files. The client connects when it is first used.
    pub async fn connect(self) -> Result<Client> {
        let config = self.config()?;
        let mut client = match config.url.kind() {
            #[cfg(feature = "kubernetes")]
            BackendKind::Kubernetes => {
                let (file, context) = (self.kubeconfig.as_deref(), self.context.as_deref());
                let cluster = crate::store::kubernetes::load_cluster(file, context).await?;
                let namespace = cluster.default_namespace.clone();
                Client::new(crate::engine::connect_to_cluster(&config, cluster)?)
                    .in_namespace(&namespace)
            }
            _ => Client::new(crate::engine::connect(&config).await?),
        };
        if let Some(namespace) = &self.namespace {
            client = client.in_namespace(namespace);
        }
        if let Some(holder) = self.holder {
            client.holder = holder.into();
        }
        Ok(client)
    }

    fn config(&self) -> Result<Config> {
        let config = Config {
            credentials: self.credentials.clone(),
            tls: self.tls.clone(),
            compatibility: self.compatibility,
            table: self.table.clone(),
            max_lease: self.max_lease,
            ..Config::new(self.url.parse()?)
        };
        let refuse = |fault: &str| Err(Error::Invalid(fault.into()));
        if config.url.kind() == BackendKind::Kubernetes {
            if self.credentials != Credentials::default() || self.tls != Tls::default() {
                return refuse("on Kubernetes, the kubeconfig gives the login and certificates");
            }
            if self.max_lease.is_some() {
                return refuse("on Kubernetes, the longest lease is always 1h");
            }
        } else if self.kubeconfig.is_some() || self.context.is_some() {
            return refuse("a kubeconfig or context needs the backend \"kubernetes\"");
        }
        // In the protocols of PostgreSQL and MySQL, a NUL would cut the text short.
        let Credentials { user, password, .. } = &self.credentials;
        if user.iter().chain(password).any(|text| text.contains('\0')) {
            return refuse("the user or the password contains a NUL");
        }
        if self.max_lease.is_some_and(|limit| !(MIN_LEASE..=LONGEST_LEASE).contains(&limit)) {
            return refuse("the longest lease must be from 1s to 1h");
        }
        Ok(config)
    }
}
