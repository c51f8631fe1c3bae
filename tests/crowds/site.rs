//! One test's own corner of a backend.

use std::sync::Arc;
use std::time::Duration;

use dlock::engine::{connect, connect_to_cluster};
use dlock::store::{Backend, Config};
use dlock::{Client, Guard};
use tokio::time::timeout;

use crate::support::{Cluster, Proxy, Store, eventually, unique};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Site {
    pub store: Store,
    pub namespace: String,
    cluster: Option<kube::Config>,
}

impl Site {
    pub async fn new(store: Store) -> Self {
        let mut site = Self { store, namespace: unique("crowds"), cluster: None };
        if store == Store::Kubernetes {
            let cluster = Cluster::shared().await;
            site.namespace = cluster.namespace("crowds").await.name().to_owned();
            site.cluster = Some(cluster.config());
        }
        let backend = site.near().await;
        eventually("the backend to be prepared", PATIENCE, async || backend.init().await).await;
        site
    }

    /// A backend with connections of its own, as another process would have.
    pub async fn near(&self) -> Arc<dyn Backend> {
        self.at(&self.url()).await
    }

    /// Like `near`, with this round trip to the server for as long as the proxy lives.
    pub async fn far(&self, round_trip: Duration) -> (Arc<dyn Backend>, Proxy) {
        let (proxy, url) = Proxy::for_url(&self.url());
        proxy.set_distance(round_trip);
        (self.at(&url).await, proxy)
    }

    pub fn client(&self, backend: Arc<dyn Backend>) -> Client {
        Client::new(backend).in_namespace(&self.namespace)
    }

    pub fn url(&self) -> String {
        self.cluster.as_ref().map_or_else(|| self.store.url(), |c| c.cluster_url.to_string())
    }

    /// A backend with connections of its own to this URL, which may be a proxy's.
    pub async fn at(&self, url: &str) -> Arc<dyn Backend> {
        let Some(mut cluster) = self.cluster.clone() else {
            return connect(&Config::new(url.parse().unwrap())).await.unwrap();
        };
        cluster.cluster_url = url.parse().unwrap();
        connect_to_cluster(&Config::new(self.store.url().parse().unwrap()), cluster).unwrap()
    }
}

/// Holds for longer than `lease`, which takes renewals.
pub async fn outlast(guard: &Guard, lease: Duration) {
    if let Ok(cause) = timeout(lease * 11 / 10, guard.lost()).await {
        panic!("{} lost its lock: {cause}", guard.holder());
    }
    assert!(guard.is_held());
}
