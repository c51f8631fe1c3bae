//! A thousand shards over fifty pods: what they cost while idle, and how quickly those of a dead
//! pod are spread over the others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::audit::Audited;
use super::locks;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Operator, pods};

const SHARDS: usize = 1000;
const PODS: usize = 50;
const DEATHS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(300);

/// How many shards each pod is marked for, as a watch sees it.
struct Shares {
    changes: BoxStream<'static, watcher::Result<Pod>>,
    by_pod: BTreeMap<String, usize>,
}

impl Shares {
    /// Waits until just these pods hold all the shards, in shares that differ by at most one.
    async fn wait_even(&mut self, alive: &[String]) {
        let least = SHARDS / alive.len();
        loop {
            let shares = alive.iter().map(|pod| self.by_pod.get(pod).copied().unwrap_or(0));
            if shares.clone().sum::<usize>() == SHARDS
                && shares.clone().all(|share| (least..=least + 1).contains(&share))
            {
                return;
            }
            let change = timeout(PATIENCE, self.changes.try_next()).await;
            let pod = change.expect("the shards did not settle").unwrap().unwrap();
            let annotation = pod.annotations().get("shards.dlock.dev/work");
            let tokens: BTreeMap<u32, u64> =
                annotation.map(|text| serde_json::from_str(text).unwrap()).unwrap_or_default();
            self.by_pod.insert(pod.name_any(), tokens.len());
        }
    }
}

pub async fn run(report: &mut Report) {
    let audited = Audited::start().await;
    let operator = Operator::install(&audited.cluster).await;
    let (namespace, _replicas) =
        (operator.namespace(), [operator.start().await, operator.start().await]);
    let mut alive: Vec<_> = (0..PODS).map(|index| format!("worker-{index}")).collect();
    for pod in &alive {
        pods::start(namespace, pod, &[("app", "worker")]).await;
    }
    let changes = watcher(namespace.api::<Pod>(), Default::default()).applied_objects().boxed();
    let mut shares = Shares { changes, by_pod: BTreeMap::new() };
    let mut add = |measure: &str, samples, target| {
        let row = Row::new(measure, "1,000 shards over 50 pods", Better::Lower, Samples(samples));
        report.add(row.aiming_at(target));
    };

    let created = Instant::now();
    let spec = json!({"podSelector": {"matchLabels": {"app": "worker"}}, "shards": SHARDS});
    locks::create(namespace, "work", spec).await;
    shares.wait_even(&alive).await;
    let taken = vec![created.elapsed().as_secs_f64()];
    add("From creating a lock to all its shards marked, in s", taken, Target::None);

    // The last Events trail the marks that they tell of.
    sleep(Duration::from_secs(20)).await;
    let requests = audited.requests(Duration::from_secs(30)).await.a_minute_by(&operator);
    // This is also the target for idle elections, and far below one request for each shard.
    let target = Target::Figure(100.0);
    add("API requests a minute for idle shards, with two replicas", vec![requests], target);

    let mut taken = Vec::new();
    for _ in 0..DEATHS {
        let (dead, died) = (alive.remove(0), Instant::now());
        tokio::join!(pods::terminate(namespace, &dead), shares.wait_even(&alive));
        taken.push(died.elapsed().as_secs_f64());
        sleep(Duration::from_secs(2)).await;
    }
    add("From a pod's status \"terminated\" to even shares, in s", taken, Target::Figure(5.0));
}
