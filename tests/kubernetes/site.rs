//! A namespace with one key, and stores that act as separate processes in it.

use std::sync::Arc;
use std::time::Duration;

use dlock::lock::{Claim, Key, Request, Result, StoredClaim, WallTime};
use dlock::store::kubernetes::{Leases, Scope, Watch};
use dlock::store::{
    Action, Change, Content, Entry, EntryId, Notify, Outcome, Read, Step, Store, Value,
};
use futures::TryStreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, Patch};
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;

use crate::support::{Cluster, Namespace, Proxy, eventually};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Site {
    pub cluster: Cluster,
    pub namespace: Namespace,
    pub key: Key,
    /// It has only the verbs that the manual asks for.
    user: kube::Config,
}

impl Site {
    pub async fn new() -> Self {
        let cluster = Cluster::shared().await;
        let namespace = cluster.namespace("leases").await;
        for command in [
            "create role locks --resource=leases --verb=get,list,watch,create,patch,delete".into(),
            format!(
                "create rolebinding locks --role=locks --serviceaccount={}:default",
                namespace.name()
            ),
        ] {
            namespace.kubectl(&command.split(' ').collect::<Vec<_>>(), "").await.unwrap();
        }
        let file = Kubeconfig::read_from(namespace.kubeconfig_for("default", None).await).unwrap();
        let user = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let key = Key::new(Some(namespace.name()), "nightly", None).unwrap();
        let site = Self { cluster, namespace, key, user: user.unwrap() };
        let process = site.process();
        eventually("the role to count", PATIENCE, async || process.try_read(Read::ALL).await).await;
        site
    }

    pub fn process(&self) -> Process {
        self.process_with(Watch::AsUsed, true, None)
    }

    /// A process that keeps the namespace's Leases in memory, as the operator does.
    pub fn operator(&self) -> Process {
        self.process_with(Watch::Namespace(self.namespace.name().into()), true, None)
    }

    pub fn process_behind_proxy(&self) -> (Process, Proxy) {
        let (proxy, url) = Proxy::for_url(&self.cluster.url());
        (self.process_with(Watch::AsUsed, true, Some(&url)), proxy)
    }

    pub fn process_with(&self, watch: Watch, upgrades: bool, url: Option<&str>) -> Process {
        let mut user = self.user.clone();
        user.cluster_url = url.map_or(user.cluster_url, |url| url.parse().unwrap());
        let scope = Scope { default_namespace: self.namespace.name().into(), watch, upgrades };
        let (store, changes) = (Leases::new(user, scope).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let sink = changes.clone();
        store.report_to(Arc::new(move |change| sink.lock().push(change)));
        Process { store, key: self.key.clone(), changes }
    }

    pub fn leases(&self) -> Api<Lease> {
        self.namespace.api()
    }

    pub async fn all_leases(&self) -> Vec<Lease> {
        self.leases().list(&Default::default()).await.unwrap().items
    }

    /// The only name by which the first release knows the key.
    pub fn main_name(&self) -> String {
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, self.key.as_stored().as_bytes());
        let digest = u128::from_be_bytes(*digest.as_ref().first_chunk().unwrap());
        format!("dlock-nightly-{digest:032x}")
    }

    pub async fn main_format(&self) -> Option<String> {
        let lease = self.leases().get_opt(&self.main_name()).await.unwrap()?;
        lease.metadata.labels?.remove("dlock.dev/format")
    }

    pub async fn edit(&self, name: &str, metadata: serde_json::Value) {
        let patch = Patch::Merge(serde_json::json!({ "metadata": metadata }));
        self.leases().patch(name, &Default::default(), &patch).await.unwrap();
    }
}

pub struct Process {
    pub store: Leases,
    pub key: Key,
    pub changes: Arc<Mutex<Vec<Change>>>,
}

impl Process {
    pub async fn step(&self, action: Action) -> Result<Outcome> {
        let step = Step { key: self.key.clone(), action, notify: Notify::No };
        self.store.exchange(0, &[step]).await?.outcomes.remove(0)
    }

    pub async fn write(&self, action: Action) -> (EntryId, Vec<Entry>) {
        let is_append = matches!(action, Action::Append { .. });
        match self.step(action).await {
            Ok(Outcome::Written(id, Some(ahead))) if is_append => (id, ahead),
            Ok(Outcome::Written(id, None)) if !is_append => (id, Vec::new()),
            other => panic!("{other:?}"),
        }
    }

    pub async fn append(&self, holder: &str) -> EntryId {
        self.write(append(holder)).await.0
    }

    pub async fn renew(&self, id: &EntryId, holder: &str) -> EntryId {
        self.write(Action::Update(id.clone(), value(holder))).await.0
    }

    pub async fn remove(&self, id: &EntryId) {
        assert_eq!(self.step(Action::Remove(id.clone())).await, Ok(Outcome::Removed));
    }

    pub async fn try_read(&self, read: Read) -> Result<Vec<Entry>> {
        match self.step(Action::Read(read)).await? {
            Outcome::Read(entries) => Ok(entries),
            other => panic!("{other:?}"),
        }
    }

    pub async fn read(&self, read: Read) -> Vec<Entry> {
        self.try_read(read).await.unwrap()
    }

    pub async fn list(&self) -> Vec<(Key, Result<Vec<Entry>>)> {
        self.store.list(self.key.as_stored()).try_collect().await.unwrap()
    }

    pub async fn hears(&self, change: Change) {
        let what = format!("{change:?}");
        eventually(&what, PATIENCE, async || self.changes.lock().contains(&change)).await;
    }
}

/// The same bytes every time.
pub fn value(holder: &str) -> Value {
    let request = Arc::new(Request::new(holder, holder, Duration::from_secs(15)));
    let renewed_at = WallTime::from(jiff::Timestamp::UNIX_EPOCH);
    Value::new(&StoredClaim::from(Claim::new(request, renewed_at)))
}

pub fn append(holder: &str) -> Action {
    Action::Append { value: value(holder), ahead_after: Some(0) }
}

pub fn claim(entry: &Entry) -> Claim {
    let Ok(Content::Claim(bytes)) = &entry.content else { panic!("{entry:?}") };
    StoredClaim::decode(bytes).unwrap().claim
}

pub fn holders(entries: &[Entry]) -> Vec<String> {
    entries.iter().map(|entry| claim(entry).request.holder.to_string()).collect()
}
