//! How quickly the operator moves a lock, as a watch sees it.

use std::time::{Duration, Instant};

use dlock::api::DistributedLock;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::json;
use tokio::time::sleep;

use super::locks;
use crate::memory::megabytes;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, Namespace, Operator, Store, pods};

const FAILOVERS: usize = 11;
/// Status is coalesced for a lock that changes hands more often than this.
const BETWEEN: Duration = Duration::from_millis(1100);

pub async fn run(report: &mut Report) {
    let operator = Operator::install(&Cluster::shared().await).await;
    let replicas = [operator.start().await, operator.start().await];
    sleep(Duration::from_secs(15)).await;
    let resident =
        Samples(replicas.iter().map(|replica| megabytes(replica.pid(), "VmRSS")).collect());
    report.add(
        Row::new(
            "Resident memory of an idle operator, in MB",
            "each replica",
            Better::Lower,
            resident,
        )
        .aiming_at(Target::Figure(25.0)),
    );

    for store in Store::ALL {
        let backend = match store {
            Store::Kubernetes => json!(null),
            _ => json!({"name": operator.backend(store).await}),
        };
        let name = format!("{store:?}").to_lowercase();
        let (elected, queued) = tokio::join!(elect(operator.namespace(), &name, &backend), async {
            sleep(BETWEEN / 2).await;
            queue(operator.namespace(), &name, &backend).await
        });
        for (measure, samples) in [
            ("From a pod's status \"terminated\" to its successor marked, in ms", elected),
            ("From deleting a `holder` lock to the next `Acquired`, in ms", queued),
        ] {
            report.add(
                Row::new(measure, crate::label(store), Better::Lower, samples)
                    .aiming_at(Target::Figure(100.0)),
            );
        }
    }
}

async fn elect(namespace: &Namespace, name: &str, backend: &serde_json::Value) -> Samples {
    for index in 0..=FAILOVERS {
        pods::start(namespace, &format!("{name}-{index}"), &[("app", name)]).await;
    }
    locks::create(
        namespace,
        name,
        json!({"backendRef": backend, "podSelector": {"matchLabels": {"app": name}}}),
    )
    .await;
    let marked = watcher::Config::default().labels(&format!("held.dlock.dev/{name}"));
    let mut leaders = watcher(namespace.api::<Pod>(), marked).applied_objects().boxed();
    let (mut samples, mut leader) =
        (Samples::default(), leaders.try_next().await.unwrap().unwrap().name_any());
    for _ in 0..FAILOVERS {
        sleep(BETWEEN).await;
        let ended = Instant::now();
        let successor = async {
            loop {
                let pod = leaders.try_next().await.unwrap().unwrap().name_any();
                if pod != leader {
                    return (pod, ended.elapsed());
                }
            }
        };
        let (_, (next, taken)) = tokio::join!(pods::terminate(namespace, &leader), successor);
        samples.0.push(taken.as_secs_f64() * 1000.0);
        leader = next;
    }
    samples
}

async fn queue(namespace: &Namespace, key: &str, backend: &serde_json::Value) -> Samples {
    let api = namespace.api::<DistributedLock>();
    let name = |index: usize| format!("{key}-job-{index}");
    let spec = json!({"backendRef": backend, "key": format!("{key}-jobs"), "holder": "job", "holdFor": "forever"});
    let mut changes = watcher(api.clone(), Default::default()).applied_objects().boxed();
    let mut acquired = async |name: String| {
        while !changes
            .try_next()
            .await
            .unwrap()
            .is_some_and(|lock| lock.name_any() == name && locks::is_acquired(&lock))
        {}
        Instant::now()
    };
    locks::create(namespace, &name(0), spec.clone()).await;
    acquired(name(0)).await;
    let mut samples = Samples::default();
    for index in 0..FAILOVERS {
        locks::create(namespace, &name(index + 1), spec.clone()).await;
        sleep(BETWEEN).await;
        let (deleted, holder, options) = (Instant::now(), name(index), Default::default());
        let (result, next) = tokio::join!(api.delete(&holder, &options), acquired(name(index + 1)));
        result.unwrap();
        samples.0.push((next - deleted).as_secs_f64() * 1000.0);
    }
    samples
}
