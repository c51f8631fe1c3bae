//! The flags that choose a cluster and a namespace, as kubectl has them.

use std::path::PathBuf;

use kube::config::KubeConfigOptions;

use crate::api::DistributedLock;
use crate::lock::{Error, Result};

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// The kubeconfig to use [default: as kubectl, or else the pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Kubeconfig {
    pub async fn load(&self) -> Result<kube::Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let loading = async {
            anyhow::Ok(match (&self.kubeconfig, &self.context) {
                (None, None) => kube::Config::infer().await?,
                (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
                (Some(path), _) => {
                    let file = kube::config::Kubeconfig::read_from(path)?;
                    kube::Config::from_custom_kubeconfig(file, &options).await?
                }
            })
        };
        loading.await.map_err(|error| Error::Refused(format!("no cluster to use: {error}")))
    }
}

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The lock's namespace [default: the kubeconfig's; none with a backend's URL]
    #[arg(short = 'n', short_alias = 'N', long, value_parser = namespace)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}

impl ClusterArgs {
    /// Its default namespace is the chosen one.
    pub async fn config(&self) -> Result<kube::Config> {
        let mut config = self.kubeconfig.load().await?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Ok(config)
    }

    /// Its default namespace is the chosen one.
    pub async fn client(&self) -> anyhow::Result<kube::Client> {
        Ok(crate::store::kubernetes::client(self.config().await?)?)
    }
}

/// Reads a namespace, which goes into keys and into the paths of requests.
pub fn namespace(typed: &str) -> Result<String, &'static str> {
    let name = typed.trim().to_ascii_lowercase();
    let is_label = (1..=63).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.trim_matches('-') == name;
    is_label.then_some(name).ok_or("a namespace has 1 to 63 letters, digits and inner hyphens")
}

/// The DistributedLock with this name in the client's namespace.
pub async fn find_lock(client: &kube::Client, name: &str) -> Result<DistributedLock> {
    // The name goes into the path of a request.
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let api = kube::Api::default_namespaced(client.clone());
    let found = if is_name { api.get_opt(name).await.map_err(explain)? } else { None };
    found.ok_or_else(|| {
        let namespace = client.default_namespace();
        Error::Refused(format!(
            "there is no DistributedLock \"{name}\" in namespace {namespace}; for a key in a backend, give --backend"
        ))
    })
}

/// The API server's own words, without the structure around them.
pub fn explain(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => Error::Refused(status.message.trim().to_owned()),
        error => Error::Unreachable(format!("{:#}", anyhow::Error::from(error))),
    }
}
