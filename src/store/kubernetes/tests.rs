//! Tests against a fake API server, for behaviour that a real one cannot be made to show on cue.

use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::steps::KeySteps;
use super::*;
use crate::store::Action;

/// Refuses every request for a Lease, and answers `/readyz` with this status.
async fn refusing_server(readiness: u16) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let serve = move |mut stream: TcpStream| async move {
        let (requests, mut answers) = stream.split();
        let mut lines = BufReader::new(requests).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            let Some(path) = line.strip_prefix("GET ") else { continue };
            let code = if path.starts_with("/readyz") { readiness } else { 403 };
            let body = format!(r#"{{"status":"Failure","message":"not for you","code":{code}}}"#);
            let answer =
                format!("HTTP/1.1 {code} -\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            answers.write_all(answer.as_bytes()).await.unwrap();
        }
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

fn store_on(server: SocketAddr) -> Leases {
    let cluster = kube::Config::new(format!("http://{server}").parse().unwrap());
    let scope = Scope { default_namespace: "ns".into(), watch: Watch::AsUsed, upgrades: true };
    Leases::new(cluster, scope).unwrap()
}

#[tokio::test]
async fn a_refusal_is_final_unless_the_server_is_still_starting() {
    let (key, read) = (Key::new(None, "nightly", None).unwrap(), Action::Read(Read::ALL));
    for (readiness, is_final) in [(200, true), (401, true), (403, false), (500, false)] {
        let store = store_on(refusing_server(readiness).await);
        match (KeySteps::new(&store.shared, &key).take(&read).await, is_final) {
            (Err(Error::Refused(why)), true) | (Err(Error::Unreachable(why)), false) => {
                assert!(why.contains("not for you"), "{why}");
            }
            (outcome, _) => panic!("with /readyz at {readiness}: {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn a_quiet_connection_is_probed() {
    const PROBE_TIMER: &str = "02:";
    let server = refusing_server(200).await;
    let store = store_on(server);
    assert!(!store.shared.requests.connection.is_unready().await);
    let (sockets, port) =
        (std::fs::read_to_string("/proc/net/tcp").unwrap(), format!(":{:04X}", server.port()));
    let mut rows = sockets.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    assert!(rows.any(|row| row[2].ends_with(&port) && row[5].starts_with(PROBE_TIMER)));
}
