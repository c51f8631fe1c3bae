use std::fs;
use std::path::PathBuf;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{self as core, Pod, ServiceAccount};
use kube::api::{ObjectMeta, PostParams};
use kube::config::Kubeconfig;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tempfile::TempDir;

use super::super::unique;
use super::{Cluster, kubectl};

/// One test's namespace. It is never deleted, since no controller would finish the job.
pub struct Namespace {
    name: String,
    client: Client,
    admin_kubeconfig: PathBuf,
    files: TempDir,
}

impl Namespace {
    pub(super) async fn create(cluster: &Cluster, name: String) -> Self {
        let object = core::Namespace { metadata: named(&name), ..Default::default() };
        Api::all(cluster.client())
            .create(&PostParams::default(), &object)
            .await
            .expect("create a namespace");
        let namespace = Self {
            name,
            client: cluster.client(),
            admin_kubeconfig: cluster.kubeconfig().to_owned(),
            files: TempDir::with_prefix("dlock-namespace-").expect("create a directory"),
        };
        namespace.create_service_account("default").await;
        namespace
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn api<K>(&self) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType: Default>,
    {
        Api::namespaced(self.client(), &self.name)
    }

    /// Runs kubectl in this namespace: standard output if it succeeds, and standard error if not.
    pub async fn kubectl(&self, args: &[&str], stdin: &str) -> Result<String, String> {
        let args = [&["--namespace", self.name()], args].concat();
        kubectl::run(&self.admin_kubeconfig, &args, stdin).await
    }

    pub async fn create_service_account(&self, name: &str) {
        let account = ServiceAccount { metadata: named(name), ..Default::default() };
        self.api().create(&PostParams::default(), &account).await.expect("create a ServiceAccount");
    }

    /// A token that lasts a day. With no audience, it is for the API server.
    pub async fn token(&self, account: &str, audience: Option<&str>, pod: Option<&Pod>) -> String {
        let bound_to = pod.map(|pod| {
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()})
        });
        let request = json!({"spec": {
            "audiences": audience.as_slice(),
            "boundObjectRef": bound_to,
            "expirationSeconds": 86_400,
        }});
        let answer: TokenRequest = self
            .api::<ServiceAccount>()
            .create_subresource("token", account, &PostParams::default(), &request)
            .await
            .expect("request a token");
        answer.status.expect("a granted token").token
    }

    /// Writes a kubeconfig that acts as `account` in this namespace.
    /// `server` replaces the API server's URL, to go through a proxy.
    pub async fn kubeconfig_for(&self, account: &str, server: Option<&str>) -> PathBuf {
        let admin = Kubeconfig::read_from(&self.admin_kubeconfig).expect("read the kubeconfig");
        let mut cluster = admin.clusters[0].cluster.clone().expect("a cluster");
        cluster.server = server.map(String::from).or(cluster.server);
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{
                "name": "test",
                "context": {"cluster": "test", "user": account, "namespace": self.name},
            }],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": account, "user": {"token": self.token(account, None, None).await}}],
        });
        let path = self.files.path().join(unique("kubeconfig"));
        fs::write(&path, kubeconfig.to_string()).expect("write the kubeconfig");
        path
    }
}

fn named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..Default::default() }
}
