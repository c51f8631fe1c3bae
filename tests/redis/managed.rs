//! Managed services and look-alikes, imitated by a proxy in front of real servers.

use std::net::SocketAddr;

use dlock::Error;
use futures::StreamExt;
use redis::{Cmd, ValueCodec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::codec::FramedRead;
use tokio_util::task::AbortOnDropHandle;

use crate::rig::*;
use crate::support::{Server, eventually};

/// Under this name, only the proxy can call INFO. dlock's scripts cannot.
const HIDE_INFO: [&str; 3] = ["--rename-command", "INFO", "HIDDEN"];
/// The proxy shows one run id for whichever server is behind it.
const OWN_RUN_ID: &str = "(info:gsub('run_id:%x+', 'run_id:abc'))";

/// It keeps its clients' connections open when it moves to another server.
struct Front {
    url: String,
    target: watch::Sender<SocketAddr>,
    _task: AbortOnDropHandle<()>,
}

impl Front {
    /// `answer` is a Lua expression for the answer to INFO, in which `info` is the true one.
    async fn start(server: &Server, answer: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (target, targets) = watch::channel(server.address());
        let script = format!("local info = redis.call('HIDDEN', unpack(ARGV)) return {answer}");
        let serve = async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, targets.clone(), script.clone()));
            }
        };
        Self { url, target, _task: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }
}

async fn relay(
    mut client: TcpStream,
    targets: watch::Receiver<SocketAddr>,
    info_script: String,
) -> Option<()> {
    let (from_client, mut to_client) = client.split();
    let mut requests = FramedRead::new(from_client, ValueCodec::default());
    let mut target = *targets.borrow();
    let (mut server, mut answers) = (TcpStream::connect(target).await.ok()?, vec![0; 1 << 16]);
    loop {
        tokio::select! {
            request = requests.next() => {
                let mut words: Vec<Vec<u8>> = redis::from_redis_value(request?.ok()?).ok()?;
                if words[0] == b"INFO" {
                    words.splice(..1, ["EVAL", &info_script, "0"].map(Vec::from));
                }
                if target != *targets.borrow() {
                    target = *targets.borrow();
                    server = TcpStream::connect(target).await.ok()?;
                }
                let mut command = Cmd::new();
                words.iter().for_each(|word| _ = command.arg(&word[..]));
                server.write_all(&command.get_packed_command()).await.ok()?;
            }
            read = server.read(&mut answers) => {
                let length = read.ok().filter(|length| *length > 0)?;
                to_client.write_all(&answers[..length]).await.ok()?;
            }
        }
    }
}

#[tokio::test]
async fn locks_work_without_the_commands_that_elasticache_restricts() {
    let restricted =
        "BGREWRITEAOF BGSAVE CONFIG DEBUG MIGRATE REPLICAOF SAVE SLAVEOF SHUTDOWN SYNC";
    let options = restricted.split(' ').flat_map(|name| ["--rename-command", name, ""]);
    let (primary, replica) = (start(&options.collect::<Vec<_>>()).await, start(&[]).await);
    replicate(&replica, &primary).await;
    prepare(&primary.url()).await;
    contend(&primary.url()).await;
}

#[tokio::test]
async fn without_info_in_scripts_locks_work_and_a_hidden_failover_is_noticed() {
    let (primary, replica) = tokio::join!(start(&HIDE_INFO), start(&HIDE_INFO));
    tell(&replica, &format!("REPLICAOF 127.0.0.1 {}", primary.port())).await;
    until_says(&primary, "HIDDEN replication", "state=online").await;
    let front = Front::start(&primary, OWN_RUN_ID).await;
    let store = prepare(&front.url).await;
    contend(&front.url).await;
    let held = written(&store, append("a")).await;
    let before = epoch(&store).await;
    assert_eq!(before.paused_for, None);

    // The promoted server has the same stamp, so only INFO can tell.
    tell(&replica, "REPLICAOF NO ONE").await;
    front.target.send_replace(replica.address());
    let after = epoch(&store).await;
    assert!(after.start > held.position && after.paused_for.is_some(), "{after:?}");
    written(&store, update("a", &held)).await;
}

#[tokio::test]
async fn without_info_in_scripts_a_hidden_restart_from_a_snapshot_is_noticed() {
    let (server, mut restored) = tokio::join!(start(&HIDE_INFO), start(&HIDE_INFO));
    let front = Front::start(&server, OWN_RUN_ID).await;
    let store = prepare(&front.url).await;
    tell(&server, "SAVE").await;
    restored.restore(server.snapshot().await).await;
    assert!(ask::<bool>(&restored, "EXISTS dlock:store").await);
    let lost = written(&store, append("a")).await;

    front.target.send_replace(restored.address());
    let after = epoch(&store).await;
    assert!(after.start > lost.position && after.paused_for.is_some(), "{after:?}");
}

#[tokio::test]
async fn look_alikes_and_several_primaries_are_refused_by_name() {
    let without_time = [&HIDE_INFO[..], &["--rename-command", "TIME", ""]].concat();
    let (server, failing_scripts) = tokio::join!(start(&HIDE_INFO), start(&without_time));
    for (server, answer, cause) in [
        (&server, "ARGV[1] == 'crdt' and 'crdt_config_version:1' or info", "Active-Active"),
        (&server, "(info:gsub('role:master', 'role:active-replica'))", "KeyDB"),
        (&server, "info .. 'dragonfly_version:df-v1.30.0'", "Dragonfly"),
        (&server, "(info:gsub('master_replid:%x+', ''))", "could not notice a failover"),
        (&failing_scripts, "info .. 'garnet_version:1.0.60'", "Garnet"),
    ] {
        let front = Front::start(server, answer).await;
        let store = open(&front.url);
        let refused = async || match store.init().await {
            Err(Error::Unreachable(why)) => Err(why),
            Err(Error::Refused(why)) => Ok(why.to_string()),
            other => panic!("{cause} was not refused: {other:?}"),
        };
        let why = eventually("a refusal", PATIENCE, refused).await;
        assert!(why.contains(cause), "{why}");
        assert_eq!(ask::<u32>(server, "DBSIZE").await, 0);
    }
}
