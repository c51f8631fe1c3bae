//! The pods to elect among, with their kubelets. Each works for as long as the contract lets it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::api_server::Kind;
use super::shards::key_of;
use super::witness::ShownInterval;
use super::{Cluster, WEB, WEB_AT_WORK};
use crate::history::{Attempt, Work};

/// A part of a wait that surely ends before the operator's faster clock has counted all of it.
const NEARLY_ALL: u64 = 98;

/// One life of a pod's name.
pub struct Pod {
    cluster: Arc<Cluster>,
    name: String,
    uid: String,
    born: Duration,
    /// When its container ran.
    runs: Mutex<Vec<Range<Duration>>>,
    terminating_since: Mutex<Option<Duration>>,
}

fn ready(ready: bool) -> Value {
    json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}])
}

/// Keeps a pod of this name, and has things happen to it while the storm lasts.
pub async fn keep(cluster: Arc<Cluster>, app: &str, index: usize) {
    let name = format!("{app}-{index}");
    let (world, mut pod) = (&cluster.world, Pod::create(&cluster, app, &name));
    while cluster.wait_in_the_storm(10..300).await {
        match world.pick(0..5) {
            0 | 1 => pod.crash_and_restart().await,
            2 => {
                pod.fail_readiness();
                sleep(world.part_of(cluster.lease, 0..150)).await;
                pod.report(json!({"conditions": ready(true)}));
            }
            deletion => {
                if deletion == 3 {
                    pod.shut_down().await
                } else {
                    pod.force_delete()
                }
                sleep(world.part_of(cluster.lease, 0..30)).await;
                pod = Pod::create(&cluster, app, &name);
            }
        }
    }
}

impl Pod {
    pub fn create(cluster: &Arc<Cluster>, app: &str, name: &str) -> Arc<Self> {
        let priority = u8::from(cluster.world.percent(20)).to_string();
        let object = json!({
            "metadata": {"labels": {"app": app}, "annotations": {"dlock.dev/priority": priority}},
            "spec": {"containers": [{"name": "app"}]},
            "status": {
                "conditions": ready(true),
                "containerStatuses": [{"name": "app", "state": {"running": {}}}],
            },
        });
        let born = cluster.world.now();
        let pod = Arc::new(Self {
            cluster: cluster.clone(),
            name: name.to_owned(),
            uid: cluster.api.create(Kind::Pod, name, object),
            born,
            runs: Vec::from_iter([born..Duration::MAX]).into(),
            terminating_since: None.into(),
        });
        cluster.pods.lock().push(pod.clone());
        pod
    }

    pub fn is(&self, spell: &ShownInterval) -> bool {
        self.uid == spell.uid
    }

    fn report(&self, status: Value) {
        self.cluster.api.patch(Kind::Pod, &self.name, json!({"status": status}));
    }

    fn gives_cause(&self, what: &str) {
        let now = self.cluster.world.now();
        self.cluster.api.witness.note_cause(Some(&self.name), now..now);
        self.cluster.world.tell(&format!("{} {what}", self.name));
    }

    fn stop_in(&self, time: Duration) {
        let mut runs = self.runs.lock();
        let run = runs.last_mut().unwrap();
        run.end = run.end.min(self.cluster.world.now() + time);
    }

    pub fn fail_readiness(&self) {
        self.gives_cause("is not ready");
        self.report(json!({"conditions": ready(false)}));
    }

    pub fn report_last_exit(&self) {
        self.report_exit("Failed");
    }

    fn report_exit(&self, phase: &str) {
        self.stop_in(Duration::ZERO);
        self.gives_cause("is reported to have stopped");
        let container = json!({"name": "app", "state": {"terminated": {"reason": "Error"}}});
        self.report(
            json!({"phase": phase, "conditions": ready(false), "containerStatuses": [container]}),
        );
    }

    async fn crash_and_restart(&self) {
        let world = &self.cluster.world;
        self.stop_in(Duration::ZERO);
        sleep(Duration::from_millis(world.pick(400..1000))).await;
        self.report_exit("Running");
        sleep(world.part_of(self.cluster.lease, 0..100)).await;
        self.runs.lock().push(world.now()..Duration::MAX);
        let container = json!({
            "name": "app",
            "restartCount": self.runs.lock().len() - 1,
            "state": {"running": {}},
            "lastState": {"terminated": {"reason": "Error"}},
        });
        self.report(json!({"conditions": ready(true), "containerStatuses": [container]}));
    }

    async fn shut_down(&self) {
        let (world, api) = (&self.cluster.world, &self.cluster.api);
        let grace = world.pick(1..3 * self.cluster.lease.as_secs());
        self.gives_cause(&format!("is deleted, with {grace}s of grace"));
        *self.terminating_since.lock() = Some(world.now());
        let deletion = json!({"metadata": {
            "deletionTimestamp": "2027-01-15T08:00:00Z",
            "deletionGracePeriodSeconds": grace,
        }});
        api.patch(Kind::Pod, &self.name, deletion);
        let takes = world.part_of(Duration::from_secs(grace), 0..NEARLY_ALL);
        self.stop_in(takes);
        if world.percent(25) {
            sleep(world.part_of(takes, 0..100)).await;
            return self.force_delete();
        }
        sleep(takes).await;
        self.report_last_exit();
        sleep(Duration::from_millis(world.pick(0..200))).await;
        api.delete(Kind::Pod, &self.name);
    }

    fn force_delete(&self) {
        self.gives_cause("is force-deleted");
        self.stop_in(self.reaction_time());
        self.cluster.api.delete(Kind::Pod, &self.name);
    }

    fn reaction_time(&self) -> Duration {
        self.cluster.lease * NEARLY_ALL as u32 / 100
    }

    /// A pod that loses its marks works on for nearly a lease, or to the end of its shutdown.
    fn stopped_work(&self, unmarked: Duration) -> Duration {
        let runs = self.runs.lock();
        // A container that restarts meanwhile may still find the old token file.
        let noticed = unmarked + self.reaction_time();
        let run_end = runs
            .iter()
            .rfind(|run| run.start < noticed)
            .map_or(unmarked, |run| run.end.max(unmarked));
        match *self.terminating_since.lock() {
            Some(since) if since <= unmarked => run_end,
            _ => run_end.min(noticed),
        }
    }

    pub fn history(&self) -> Vec<Attempt> {
        let mut spells = self.cluster.api.witness.spells_of(&self.uid);
        spells.sort_by_key(|spell| spell.shard);
        let by_shard = spells.chunk_by(|a, b| a.shard == b.shard);
        by_shard.flat_map(|spells| self.history_of(spells[0].shard, spells)).collect()
    }

    /// Its marks must exclude every holder of the key, and its work the other pods and the pipelines.
    fn history_of(&self, shard: Option<u32>, spells: &[ShownInterval]) -> Vec<Attempt> {
        let (witness, mut history) = (&self.cluster.api.witness, Vec::new());
        let mut attempt = Attempt {
            key: key_of(WEB, shard),
            worker: format!("{} ({})", self.name, self.uid),
            permits: self.cluster.permits as usize,
            asked: self.born,
            ..Attempt::default()
        };
        let is_wronged = |spell: &ShownInterval| {
            self.cluster.owes_availability() && witness.ended_without_cause(spell)
                || self.cluster.permits == 1 && witness.was_replaced_without_cause(spell)
        };
        // What happens to any pod can move a shard, so their stability is checked after the storm.
        if shard.is_none() && spells.iter().any(is_wronged) {
            history.push(Attempt { calm: true, lost: true, ..attempt.clone() });
        }
        // A pod that is marked again with the same token counts as holding in between too.
        let mut grants = spells.chunk_by(|a, b| a.token == b.token).peekable();
        while let Some(grant @ [first, ..]) = grants.next() {
            let last = grant.last().unwrap_or(first);
            let marked = Work { first_write: first.from, ..last.work() };
            let end = last.to.map_or(Duration::MAX, |unmarked| self.stopped_work(unmarked));
            // A pod that is given another slot may work on in the old one until it notices.
            let next = grants.peek().filter(|next| next[0].slot == first.slot);
            let last_write = next.map_or(end, |next| end.min(next[0].from));
            attempt.slot = first.slot;
            history.push(Attempt { work: Some(marked), ..attempt.clone() });
            let (key, work) = (key_of(WEB_AT_WORK, shard), Some(Work { last_write, ..marked }));
            history.push(Attempt { key, work, ..attempt.clone() });
            attempt.asked = first.from;
        }
        history
    }
}
