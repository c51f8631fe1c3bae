//! One namespace with its operator, seen as a user sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dlock::api::{DistributedLock, DistributedLockStatus};
use dlock::engine::Engine;
use dlock::host::Host;
use dlock::store::kubernetes::{self, Scope, Watch};
use dlock::store::{Backend, Config};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::events::v1::Event;
use kube::api::{ObjectMeta, Patch};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::support::{Cluster, Namespace, Operator, Replica, Store, eventually, pods};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// For tests that wait a lease out. A busy machine must not make it lapse.
pub const SHORT_LEASE: Duration = Duration::from_secs(5);
pub const WEB: &[(&str, &str)] = &[("app", "web")];

pub struct Site {
    pub cluster: Cluster,
    pub operator: Operator,
    /// The LockBackend of the locks that are made here.
    pub backend: Option<String>,
    /// The built-in backend, as a program with a kubeconfig reaches it.
    pub leases: Arc<dyn Backend>,
}

/// A lock with this spec elects among the pods labelled [`WEB`].
pub fn election(lease: Duration) -> Value {
    let lease = format!("{}s", lease.as_secs());
    json!({"podSelector": {"matchLabels": {"app": "web"}}, "leaseDuration": lease})
}

/// The same, with a lease that only proof can beat within a test.
pub fn slow_election() -> Value {
    election(Duration::from_secs(30))
}

pub fn holder(name: &str) -> Value {
    json!({"key": "production", "holder": name, "holdFor": "30m"})
}

pub fn with(mut spec: Value, field: &str, value: impl Into<Value>) -> Value {
    spec[field] = value.into();
    spec
}

/// The pod's token for a lock, if it has the label. It must then have the other marks too.
pub fn token_on(pod: &Pod, lock: &str) -> Option<u64> {
    let held = format!("held.dlock.dev/{lock}");
    pod.labels().get(&held)?;
    pod.annotations().get(&format!("token.dlock.dev/{lock}")).map_or(Some(0), |token| {
        let mut conditions =
            pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        assert!(conditions.any(|c| c.type_ == held && c.status == "True"), "{pod:?}");
        token.parse().ok()
    })
}

/// The one of these that reconciles.
pub async fn leader(replicas: &[Replica]) -> usize {
    eventually("a replica to reconcile", PATIENCE, async || {
        for (index, replica) in replicas.iter().enumerate() {
            if replica.metric("dlock_leader").await == Some(1.0) {
                return Some(index);
            }
        }
        None
    })
    .await
}

impl Site {
    pub async fn new() -> Self {
        Self::on(Store::Kubernetes).await
    }

    pub async fn on(store: Store) -> Self {
        let mut site = Self::in_cluster(Cluster::shared().await).await;
        if store != Store::Kubernetes {
            site.backend = Some(site.operator.backend(store).await);
        }
        site
    }

    pub async fn in_cluster(cluster: Cluster) -> Self {
        let operator = Operator::install(&cluster).await;
        let default_namespace = operator.namespace().name().into();
        let scope = Scope { default_namespace, watch: Watch::AsUsed, upgrades: true };
        let store = Arc::new(kubernetes::Leases::new(cluster.config(), scope).unwrap());
        let leases = Arc::new(Engine::start(store, <dyn Host>::system(), false));
        Self { cluster, operator, backend: None, leases }
    }

    pub fn namespace(&self) -> &Namespace {
        self.operator.namespace()
    }

    fn locks(&self) -> Api<DistributedLock> {
        self.namespace().api()
    }

    pub async fn backend_of(&self, store: Store) -> Arc<dyn Backend> {
        match store {
            Store::Kubernetes => self.leases.clone(),
            _ => dlock::engine::connect(&Config::new(store.url().parse().unwrap())).await.unwrap(),
        }
    }

    pub fn key(&self, name: &str) -> dlock::lock::Key {
        dlock::lock::Key::new(Some(self.namespace().name()), name, None).unwrap()
    }

    pub async fn create(&self, name: &str, spec: Value) -> DistributedLock {
        self.create_annotated(name, spec, &[]).await
    }

    pub async fn create_annotated(
        &self,
        name: &str,
        mut spec: Value,
        annotations: &[(&str, &str)],
    ) -> DistributedLock {
        if let Some(backend) = &self.backend {
            spec["backendRef"] = json!({"name": backend});
        }
        let annotations = annotations.iter().map(|&(name, value)| (name.into(), value.into()));
        let metadata = ObjectMeta {
            name: Some(name.to_owned()),
            annotations: Some(annotations.collect()),
            ..Default::default()
        };
        let spec = serde_json::from_value(spec).unwrap();
        let lock = DistributedLock { metadata, spec, status: None };
        self.locks().create(&Default::default(), &lock).await.unwrap()
    }

    pub async fn edit(&self, name: &str, spec: Value) {
        let patch = Patch::Merge(json!({"spec": spec}));
        self.locks().patch(name, &Default::default(), &patch).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.locks().delete(name, &Default::default()).await.unwrap();
    }

    /// Starts pods labelled [`WEB`]. With names in rising order, the last is the best candidate.
    pub async fn start_pods(&self, names: &[&str]) {
        for name in names {
            pods::start(self.namespace(), name, WEB).await;
        }
    }

    pub async fn edit_pod(&self, name: &str, metadata: Value) {
        let patch = Patch::Merge(json!({"metadata": metadata}));
        self.namespace().api::<Pod>().patch(name, &Default::default(), &patch).await.unwrap();
    }

    pub async fn marked(&self, lock: &str) -> BTreeMap<String, u64> {
        let pods = self.namespace().api::<Pod>().list(&Default::default()).await.unwrap();
        pods.iter().filter_map(|pod| Some((pod.name_any(), token_on(pod, lock)?))).collect()
    }

    /// Waits until just these pods are marked, and returns the highest token among them.
    pub async fn wait_marked(&self, lock: &str, names: &[&str]) -> u64 {
        eventually(&format!("{lock} to mark {names:?}"), PATIENCE, async || {
            let marked = self.marked(lock).await;
            match marked.keys().eq(names) {
                true => Ok(marked.into_values().max().unwrap_or(0)),
                false => Err((marked, self.status(lock).await)),
            }
        })
        .await
    }

    pub async fn status(&self, lock: &str) -> DistributedLockStatus {
        self.locks().get_opt(lock).await.unwrap().and_then(|lock| lock.status).unwrap_or_default()
    }

    pub async fn wait_status(
        &self,
        lock: &str,
        what: &str,
        check: impl Fn(&DistributedLockStatus) -> bool,
    ) -> DistributedLockStatus {
        eventually(&format!("{lock} to show {what}"), PATIENCE, async || {
            let status = self.status(lock).await;
            if check(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    /// Waits for a condition with this reason, and with `text` in its message.
    pub async fn wait_reason(&self, lock: &str, reason: &str, text: &str) -> DistributedLockStatus {
        let has_it = |status: &DistributedLockStatus| {
            status.conditions.iter().any(|c| c.reason == reason && c.message.contains(text))
        };
        self.wait_status(lock, &format!("{reason}: {text}"), has_it).await
    }

    /// Waits until the object holds, and returns its token.
    pub async fn wait_acquired(&self, lock: &str) -> u64 {
        self.wait_reason(lock, "Acquired", "").await.fencing_token.expect("its own token")
    }

    pub async fn wait_event(&self, object: &str, reason: &str) -> String {
        eventually(&format!("the Event {reason} on {object}"), PATIENCE, async || {
            let events = self.namespace().api::<Event>().list(&Default::default()).await.unwrap();
            let is_it = |event: &Event| {
                event.reason.as_deref() == Some(reason)
                    && event.regarding.as_ref().is_some_and(|r| r.name.as_deref() == Some(object))
            };
            events.into_iter().find(is_it)?.note
        })
        .await
    }

    /// Runs `dlock` in this namespace: its exit status, and all that it printed.
    pub async fn dlock(&self, arguments: &[&str]) -> (i32, String) {
        let output = tokio::process::Command::new(env!("CARGO_BIN_EXE_dlock"))
            .args(arguments)
            .args(["--namespace", self.namespace().name()])
            .env("KUBECONFIG", self.cluster.kubeconfig())
            .output()
            .await
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }
}
