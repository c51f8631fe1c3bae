//! An installed operator, as an administrator and as a claimant see it.

use std::ops::Deref;
use std::time::Duration;

use dlock::api::condition::READY;
use dlock::api::{DistributedLock, LockBackend, LockBackendStatus};
use dlock::client::RemoteConfig;
use dlock::store::Config;
use dlock::{Client, Guard};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::Api;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Cluster, Kind, Operator, Replica, Server, eventually, unique};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Site {
    operator: Operator,
    /// A name for the test's `LockBackend`.
    pub backend: String,
    files: TempDir,
}

impl Deref for Site {
    type Target = Operator;

    fn deref(&self) -> &Operator {
        &self.operator
    }
}

impl Site {
    pub async fn new() -> Self {
        let operator = Operator::install(&Cluster::shared().await).await;
        Self { operator, backend: unique("backend"), files: TempDir::new().unwrap() }
    }

    pub async fn kubectl(&self, args: &[&str]) -> String {
        self.namespace().kubectl(args, "").await.unwrap()
    }

    pub async fn set_backend(&self, spec: Value) {
        self.apply_backend(&self.backend, spec).await;
    }

    /// A lock on the test's backend, to claim through the API.
    pub async fn set_lock(&self, name: &str, lease: &str) {
        let spec = json!({"backendRef": {"name": self.backend}, "leaseDuration": lease});
        self.apply_lock(name, spec).await;
    }

    pub async fn set_secret(&self, name: &str, values: Value) {
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values,
        });
        let apply = ["apply", "--server-side", "--validate=false", "-f", "-"];
        self.namespace().kubectl(&apply, &secret.to_string()).await.unwrap();
    }

    pub async fn get_backend(&self, name: &str) -> LockBackend {
        Api::all(self.namespace().client()).get(name).await.unwrap()
    }

    /// Waits until the backend's `Ready` condition gives this reason for its newest spec.
    pub async fn backend_says(&self, name: &str, reason: &str) -> LockBackendStatus {
        eventually(&format!("the backend to say {reason}"), PATIENCE, async || {
            let backend = self.get_backend(name).await;
            let status = backend.status.unwrap_or_default();
            let current = status.observed_generation == backend.metadata.generation;
            if current && ready(&status.conditions).is_some_and(|ready| ready.reason == reason) {
                Ok(status)
            } else {
                Err(Box::new(status))
            }
        })
        .await
    }

    /// Waits until the lock is not ready for this reason, or with none, until it is ready.
    pub async fn lock_says(&self, name: &str, reason: Option<&str>) -> String {
        eventually(&format!("the lock to say {reason:?}"), PATIENCE, async || {
            let lock = self.namespace().api::<DistributedLock>().get(name).await.unwrap();
            let conditions = lock.status.unwrap_or_default().conditions;
            let says = |ready: &&Condition| {
                (ready.status == "False").then_some(ready.reason.as_str()) == reason
            };
            ready(&conditions).filter(says).map(|ready| ready.message.clone()).ok_or(conditions)
        })
        .await
    }

    /// A client of this replica's claim API.
    pub async fn client(&self, replica: &Replica) -> Client {
        let tls = self.namespace().api::<Secret>().get("dlock-tls").await.unwrap();
        let token = self.namespace().token("default", Some("dlock"), None).await;
        let write = |content: &[u8]| {
            let path = self.files.path().join(unique("file"));
            std::fs::write(&path, content).unwrap();
            path
        };
        Client::remote(RemoteConfig {
            server: replica.url(),
            token_file: write(token.as_bytes()),
            ca_file: Some(write(&tls.data.unwrap()["ca.crt"].0)),
        })
        .unwrap()
    }
}

fn ready(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.type_ == READY)
}

/// Waits for the lock, through any error, as for an object that the operator has yet to see.
pub async fn acquire(client: &Client, lock: &str) -> Guard {
    eventually("the lock to be granted", PATIENCE, async || client.lock(lock).acquire().await).await
}

/// Fails if the lock is lost within `duration`.
pub async fn stays_held(guard: &Guard, duration: Duration) {
    if let Ok(cause) = tokio::time::timeout(duration, guard.lost()).await {
        panic!("{cause}");
    }
}

/// A private Redis that grants at once.
pub async fn redis() -> Server {
    let server = Server::start(Kind::Redis, &[]).await;
    let backend = dlock::engine::connect(&Config::new(server.url().parse().unwrap())).await;
    backend.unwrap().init().await.unwrap();
    server
}
