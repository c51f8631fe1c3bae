use std::path::{Path, PathBuf};

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use super::super::{Kind, Server, env, install_crypto_provider, unique};
use super::{Namespace, kubectl};

/// An API server, seen as its administrator.
pub struct Cluster {
    kubeconfig: PathBuf,
    config: Config,
    client: Client,
    private: Option<ControlPlane>,
}

struct ControlPlane {
    api_server: Server,
    etcd: Option<Server>,
}

impl Cluster {
    /// The one that `make services-up` started.
    pub async fn shared() -> Self {
        Self::connect(env::kubeconfig(), None).await
    }

    /// A new, empty one that ends when it is dropped. `flags` go to kube-apiserver.
    pub async fn private(flags: &[&str]) -> Self {
        let etcd = Server::start(Kind::Etcd, &[]).await;
        let mut cluster = Self::private_on(&etcd.url(), flags).await;
        cluster.control_plane().etcd = Some(etcd);
        cluster
    }

    /// Like `private`, on an etcd that the caller runs.
    pub async fn private_on(etcd_urls: &str, flags: &[&str]) -> Self {
        let storage = format!("--etcd-servers={etcd_urls}");
        let flags = [&[storage.as_str()], flags].concat();
        let api_server = Server::start(Kind::KubeApiserver, &flags).await;
        let kubeconfig = api_server.directory().join("kubeconfig");
        Self::connect(kubeconfig, Some(ControlPlane { api_server, etcd: None })).await
    }

    async fn connect(kubeconfig: PathBuf, private: Option<ControlPlane>) -> Self {
        install_crypto_provider();
        let parsed = Kubeconfig::read_from(&kubeconfig).expect("read the kubeconfig");
        let config = Config::from_custom_kubeconfig(parsed, &KubeConfigOptions::default())
            .await
            .expect("a usable kubeconfig");
        let client = Client::try_from(config.clone()).expect("build a client");
        Self { kubeconfig, config, client, private }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn config(&self) -> Config {
        self.config.clone()
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub fn url(&self) -> String {
        self.config.cluster_url.to_string()
    }

    /// Creates a namespace with a unique name, and its `default` ServiceAccount.
    pub async fn namespace(&self, prefix: &str) -> Namespace {
        self.namespace_named(&unique(prefix)).await
    }

    /// Like `namespace`, for a name that must be the same in two clusters.
    pub async fn namespace_named(&self, name: &str) -> Namespace {
        Namespace::create(self, name.to_owned()).await
    }

    /// Standard output if kubectl succeeds, and standard error if not.
    pub async fn kubectl(&self, args: &[&str], stdin: &str) -> Result<String, String> {
        kubectl::run(&self.kubeconfig, args, stdin).await
    }

    pub fn api_server(&mut self) -> &mut Server {
        &mut self.control_plane().api_server
    }

    pub fn etcd(&mut self) -> &mut Server {
        self.control_plane().etcd.as_mut().expect("the cluster has its own etcd")
    }

    fn control_plane(&mut self) -> &mut ControlPlane {
        self.private.as_mut().expect("only a private cluster may be disturbed")
    }
}
