//! A Redis primary that saves nothing, and two replicas, of which one must acknowledge each write.

use async_trait::async_trait;
use futures::future::join_all;

use super::{Servers, on_clock};
use crate::support::redis::{OPTIONS, ask, tell, until_in_step};
use crate::support::{Clock, Kind, Proxy, Server};

pub struct Redis {
    servers: [Server; 3],
    /// Each server replicates through its own.
    links: [Proxy; 3],
    primary: usize,
}

impl Redis {
    pub async fn start(clock: &Clock) -> Self {
        let mut servers = [(); 3].map(|()| on_clock(Kind::Redis, clock));
        servers.iter_mut().for_each(|server| server.set_options(&OPTIONS));
        join_all(servers.iter_mut().map(Server::restart)).await;
        let links = [(); 3].map(|()| Proxy::start(servers[0].address()));
        let redis = Self { servers, links, primary: 0 };
        for replica in [1, 2] {
            tell(&redis.servers[replica], &redis.follow_command(replica)).await;
        }
        redis.until_in_step().await;
        redis
    }

    /// The successor is 1 after the primary, and the former primary 2 after.
    fn after_primary(&self, steps: usize) -> usize {
        (self.primary + steps) % 3
    }

    fn follow_command(&self, replica: usize) -> String {
        format!("REPLICAOF 127.0.0.1 {}", self.links[replica].port())
    }

    async fn until_in_step(&self) {
        for steps in [1, 2] {
            until_in_step(&self.servers[self.after_primary(steps)], &self.servers[self.primary])
                .await;
        }
    }

    async fn promote(&mut self) {
        self.links.iter().for_each(Proxy::cut);
        self.primary = self.after_primary(1);
        let primary = &self.servers[self.primary];
        tell(primary, "REPLICAOF NO ONE").await;
        for link in &self.links {
            link.retarget(primary.address());
            link.heal();
        }
    }
}

#[async_trait(?Send)]
impl Servers for Redis {
    fn all(&self) -> Vec<&Server> {
        self.servers.iter().collect()
    }

    async fn primary(&self) -> usize {
        self.primary
    }

    fn crash(&mut self) {
        self.servers[self.primary].wipe();
    }

    async fn restart(&mut self) {
        self.servers[self.primary].set_options(&OPTIONS);
        self.servers[self.primary].restart().await;
        self.until_in_step().await;
    }

    async fn lag(&mut self) {
        self.links[self.after_primary(1)].cut();
    }

    async fn fail_over(&mut self) {
        self.crash();
        self.promote().await;
    }

    async fn depose(&mut self) {
        self.promote().await;
    }

    async fn rejoin(&mut self) {
        let former = self.after_primary(2);
        let follow = format!("--{}", self.follow_command(former));
        let server = &mut self.servers[former];
        server.wipe();
        server.set_options(&OPTIONS.into_iter().chain(follow.split(' ')).collect::<Vec<_>>());
        server.restart().await;
        self.until_in_step().await;
    }

    async fn time(&self) -> i64 {
        ask::<(i64, i64)>(&self.servers[self.primary], "TIME").await.0
    }
}
