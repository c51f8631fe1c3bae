//! Where a client takes its locks: on a backend, or through the operator.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Cluster, Operator, Process, Proxy, Replica, Store, env, unique};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// What a claim names. The options are those that the `DistributedLock` sets through the operator.
pub struct Lock {
    pub name: String,
    pub options: Vec<String>,
}

/// One program's way to the locks.
pub struct Access {
    /// The backend's, unless the program goes through the operator.
    pub url: Option<String>,
    pub variables: Vec<(&'static str, String)>,
    /// Every path that it has. Through the operator there are two, as to two replicas.
    pub paths: Vec<Proxy>,
}

impl Access {
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.iter().cloned());
        command
    }
}

pub struct Site {
    store: Store,
    service: Option<Service>,
    /// On Kubernetes, its namespace and its ServiceAccount are used even if no replica runs.
    operator: Option<Operator>,
}

struct Service {
    replica: Replica,
    backend: String,
    files: TempDir,
}

impl Site {
    pub async fn on_backend(store: Store) -> Self {
        let operator = match store {
            Store::Kubernetes => Some(Operator::install(&Cluster::shared().await).await),
            _ => None,
        };
        Self { store, service: None, operator }
    }

    pub async fn through_operator() -> Self {
        let (store, operator) =
            (Store::Postgres, Operator::install(&Cluster::shared().await).await);
        let (backend, replica) = (operator.backend(store).await, operator.start().await);
        let files = TempDir::new().unwrap();
        let token = operator.namespace().token("default", Some("dlock"), None).await;
        fs::write(files.path().join("token"), token).unwrap();
        fs::write(files.path().join("ca.crt"), operator.ca().await).unwrap();
        Self { store, service: Some(Service { replica, backend, files }), operator: Some(operator) }
    }

    pub fn is_through_operator(&self) -> bool {
        self.service.is_some()
    }

    fn operator(&self) -> &Operator {
        self.operator.as_ref().expect("an operator")
    }

    pub async fn lock(&self, lease: Duration, permits: u32) -> Lock {
        let (name, lease) = (unique("client"), lease.as_millis());
        if self.is_through_operator() {
            let spec = json!({"leaseDuration": format!("{lease}ms"), "permits": permits});
            return self.apply_lock(name, spec).await;
        }
        Lock { name, options: vec![format!("lease={lease}"), format!("permits={permits}")] }
    }

    /// Makes a `DistributedLock` on the operator's backend.
    pub async fn apply_lock(&self, name: String, mut spec: Value) -> Lock {
        spec["backendRef"] = json!({"name": self.service.as_ref().expect("a replica").backend});
        self.operator().apply_lock(&name, spec).await;
        let wait = ["wait", "--for=condition=Ready", &format!("dlock/{name}")];
        self.operator().namespace().kubectl(&wait, "").await.unwrap();
        Lock { name, options: Vec::new() }
    }

    pub async fn access(&self) -> Access {
        if let Some(Service { replica, files, .. }) = &self.service {
            let paths = [(); 2].map(|()| Proxy::start(replica.address()));
            let servers = paths.each_ref().map(|path| format!("https://{}", path.address()));
            let file = |name| files.path().join(name).display().to_string();
            let variables = vec![
                ("DLOCK_SERVER", servers.join(",")),
                ("DLOCK_TOKEN_FILE", file("token")),
                ("DLOCK_CA_FILE", file("ca.crt")),
            ];
            return Access { url: None, variables, paths: paths.into() };
        }
        if self.store == Store::Kubernetes {
            let path = self.operator().proxy();
            let server = format!("https://{}", path.address());
            let kubeconfig =
                self.operator().namespace().kubeconfig_for("dlock", Some(&server)).await;
            let variables = vec![("KUBECONFIG", kubeconfig.display().to_string())];
            return Access { url: Some(self.store.url()), variables, paths: vec![path] };
        }
        let (path, url) = Proxy::for_url(&self.store.url());
        Access { url: Some(url), variables: Vec::new(), paths: vec![path] }
    }

    /// The variables with which a program finds the same keys on the backend itself.
    pub fn backend_variables(&self) -> Vec<(&'static str, String)> {
        let mut variables = vec![("DLOCK_BACKEND", self.store.url())];
        let namespace = self.operator.as_ref().map(|operator| operator.namespace().name());
        variables.extend(namespace.map(|name| ("DLOCK_NAMESPACE", name.into())));
        variables
    }

    /// Starts `dlock` on the backend itself.
    pub fn spawn_dlock(&self, arguments: &[&str]) -> Process {
        let mut command = Command::new(env::dlock_binary());
        command.args(arguments).envs(self.backend_variables());
        Process::spawn("dlock", command)
    }

    /// The fencing tokens that the backend has for the holders of one tag.
    pub async fn holders_tokens(&self, lock: &Lock, tag: &str) -> Vec<u64> {
        let process = self.spawn_dlock(&["status", &lock.name, "-o", "json"]);
        assert!(process.wait(PATIENCE).await.success(), "{}", process.stderr());
        let status: Value = serde_json::from_str(&process.stdout()).unwrap();
        let mut rows = status["locks"].as_array().expect("locks").iter();
        let row = rows.find(|row| row["tag"] == tag).expect("the tag is in use");
        let holders = row["holders"].as_array().expect("holders");
        holders.iter().map(|holder| holder["fencingToken"].as_u64().expect("a token")).collect()
    }

    /// Runs `dlock` to its end, and gives its exit status.
    pub async fn dlock(&self, arguments: &[&str]) -> Option<i32> {
        let process = self.spawn_dlock(arguments);
        let status = process.wait(PATIENCE).await;
        eprint!("{}", process.stderr());
        status.code()
    }
}
