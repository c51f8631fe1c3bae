//! Failover by Sentinel.

use std::collections::HashMap;

use dlock::Error;
use futures::future::join_all;

use crate::rig::*;
use crate::support::{Kind, Server, eventually};

struct Watched {
    primary: Server,
    replica: Server,
    sentinels: Vec<Server>,
    /// It names one Sentinel, so the others have to be discovered.
    url: String,
}

impl Watched {
    async fn start() -> Self {
        let sentinels = join_all([(); 3].map(|()| Server::start(Kind::Redis, &["--sentinel"])));
        let (primary, replica, sentinels) = tokio::join!(start(&[]), start(&[]), sentinels);
        replicate(&replica, &primary).await;
        for sentinel in &sentinels {
            tell(sentinel, &format!("SENTINEL MONITOR main 127.0.0.1 {} 2", primary.port())).await;
            tell(sentinel, "SENTINEL SET main down-after-milliseconds 3000 failover-timeout 5000")
                .await;
        }
        for sentinel in &sentinels {
            until_says(sentinel, "INFO sentinel", "slaves=1,sentinels=3").await;
        }
        let url = format!("redis+sentinel://{}/main", sentinels[0].address());
        Self { primary, replica, sentinels, url }
    }

    async fn until_promoted(&self) {
        for sentinel in &self.sentinels {
            until_says(sentinel, "INFO sentinel", &self.replica.address().to_string()).await;
        }
    }

    async fn replica_has_the_lock(&self) -> bool {
        ask(&self.replica, "HEXISTS dlock:store k:job").await
    }
}

#[tokio::test]
async fn a_lagging_replica_replaces_a_dead_primary() {
    let mut set = Watched::start().await;
    let storage_id = health(&prepare(&set.url).await).await.storage_id;
    contend(&set.url).await;
    make_lag(&set.replica).await;
    let old = hold(&set.url).await;
    assert!(!set.replica_has_the_lock().await);
    set.primary.kill();
    succeed(&set.url, &old).await;
    assert_eq!(health(&open(&set.url)).await.storage_id, storage_id);
}

#[tokio::test]
async fn a_lagging_replica_replaces_a_primary_that_the_holder_still_reaches() {
    let set = Watched::start().await;
    let stranded = prepare(&set.url).await;
    // The Sentinels can never demote it, as if they were cut off from it.
    tell(&set.primary, "ACL SETUSER default -slaveof -replicaof -client|kill").await;
    make_lag(&set.replica).await;
    let old = hold(&set.url).await;
    written(&stranded, append("a")).await;
    assert!(!set.replica_has_the_lock().await);

    let eligible = async || {
        let replicas: Vec<HashMap<String, String>> =
            ask(&set.sentinels[1], "SENTINEL REPLICAS main").await;
        replicas[0]["flags"] == "slave" && !replicas[0]["runid"].is_empty()
    };
    eventually("the Sentinel to know the replica", PATIENCE, eligible).await;
    tell(&set.sentinels[1], "SENTINEL FAILOVER main").await;
    succeed(&set.url, &old).await;
    set.until_promoted().await;
    let error = send(&stranded, read("a")).await.unwrap_err();
    assert!(error.to_string().contains("primary has changed"), "{error}");
    until_says(&set.primary, "INFO replication", "role:master").await;
}

#[tokio::test]
async fn a_majority_of_the_sentinels_is_needed_and_enough() {
    let mut set = Watched::start().await;
    let store = prepare(&set.url).await;
    set.replica.kill();
    set.sentinels[0].kill();
    written(&store, append("a")).await;
    set.sentinels[1].kill();
    assert!(send(&store, append("b")).await.is_err());
    let error = store.health().await.unwrap_err();
    assert!(error.to_string().contains("1 of 3 Sentinels"), "{error}");
}

#[tokio::test]
async fn sentinels_have_their_own_password_or_the_primarys() {
    let primary = start(&["--requirepass", "data"]).await;
    for (password, option) in [("own", "?sentinel_password=own"), ("data", "")] {
        let port = primary.port();
        let options = format!(
            "--requirepass {password} --sentinel monitor main 127.0.0.1 {port} 1 \
             --sentinel auth-pass main data"
        );
        let sentinel = Server::start(Kind::Redis, &options.split(' ').collect::<Vec<_>>()).await;
        let url = |rest: &str| format!("redis+sentinel://:data@{}/{rest}", sentinel.address());
        written(&prepare(&url(&format!("main/2{option}"))).await, append(password)).await;
        for (rest, fault) in
            [(&*format!("other{option}"), "\"other\""), ("main?sentinel_password=x", "password")]
        {
            let error = open(&url(rest)).health().await.unwrap_err();
            assert!(matches!(&error, Error::Refused(why) if why.contains(fault)), "{error:?}");
        }
    }
}
