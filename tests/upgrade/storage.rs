//! Storage that no other test uses, since an upgrade shuts the released binary out of it.

use std::process::Command;
use std::sync::Arc;

use dlock::lock::Key;
use dlock::store::{Backend, Config};
use url::Url;

use crate::support::{Cluster, Namespace, Process, Server, Store, redis, sql, unique};
use crate::{PATIENCE, Version};

pub struct Storage {
    pub store: Store,
    pub url: String,
    _server: Option<Server>,
}

impl Storage {
    /// On Kubernetes, it is the test's namespace that is private.
    pub async fn new(store: Store) -> Self {
        let (name, mut server) = (unique("upgrade").replace('-', "_"), None);
        let with_own_path = || {
            let mut url = Url::parse(&store.url()).unwrap();
            url.set_path(&name);
            url.to_string()
        };
        let url = match store {
            Store::Kubernetes => store.url(),
            Store::Redis => server.insert(redis::start(&[]).await).url(),
            Store::ZooKeeper => with_own_path(),
            Store::Postgres | Store::MySql => {
                sql(&store.url(), &format!("CREATE DATABASE {name}")).await;
                with_own_path()
            }
        };
        Self { store, url, _server: server }
    }

    /// Skips the pause before an empty Redis's first grant.
    pub async fn prepare(&self, version: Version) {
        if self.store == Store::Redis {
            let mut init = Command::new(version.binary());
            init.args(["init", "--backend", &self.url]);
            assert!(Process::spawn("dlock init", init).wait(PATIENCE).await.success());
        }
    }

    /// The start of a `dlock run` that goes straight to this storage.
    pub fn run(&self, version: Version, namespace: &Namespace) -> Command {
        let mut run = Command::new(version.binary());
        run.args(["run", "--backend", &self.url, "--namespace", namespace.name()]);
        run
    }

    pub async fn connect(&self, cluster: &Cluster) -> Arc<dyn Backend> {
        let config = Config::new(self.url.parse().unwrap());
        match self.store {
            Store::Kubernetes => dlock::engine::connect_to_cluster(&config, cluster.config()),
            _ => dlock::engine::connect(&config).await,
        }
        .unwrap()
    }
}

pub fn key(namespace: &Namespace, lock: &str) -> Key {
    Key::new(Some(namespace.name()), lock, None).unwrap()
}
