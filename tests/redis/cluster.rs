//! Redis Cluster: failover, and migration of dlock's slot.

use futures::TryStreamExt;
use futures::future::join_all;

use crate::rig::*;
use crate::support::{Server, free_port};

/// Three primaries, of which the first has dlock's slot, and that one's replica.
struct Nodes {
    servers: Vec<Server>,
    ids: Vec<String>,
    url: String,
}

impl Nodes {
    async fn start() -> Self {
        let bus_ports = [(); 4].map(|()| free_port().to_string());
        let node = async |bus_port: &String| {
            let options = "--cluster-enabled yes --cluster-node-timeout 3000 \
                           --cluster-replica-validity-factor 0 --cluster-port";
            start(&options.split(' ').chain([&**bus_port]).collect::<Vec<_>>()).await
        };
        let servers = join_all(bus_ports.iter().map(node)).await;
        let ids: Vec<String> = join_all(servers.iter().map(|node| ask(node, "CLUSTER MYID"))).await;
        for (index, slots) in ["2 16383", "0 0", "1 1"].iter().enumerate() {
            tell(&servers[index], &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await;
            tell(&servers[index], &format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        }
        for (index, (server, bus_port)) in servers.iter().zip(&bus_ports).enumerate() {
            for other in &servers[..index] {
                tell(other, &format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", server.port())).await;
            }
        }
        until_says(&servers[3], "CLUSTER NODES", &ids[0]).await;
        tell(&servers[3], &format!("CLUSTER REPLICATE {}", ids[0])).await;
        until_in_step(&servers[3], &servers[0]).await;
        for server in &servers {
            until_says(server, "CLUSTER NODES", &format!("slave {}", ids[0])).await;
            until_says(server, "CLUSTER INFO", "cluster_state:ok").await;
        }
        let url = format!("redis+cluster://{}", servers[1].address());
        Self { servers, ids, url }
    }
}

#[tokio::test]
async fn a_lagging_replica_replaces_a_dead_primary() {
    let mut nodes = Nodes::start().await;
    // Its only seed is about to die.
    let store = prepare(&format!("redis+cluster://{}", nodes.servers[0].address())).await;
    contend(&nodes.url).await;
    make_lag(&nodes.servers[3]).await;
    let old = hold(&nodes.url).await;
    nodes.servers[0].kill();
    succeed(&nodes.url, &old).await;
    written(&store, append("a")).await;

    let error = open(&nodes.servers[1].url()).health().await.unwrap_err();
    assert!(error.to_string().contains("redis+cluster://"), "{error}");
}

#[tokio::test]
async fn a_primary_confirms_nothing_without_the_word_of_another() {
    let mut nodes = Nodes::start().await;
    let store = prepare(&nodes.url).await;
    written(&store, append("a")).await;
    nodes.servers[1].kill();
    nodes.servers[2].kill();
    assert!(send(&store, read("a")).await.is_err());
    assert!(send(&store, append("b")).await.is_err());
    assert!(store.health().await.is_err());
}

#[tokio::test]
async fn entries_are_renewed_at_every_stage_of_a_slot_migration() {
    let Nodes { servers, ids, url } = Nodes::start().await;
    let store = prepare(&url).await;
    let slot: u16 = ask(&servers[0], "CLUSTER KEYSLOT dlock:store").await;
    written(&store, append("{a}")).await;
    let mut id = written(&store, append("{a}")).await;
    let stages = [
        (1, format!("CLUSTER SETSLOT {slot} IMPORTING {}", ids[0])),
        (0, format!("CLUSTER SETSLOT {slot} MIGRATING {}", ids[1])),
        (0, format!("MIGRATE 127.0.0.1 {} dlock:store 0 60000", servers[1].port())),
        (1, format!("CLUSTER SETSLOT {slot} NODE {}", ids[1])),
        (0, format!("CLUSTER SETSLOT {slot} NODE {}", ids[1])),
    ];
    for (stage, (node, command)) in stages.iter().enumerate() {
        tell(&servers[*node], command).await;
        // A try that fails may have written all the same, so let a read take the reconnection.
        for server in servers.iter().filter(|_| stage == 3) {
            until_says(server, "CLUSTER NODES", &format!(" 0 {slot}")).await;
        }
        assert_eq!(entries(&store, "{a}").await.len(), 2);
        let renewed = written(&store, update("{a}", &id)).await;
        assert!(renewed.version > id.version);
        id = renewed;
        written(&store, append(&format!("{{{stage}}}"))).await;
        assert_eq!(store.list("{").try_collect::<Vec<_>>().await.unwrap().len(), stage + 2);
    }
}
