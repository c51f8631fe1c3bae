//! Private Redis servers, as their administrator sees them.

use std::time::Duration;

use redis::{AsyncConnectionConfig, FromRedisValue};

use super::{Kind, Server, eventually};

const PATIENCE: Duration = Duration::from_secs(90);
/// For a server that saves only when told to, and feeds a new replica at once.
pub const OPTIONS: [&str; 4] = ["--save", "", "--repl-diskless-sync-delay", "0"];

pub async fn start(options: &[&str]) -> Server {
    Server::start(Kind::Redis, &[&OPTIONS, options].concat()).await
}

/// Runs a command whose words are separated by single spaces.
pub async fn ask<T: FromRedisValue>(server: &Server, command: &str) -> T {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = redis::Client::open(server.url()).unwrap();
    let mut connection =
        client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    let words: Vec<_> = command.split(' ').collect();
    let answer = redis::Cmd::new().arg(words).query_async(&mut connection).await;
    answer.unwrap_or_else(|error| panic!("{command}: {error}"))
}

pub async fn tell(server: &Server, command: &str) {
    ask(server, command).await
}

pub async fn until_says(server: &Server, command: &str, text: &str) {
    let says = async || ask::<String>(server, command).await.contains(text);
    eventually(&format!("{command} to show {text}"), PATIENCE, says).await;
}

pub async fn until_in_step(replica: &Server, primary: &Server) {
    until_says(replica, "INFO replication", "master_link_status:up").await;
    until_says(primary, "INFO replication", &format!("port={},state=online", replica.port())).await;
}
