//! A Helm release on a private API server, with the operator as a process on loopback.

use std::path::{Path, PathBuf};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::sandbox::Sandbox;
use crate::support::{Cluster, Namespace, Process, eventually, free_port, pods, unique};
use crate::tools::{chart, output, values_file};
use crate::{DLOCK, TIMEOUT};

pub struct Release {
    pub cluster: Cluster,
    /// The operator's.
    pub namespace: Namespace,
    pub metrics_port: u16,
    pub url: String,
    helm: &'static str,
    values: Value,
    helm_home: TempDir,
}

/// One pod of the Deployment, not yet started.
pub struct Replica {
    pub sandbox: Sandbox,
    pub kubeconfig: PathBuf,
}

impl Release {
    pub async fn install(helm: &'static str, values: Value) -> Self {
        let cluster = Cluster::private(&[]).await;
        let namespace = restricted_namespace(&cluster).await;
        let (port, metrics_port) = (free_port(), free_port());
        let url = format!("https://127.0.0.1:{port}");
        let release = Self {
            values: json!({
                "listen": {"address": "127.0.0.1", "port": port, "metricsPort": metrics_port},
                "externalUrl": url,
            }),
            helm_home: TempDir::new().unwrap(),
            cluster,
            namespace,
            metrics_port,
            url,
            helm,
        };
        release.apply("install", values).await;
        let established = ["wait", "--for=condition=Established", "--timeout=2m", "crd", "--all"];
        release.cluster.kubectl(&established, "").await.unwrap();
        release
    }

    /// Runs `helm install` or `helm upgrade`.
    pub async fn apply(&self, verb: &str, values: Value) {
        let outcome = self.try_apply(verb, &chart(), values).await;
        outcome.unwrap_or_else(|error| panic!("{} {verb}: {error}", self.helm));
    }

    pub async fn try_apply(
        &self,
        verb: &str,
        chart: &Path,
        mut values: Value,
    ) -> Result<(), String> {
        json_patch::merge(&mut values, &self.values);
        let values = values_file(&values);
        let mut helm = self.helm(verb);
        output(helm.arg(chart).arg("--values").arg(values.path())).await.map(drop)
    }

    pub async fn uninstall(&self) {
        output(&mut self.helm("uninstall")).await.unwrap();
    }

    fn helm(&self, verb: &str) -> Command {
        let mut helm = Command::new(self.helm);
        helm.args([verb, "dlock", "--namespace", self.namespace.name()]);
        helm.env("KUBECONFIG", self.cluster.kubeconfig()).env("HOME", self.helm_home.path());
        helm
    }

    /// Makes a pod from the Deployment's template, which proves that it passes Pod Security.
    pub async fn replica(&self) -> Replica {
        let deployment = self.namespace.api::<Deployment>().get("dlock").await.unwrap();
        let template = deployment.spec.unwrap().template;
        let mut metadata = template.metadata.unwrap();
        metadata.name = Some(unique("dlock"));
        let pod = Pod { metadata, spec: template.spec, status: None };
        let pod = pods::create(&self.namespace, &pod).await;
        let account = pod.spec.as_ref().unwrap().service_account_name.as_ref().unwrap();
        Replica {
            kubeconfig: self.namespace.kubeconfig_for(account, None).await,
            sandbox: Sandbox::prepare(&self.namespace, &pod).await,
        }
    }

    pub async fn start_operator(&self) -> Process {
        let replica = self.replica().await;
        let mut command = replica.sandbox.command("operator", &[DLOCK]);
        command.env("KUBECONFIG", &replica.kubeconfig);
        self.start(command).await
    }

    /// Returns once the operator's readiness probe passes.
    pub async fn start(&self, command: std::process::Command) -> Process {
        let operator = Process::spawn("operator", command);
        let url = format!("http://127.0.0.1:{}/readyz", self.metrics_port);
        eventually("the operator to be ready", TIMEOUT, async || {
            assert_eq!(operator.exit_status(), None);
            http().get(&url).send().await?.error_for_status()
        })
        .await;
        operator
    }

    pub async fn ca_pem(&self) -> String {
        let template = "--output=go-template={{index .data \"ca.crt\" | base64decode}}";
        self.namespace.kubectl(&["get", "secret/dlock-tls", template], "").await.unwrap()
    }

    /// `dlock run ARGS` through the operator, as the namespace's default ServiceAccount.
    pub async fn dlock_run(&self, namespace: &Namespace, args: &[&str]) -> Result<String, String> {
        let files = TempDir::new().unwrap();
        let (token, ca) = (files.path().join("token"), files.path().join("ca.crt"));
        std::fs::write(&token, namespace.token("default", Some("dlock"), None).await).unwrap();
        std::fs::write(&ca, self.ca_pem().await).unwrap();
        let mut command = Command::new(DLOCK);
        command.env("DLOCK_SERVER", &self.url).env("DLOCK_TOKEN_FILE", token);
        output(command.env("DLOCK_CA_FILE", ca).arg("run").args(args)).await
    }
}

pub async fn restricted_namespace(cluster: &Cluster) -> Namespace {
    let namespace = cluster.namespace("restricted").await;
    let label = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&["label", "namespace", namespace.name(), label], "").await.unwrap();
    namespace
}

/// Applies a DistributedLock, and waits for a condition of it.
pub async fn lock(namespace: &Namespace, name: &str, spec: Value, condition: &str) {
    let lock = json!({
        "apiVersion": "dlock.dev/v1alpha1",
        "kind": "DistributedLock",
        "metadata": {"name": name},
        "spec": spec,
    });
    namespace.kubectl(&["apply", "-f", "-"], &lock.to_string()).await.unwrap();
    let condition = format!("--for=condition={condition}");
    namespace.kubectl(&["wait", &condition, "--timeout=2m", "dlock", name], "").await.unwrap();
}

pub fn http() -> reqwest::Client {
    crate::support::install_crypto_provider();
    reqwest::Client::builder().no_proxy().build().unwrap()
}
