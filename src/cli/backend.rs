//! The flags that name a backend, for every command that can talk to one.

use std::sync::Arc;

use crate::engine::{self, Engine};
use crate::host::Host;
use crate::lock::Result;
use crate::store::kubernetes::{Scope, Store, Watch};
use crate::store::{Backend, BackendKind, Config};

use super::cluster::Kubeconfig;

#[derive(clap::Args)]
pub struct BackendArgs {
    /// Talk to this backend itself: kubernetes, postgres://, mysql://, redis:// or zk://
    // Text, since clap would repeat a value that it could not parse, password and all.
    #[arg(long, value_name = "URL", env = "DLOCK_BACKEND", hide_env_values = true)]
    backend: Option<String>,
}

/// A backend that a command uses directly.
pub struct Direct {
    pub backend: Arc<dyn Backend>,
    pub config: Config,
    /// On Kubernetes, the cluster. Other backends infer no namespace.
    pub cluster: Option<kube::Config>,
}

impl BackendArgs {
    /// The URL as it was given, unless it is blank.
    pub fn url(&self) -> Option<&str> {
        self.backend.as_deref().map(str::trim).filter(|url| !url.is_empty())
    }

    /// None if no backend is named.
    pub fn config(&self) -> Result<Option<Config>> {
        self.url().map(|url| Ok(Config::new(url.parse()?))).transpose()
    }

    /// None if no backend is named.
    pub async fn connect(&self, kubeconfig: &Kubeconfig) -> Result<Option<Direct>> {
        let Some(config) = self.config()? else { return Ok(None) };
        Ok(Some(if config.url.kind() == BackendKind::Kubernetes {
            let cluster = kubeconfig.load().await?;
            Direct { backend: leases(cluster.clone())?, config, cluster: Some(cluster) }
        } else {
            Direct { backend: engine::connect(&config).await?, config, cluster: None }
        }))
    }
}

impl Direct {
    /// The namespace that keys start with, given the one on the command line.
    pub fn namespace(&self, typed: Option<&str>) -> Option<String> {
        typed
            .or(self.cluster.as_ref().map(|cluster| cluster.default_namespace.as_str()))
            .map(str::to_owned)
    }
}

/// The Kubernetes backend of this cluster.
pub fn leases(cluster: kube::Config) -> Result<Arc<dyn Backend>> {
    let scope =
        Scope { default_namespace: cluster.default_namespace.clone(), watch: Watch::AsUsed };
    let store = Arc::new(Store::new(cluster, scope)?);
    Ok(Arc::new(Engine::start(store, <dyn Host>::system(), false)))
}
