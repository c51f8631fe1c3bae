//! Three private ZooKeeper or etcd servers that elect a leader.

use std::time::Duration;

use futures::future::join_all;
use itertools::Itertools;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Kind, Server, eventually, free_port};

const PATIENCE: Duration = Duration::from_secs(90);
const ANSWER_TIME: Duration = Duration::from_secs(2);

pub struct Ensemble {
    pub members: Vec<Server>,
}

impl Ensemble {
    pub async fn start(kind: Kind, variables: &[(&'static str, String)]) -> Self {
        let launch = |options: Vec<String>| {
            let mut server = Server::new(kind);
            server.set_options(&options);
            server.set_env(variables.to_vec());
            server.launch();
            server
        };
        let options = if kind == Kind::Etcd { etcd_options() } else { zookeeper_options() };
        let ensemble = Self { members: options.map(launch).into() };
        ensemble.wait_ready().await;
        ensemble
    }

    pub async fn wait_ready(&self) {
        join_all(self.members.iter().map(Server::wait_ready)).await;
    }

    /// The leader's index among the members.
    pub async fn leader(&self) -> usize {
        let find = async || join_all(self.members.iter().map(leads)).await.iter().position(|l| *l);
        eventually("a leader", PATIENCE, find).await
    }
}

fn zookeeper_options() -> [Vec<String>; 3] {
    let peers =
        [1, 2, 3].map(|id| format!("server.{id}=127.0.0.1:{}:{}", free_port(), free_port()));
    [1, 2, 3].map(|id| [&peers[..], &[format!("myid={id}")]].concat())
}

fn etcd_options() -> [Vec<String>; 3] {
    let peers = [1, 2, 3].map(|id| (id, format!("http://127.0.0.1:{}", free_port())));
    let cluster = peers.iter().map(|(id, url)| format!("{id}={url}")).join(",");
    peers.map(|(id, url)| {
        vec![
            format!("--name={id}"),
            format!("--listen-peer-urls={url}"),
            format!("--initial-advertise-peer-urls={url}"),
            format!("--initial-cluster={cluster}"),
            "--heartbeat-interval=100".into(),
            "--election-timeout=700".into(),
            // Only processes crash here, and the machine keeps what they wrote.
            "--unsafe-no-fsync".into(),
        ]
    })
}

async fn leads(server: &Server) -> bool {
    let (question, sign) = match server.kind() {
        Kind::Etcd => ("GET /metrics HTTP/1.0\r\n\r\n", "\netcd_server_is_leader 1"),
        _ => ("srvr", "Mode: leader"),
    };
    let mut answer = String::new();
    let asking = async {
        let mut stream = TcpStream::connect(server.address()).await?;
        stream.write_all(question.as_bytes()).await?;
        stream.read_to_string(&mut answer).await
    };
    let _ = timeout(ANSWER_TIME, asking).await;
    answer.contains(sign)
}
