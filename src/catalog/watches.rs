//! Fills the catalog's caches from the API server.

use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};

use super::backend::BackendObject;
use super::{Catalog, LockName, LockObject};
use crate::api::DistributedLock;

impl Catalog {
    /// Returns once every cache is filled.
    pub(super) async fn start_watches(self: &Arc<Self>) {
        self.spawn_watch(self.clone().watch_locks());
        self.spawn_watch(self.clone().watch_namespaces());
        self.spawn_watch(self.clone().watch_backends());
        self.spawn_watch(self.clone().watch_secrets());
        self.locks.listed().await;
        self.namespaces.listed().await;
        self.backends.listed().await;
        self.secrets.listed().await;
    }

    fn spawn_watch(&self, watch: impl Future<Output = ()> + Send + 'static) {
        self.host.spawn(self.closing.clone().run_until_cancelled_owned(watch).map(drop).boxed());
    }

    async fn watch_locks(self: Arc<Self>) {
        let compact = |object: DeserializeGuard<DistributedLock>| {
            let lock = LockObject::from(object);
            (lock.name.clone(), lock)
        };
        let changed = |names: &[LockName]| self.rank_and_notify(names);
        self.locks.follow(self.served(), Config::default(), compact, changed).await;
    }

    /// Ranks these locks anew. Then tells subscribers of them, and of those that crossed a limit.
    fn rank_and_notify(&self, names: &[LockName]) {
        let mut ranking = self.ranking.write();
        let note = |name: &LockName| {
            let lock = self.lock(name);
            let backend = lock.as_ref().and_then(|lock| lock.backend_ref());
            let may_use =
                backend.is_none_or(|backend| self.admit(&name.namespace, backend).is_ok());
            ranking.note(name, lock.as_deref(), may_use)
        };
        let crossed: Vec<_> = names.iter().flat_map(note).collect();
        drop(ranking);
        self.subscribers.notify(names);
        self.subscribers.notify(&crossed);
    }

    async fn watch_namespaces(self: Arc<Self>) {
        let only = self.settings.watch_namespace.as_ref();
        let field_selector = only.map(|name| format!("metadata.name={name}"));
        let compact = |object: Namespace| (object.name_any(), object.labels().clone());
        let changed = |namespaces: &[String]| {
            let locks = namespaces.iter().flat_map(|namespace| self.locks_in(namespace));
            let locks = locks.filter(|lock| lock.backend_ref().is_some());
            self.rank_and_notify(&locks.map(|lock| lock.name.clone()).collect::<Vec<_>>());
        };
        let config = Config { field_selector, ..Config::default() };
        self.namespaces.follow(Api::all(self.client()), config, compact, changed).await;
    }

    async fn watch_backends(self: Arc<Self>) {
        let label_selector = self.settings.backend_selector.clone();
        let changed = |names: &[String]| {
            self.update_controllers();
            let is_affected =
                |lock: &LockObject| names.iter().any(|name| lock.backend_ref() == Some(name));
            self.rank_and_notify(&self.lock_names(is_affected));
            self.backends_changed.send_replace(());
        };
        let config = Config { label_selector, ..Config::default() };
        self.backends.follow(Api::all(self.client()), config, BackendObject::named, changed).await;
    }

    async fn watch_secrets(self: Arc<Self>) {
        let api = Api::namespaced(self.client(), &self.settings.namespace);
        // Helm stores whole releases in Secrets, which would only take up memory here.
        let config = Config::default().fields("type!=helm.sh/release.v1");
        let compact = |secret: Secret| {
            let name = secret.name_any();
            (name, secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect())
        };
        self.secrets.follow(api, config, compact, |_| self.update_controllers()).await;
    }
}
