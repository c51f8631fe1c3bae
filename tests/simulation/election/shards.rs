//! What is particular to an election with shards: their keys, edits of their number, and how they
//! must be spread once the storm is over.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use tokio::time::sleep;

use super::api_server::Kind;
use super::operator::Replica;
use super::pods::Pod;
use super::witness::ShownInterval;
use super::{AT_ONCE, Cluster, FaultProfile, PODS, RECOVERY, faults};
use crate::history::Attempt;

/// How many shards a new lock has.
pub const SHARDS: u32 = 5;
/// The key of the shard that programs claim too. No edit removes it.
pub const FIRST_SHARD: &str = "team/web\u{1f}0";

/// The key under which the history has one shard of the lock with this key.
pub fn key_of(key: &str, shard: Option<u32>) -> String {
    shard.map_or_else(|| key.to_owned(), |shard| format!("{key}\u{1f}{shard}"))
}

impl Cluster {
    pub(super) fn edit_shards(&self, shards: u32) {
        self.world.tell(&format!("shards is edited to {shards}"));
        self.api.patch(Kind::Lock, "web", json!({"spec": {"shards": shards}}));
    }

    /// Whether every shard has a pod, and the shares of this many pods differ by at most one. Two
    /// objects that share the key do not even out their shares with each other.
    fn is_spread(&self, pods: usize, without: &str) -> bool {
        let (marked, mut shares) = (self.api.witness.marked(), BTreeMap::<_, usize>::new());
        marked.iter().for_each(|spell| *shares.entry(&*spell.uid).or_default() += 1);
        let even = marked.len() / pods..=marked.len().div_ceil(pods);
        let is_even = shares.len() == pods && shares.values().all(|share| even.contains(share));
        marked.len() == SHARDS as usize
            && !shares.contains_key(without)
            && (is_even || self.shares_key)
    }

    async fn spread(&self, pods: usize, without: &str) {
        self.api.until(Kind::Pod, || self.is_spread(pods, without).then_some(())).await;
    }

    /// Records a broken promise of stability if more than `moves` of these marks are gone.
    fn expect_moves(&self, what: &str, before: &[ShownInterval], moves: usize) {
        let after = self.api.witness.marked();
        let stays = |old: &ShownInterval| after.iter().any(|new| new.is_same_as(old));
        if before.iter().filter(|old| !stays(old)).count() > moves {
            let worker = format!("{what} moves at most {moves} shards");
            let attempt = Attempt { worker, calm: true, lost: true, ..Attempt::default() };
            self.history.lock().push(attempt);
        }
    }

    /// Once the shards have settled, the replicas are upgraded, a pod dies, and another joins.
    pub(super) async fn calm_with_shards(self: &Arc<Self>, replicas: &mut [Replica; 2]) {
        self.edit_shards(SHARDS);
        let settled = self.settled(async || self.spread(PODS, "").await);
        if !self.expect("the shards settle", RECOVERY, settled).await {
            return;
        }
        let before = self.api.witness.marked();
        if self.weather == FaultProfile::OneReplica {
            for replica in replicas {
                std::mem::replace(replica, Replica::start(self)).shutdown.cancel();
                sleep(faults::LONGEST_OUTAGE * 2).await;
            }
            self.expect_moves("an upgrade", &before, 0);
        }

        let dead = self.world.one_of(&before);
        let pod = self.pods.lock().iter().find(|pod| pod.is(dead)).cloned().unwrap();
        pod.report_last_exit();
        let spread = self.spread(PODS - 1, &dead.uid);
        self.expect("a dead pod's shards are spread", AT_ONCE, spread).await;
        if self.shares_key {
            return;
        }
        let orphaned = before.iter().filter(|spell| spell.uid == dead.uid).count();
        self.expect_moves("a death", &before, orphaned);

        let before = self.api.witness.marked();
        Pod::create(self, "web", "web-late");
        let limit = self.longest_lease() + AT_ONCE;
        self.expect("a new pod gets its share", limit, self.spread(PODS, "")).await;
        sleep(limit).await;
        self.expect_moves("a join", &before, SHARDS as usize / PODS);
    }
}
