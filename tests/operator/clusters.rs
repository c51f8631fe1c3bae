//! Two clusters that share a lock through a backend.

use futures::future::join_all;
use serde_json::json;

use crate::site::{SHORT_LEASE, Site, election, with};
use crate::support::{Cluster, Store, unique};

#[tokio::test]
async fn another_cluster_takes_over_through_each_backend_when_the_operator_dies() {
    let mut east = Site::new().await;
    let mut west = Site::in_cluster(Cluster::private(&[]).await).await;
    let stores = [Store::Postgres, Store::MySql, Store::Redis, Store::ZooKeeper];
    let locks = stores.map(|store| unique(&format!("{store:?}").to_lowercase()));
    let mut replicas = Vec::new();
    for (site, name) in [(&mut east, "east"), (&mut west, "west")] {
        site.start_pods(&[name]).await;
        replicas.push(site.operator.start_with(None, &["--cluster-name", name]).await);
        for (store, lock) in stores.iter().zip(&locks) {
            site.operator
                .apply_backend(lock, json!({"url": store.url(), "keyScope": "Shared"}))
                .await;
            site.backend = Some(lock.clone());
            site.create(lock, with(election(SHORT_LEASE), "key", lock.as_str())).await;
            let reason = if name == "east" { "Acquired" } else { "Waiting" };
            site.wait_reason(lock, reason, "held by east in cluster east").await;
        }
    }
    let tokens = join_all(locks.iter().map(|lock| east.wait_marked(lock, &["east"]))).await;
    for lock in &locks {
        assert!(west.marked(lock).await.is_empty());
    }

    replicas[0].kill();
    for (lock, token) in locks.iter().zip(tokens) {
        assert!(west.wait_marked(lock, &["west"]).await > token);
    }
    let _back = east.operator.start().await;
    for lock in &locks {
        east.wait_reason(lock, "Waiting", "held by west in cluster west").await;
        east.wait_marked(lock, &[]).await;
    }
}
