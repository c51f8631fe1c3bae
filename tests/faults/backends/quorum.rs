//! ZooKeeper or etcd, which replace their leaders by themselves.

use std::time::Duration;

use async_trait::async_trait;
use zookeeper_client::{Acls, Client, CreateMode};

use super::Servers;
use crate::support::{Ensemble, Kind, Server, eventually};

const PATIENCE: Duration = Duration::from_secs(90);

pub struct Quorum {
    ensemble: Ensemble,
    /// The leader that is being replaced.
    former: usize,
    is_frozen: bool,
}

impl Quorum {
    pub async fn start(kind: Kind, variables: &[(&'static str, String)]) -> Self {
        Self { ensemble: Ensemble::start(kind, variables).await, former: 0, is_frozen: false }
    }

    fn laggard(&self) -> &Server {
        &self.ensemble.members[(self.former + 1) % 3]
    }
}

#[async_trait(?Send)]
impl Servers for Quorum {
    fn all(&self) -> Vec<&Server> {
        self.ensemble.members.iter().collect()
    }

    async fn primary(&self) -> usize {
        self.ensemble.leader().await
    }

    fn crash(&mut self) {
        self.ensemble.members.iter_mut().for_each(Server::kill);
    }

    async fn restart(&mut self) {
        self.ensemble.members.iter_mut().for_each(Server::launch);
        self.ensemble.wait_ready().await;
    }

    async fn lag(&mut self) {
        self.former = self.ensemble.leader().await;
        self.laggard().freeze();
    }

    async fn fail_over(&mut self) {
        self.ensemble.members[self.former].kill();
        self.laggard().thaw();
        self.ensemble.leader().await;
    }

    async fn depose(&mut self) {
        self.former = self.ensemble.leader().await;
        self.ensemble.members[self.former].freeze();
        self.is_frozen = true;
        self.ensemble.leader().await;
    }

    async fn rejoin(&mut self) {
        let former = &mut self.ensemble.members[self.former];
        if std::mem::take(&mut self.is_frozen) {
            former.thaw()
        } else {
            former.launch()
        }
        self.ensemble.wait_ready().await;
    }

    async fn time(&self) -> i64 {
        let address = self.ensemble.members[self.primary().await].address().to_string();
        let stamp = async || {
            let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
            Client::connect(&address).await?.create("/time", &[], &options).await
        };
        eventually("ZooKeeper's time", PATIENCE, stamp).await.0.ctime / 1000
    }
}
