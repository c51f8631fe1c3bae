//! A private primary and its replica.

use tokio::process::Command;

use crate::database::{sql, try_sql};
use crate::process::PATIENCE;
use crate::support::{Kind, Proxy, Server, env, eventually, unique};

pub struct Pair {
    pub primary: Server,
    pub replica: Server,
    /// Replication goes through it.
    pub link: Proxy,
    kind: Kind,
}

impl Pair {
    pub async fn start(kind: Kind) -> Self {
        let options: &[&str] = match kind {
            Kind::Mariadb => &["--log-bin=binlog", "--sync-binlog=1"],
            Kind::Mysql => &["--plugin-load-add=semisync_source.so;semisync_replica.so"],
            _ => &[],
        };
        let mut replica = Server::new(kind);
        replica.set_options(options);
        if kind != Kind::Postgres {
            replica.launch();
        }
        let primary = Server::start(kind, options).await;
        let mut pair = Self { link: Proxy::start(primary.address()), primary, replica, kind };
        match kind {
            Kind::Postgres => pair.start_standby().await,
            _ => pair.start_replica().await,
        }
        pair.catch_up().await;
        pair
    }

    async fn start_standby(&mut self) {
        let backup = Command::new("pg_basebackup")
            .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"])
            .arg(format!("--dbname=postgres://dlock:dlock@{}", self.link.address()))
            .arg(format!("--pgdata={}/data", self.replica.directory().display()))
            .status();
        assert!(backup.await.unwrap().success());
        // Its clock is minutes ahead, which must not shorten a pause.
        self.replica.set_env("LD_PRELOAD", &env::libfaketime());
        self.replica.set_env("FAKETIME", "+5m");
        self.replica.set_env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        self.replica.restart().await;
    }

    async fn start_replica(&self) {
        self.replica.wait_ready().await;
        let port = self.link.port();
        let follow = match self.kind {
            Kind::Mysql => format!(
                "SET GLOBAL rpl_semi_sync_replica_enabled = ON; CHANGE REPLICATION SOURCE TO \
                 SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'dlock', \
                 SOURCE_PASSWORD = 'dlock', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
            ),
            _ => format!(
                "SET GLOBAL rpl_semi_sync_slave_enabled = ON; CHANGE MASTER TO \
                 MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'dlock', \
                 MASTER_PASSWORD = 'dlock', MASTER_USE_GTID = slave_pos"
            ),
        };
        sql(&self.replica.url(), &format!("{follow}; START REPLICA; SET GLOBAL read_only = ON"))
            .await;
    }

    /// Both servers, with the replica first.
    pub fn url(&self) -> String {
        let (primary, replica) = (self.primary.address(), self.replica.address());
        self.primary.url().replace(&primary.to_string(), &format!("{replica},{primary}"))
    }

    /// Waits until the replica has everything written so far.
    pub async fn catch_up(&self) {
        let table = unique("mark").replace('-', "_");
        sql(&self.primary.url(), &format!("CREATE TABLE {table} (id INTEGER)")).await;
        let (url, select) = (self.replica.url(), format!("SELECT * FROM {table}"));
        eventually("the replica to catch up", PATIENCE, async || try_sql(&url, &select).await)
            .await;
    }

    /// Makes every commit wait for the replica.
    pub async fn synchronise(&self) {
        let url = self.primary.url();
        if self.kind == Kind::Postgres {
            sql(&url, "ALTER SYSTEM SET synchronous_standby_names = '*'").await;
            // dlock must not depend on this default.
            sql(&url, "ALTER SYSTEM SET synchronous_commit = local").await;
            sql(&url, "SELECT pg_reload_conf()").await;
            let in_step = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'";
            return eventually("a synchronous standby", PATIENCE, async || {
                sql(&url, in_step).await == 1
            })
            .await;
        }
        let role = if self.kind == Kind::Mysql { "source" } else { "master" };
        let prefix = format!("SET GLOBAL rpl_semi_sync_{role}");
        sql(&url, &format!("{prefix}_timeout = 4294967295; {prefix}_enabled = ON")).await;
        // MariaDB decides whether a replica acknowledges when it connects.
        sql(&self.replica.url(), "STOP REPLICA; START REPLICA").await;
        self.catch_up().await;
    }

    pub async fn promote(&self) {
        let promote = match self.kind {
            Kind::Postgres => "SELECT pg_promote()",
            _ => "STOP REPLICA; SET GLOBAL read_only = OFF",
        };
        sql(&self.replica.url(), promote).await;
    }
}
