//! What goes wrong for the operator, and what administrators do meanwhile.

use std::time::Duration;

use dlock::Client;
use dlock::lock::Key;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::api_server::Kind;
use super::operator::Replica;
use super::shards::{SHARDS, key_of};
use super::{Cluster, DEPLOY, FaultProfile, WEB};
use crate::machine::Machine;
use crate::network::{self, PATHS, Path};
use crate::workers::lock_for;

/// Twice the reconciler's own lease, so that it is often deposed.
pub const LONGEST_OUTAGE: Duration = Duration::from_secs(8);
/// By then a replica that was away has its watches and heartbeats again.
const COMEBACK: Duration = Duration::from_secs(5);
/// An administrator's request has had its effect by then, whichever replica was away.
const LONGEST_REQUEST: Duration = Duration::from_secs(12);

/// Causes one fault, and returns when the weather allows the next.
pub async fn strike(cluster: &Cluster, replicas: &mut [Replica; 2]) {
    let (world, database) = (&cluster.world, &cluster.database);
    let index = world.pick(0..2) as usize;
    let span = world.part_of(LONGEST_OUTAGE, 5..100);
    let tell = |what: &str| world.tell(&format!("replica {index} {what}"));
    match (cluster.weather, world.pick(0..10)) {
        (FaultProfile::OneReplica, _) => {
            tell(&upset(cluster, &mut replicas[index], span));
            return sleep(span + COMEBACK).await;
        }
        (FaultProfile::Everything, 0 | 2 | 3) if cluster.shares_key => {
            outage(cluster, replicas).await
        }
        (FaultProfile::Everything, 0 | 1) => {
            for (index, replica) in replicas.iter_mut().enumerate() {
                world.tell(&format!("replica {index} {}", upset(cluster, replica, span)));
            }
        }
        (FaultProfile::Everything, 2..6) => tell(&upset(cluster, &mut replicas[index], span)),
        (FaultProfile::Backend, 0..4) => {
            tell(&network::cut_off(&replicas[index].machine, &[Path::Database], span));
        }
        (_, 6) => world.tell(&database.stall(span)),
        _ if database.forgets() => {
            cluster.api.witness.note_failover(world.now());
            world.tell(&database.fail_over(span));
        }
        _ => world.tell(&database.stall(span)),
    }
    sleep(world.part_of(cluster.lease, 0..200)).await;
}

/// Claims run out only when somebody else wants the key, so a program passes through meanwhile.
async fn outage(cluster: &Cluster, replicas: &mut [Replica; 2]) {
    cluster.world.tell("both replicas are down until their claims have run out");
    replicas.iter().for_each(|replica| replica.machine.kill());
    let machine = Machine::new(&cluster.world);
    let program = Client::on_host(cluster.database.engine(&machine, false), machine.host());
    let taking = lock_for(&program, cluster.contested_key())
        .lease(cluster.lease)
        .holder("a passer-by")
        .acquire();
    if let Ok(Ok(guard)) = timeout(LONGEST_OUTAGE * 2, taking).await {
        let _ = timeout(cluster.lease, guard.release()).await;
    }
    machine.kill();
    *replicas = [(); 2].map(|()| Replica::start(cluster));
}

fn upset(cluster: &Cluster, replica: &mut Replica, span: Duration) -> String {
    let (world, machine) = (&cluster.world, replica.machine.clone());
    match world.pick(0..10) {
        0 | 1 => {
            machine.freeze(span);
            format!("is frozen for {span:?}")
        }
        2..6 => {
            let paths = world.one_of(&[PATHS, PATHS, &[Path::ApiServer], &[Path::Database]]);
            network::cut_off(&machine, paths, span)
        }
        6 | 7 => {
            machine.kill();
            *replica = Replica::start(cluster);
            "is killed and replaced".into()
        }
        8 => {
            std::mem::replace(replica, Replica::start(cluster)).shutdown.cancel();
            "is upgraded".into()
        }
        _ => {
            machine.step_wall_clock();
            "has its wall clock stepped".into()
        }
    }
}

pub async fn administer(cluster: &Cluster) {
    let (world, api) = (&cluster.world, &cluster.api);
    let while_it_acts = world.now()..world.now() + LONGEST_REQUEST;
    // Nothing ties a pod to a key once both its lock and its claim are gone.
    let may_lose_track_of_pods = cluster.shares_key && cluster.weather == FaultProfile::Everything;
    match (world.pick(0..6), api.witness.marked().first()) {
        (0 | 1, _) if cluster.has_shards => {
            if !may_lose_track_of_pods {
                cluster.edit_shards(world.pick(1..u64::from(SHARDS) + 3) as u32);
            }
        }
        (0 | 1, Some(holder)) => {
            world.tell(&format!("{} is asked to hand over", holder.name));
            api.witness.note_cause(Some(&holder.name), world.now()..world.now());
            let annotations = json!({"dlock.dev/handover": holder.token.to_string()});
            let (election, _) = holder.name.split_once('-').expect("a pod's name");
            api.patch(Kind::Lock, election, json!({"metadata": {"annotations": annotations}}));
        }
        (2, _) => {
            let lease = *world.one_of(&[cluster.lease, cluster.longest_lease()]);
            world.tell(&format!("leaseDuration is edited to {lease:?}"));
            let spec = json!({"leaseDuration": format!("{}ms", lease.as_millis())});
            api.patch(Kind::Lock, "web", json!({"spec": spec}));
        }
        (3, _) => {
            world.tell("the election is deleted and made again");
            api.witness.note_cause(None, while_it_acts);
            api.delete(Kind::Lock, "web");
            if !may_lose_track_of_pods {
                sleep(world.part_of(cluster.lease, 0..50)).await;
            }
            cluster.create_election("web");
        }
        _ => {
            let shard = cluster.has_shards.then(|| world.pick(0..SHARDS.into()) as u32);
            let elected = key_of(WEB, shard);
            let key = Key::from_stored(if world.percent(50) { &elected } else { DEPLOY });
            let record = cluster.database.record(&key);
            let Some(holder) = record.holders().first().map(|c| &c.request.holder) else { return };
            world.tell(&format!("{holder} is revoked"));
            api.witness.note_cause(Some(holder), while_it_acts);
            let backend = cluster.database.engine(&Machine::new(world), false);
            let _ = backend.revoke(&key, holder, "simulated").await;
        }
    }
}
