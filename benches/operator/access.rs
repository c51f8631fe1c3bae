//! An operator with a lock on each backend, and what a client needs to reach it.

use std::ffi::OsString;

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Cluster, Operator, Replica, Store};

pub struct Access {
    pub operator: Operator,
    pub replica: Replica,
    files: TempDir,
}

impl Access {
    pub async fn start(flags: &[&str]) -> Self {
        let operator = Operator::install(&Cluster::shared().await).await;
        let (namespace, replica) = (operator.namespace(), operator.start_with(None, flags).await);
        let files = TempDir::new().unwrap();
        let secret = namespace.api::<Secret>().get("dlock-tls").await.unwrap();
        std::fs::write(files.path().join("ca.crt"), &secret.data.unwrap()["ca.crt"].0).unwrap();
        let token = namespace.token("default", Some("dlock"), None).await;
        std::fs::write(files.path().join("token"), token).unwrap();
        Self { operator, replica, files }
    }

    /// Makes a lock, and gives its name once it is ready.
    pub async fn lock(&self, store: Store, lease: &str) -> String {
        let name = format!("{store:?}-{lease}").to_lowercase();
        let mut spec = json!({"leaseDuration": lease});
        if store != Store::Kubernetes {
            spec["backendRef"] = json!({"name": self.operator.backend(store).await});
        }
        self.operator.apply_lock(&name, spec).await;
        let wait = ["wait", "--for=condition=Ready", &format!("dlock/{name}")];
        self.operator.namespace().kubectl(&wait, "").await.unwrap();
        name
    }

    pub fn ca(&self) -> Vec<u8> {
        std::fs::read(self.files.path().join("ca.crt")).unwrap()
    }

    pub fn variables(&self) -> Vec<(String, OsString)> {
        vec![
            ("DLOCK_SERVER".into(), self.replica.url().into()),
            ("DLOCK_TOKEN_FILE".into(), self.files.path().join("token").into()),
            ("DLOCK_CA_FILE".into(), self.files.path().join("ca.crt").into()),
        ]
    }
}
