//! Ten thousand locks under one operator.

use std::time::{Duration, Instant};

use dlock::lock::Key;
use dlock::store::kubernetes::{Leases, Scope, Watch};
use dlock::store::{Backend, Config};
use futures::TryStreamExt;
use serde_json::json;

use super::audit::Audited;
use super::locks;
use crate::memory::{megabytes, memory_limit_of_chart};
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Operator, Replica, Store};

const LOCKS: usize = 10_000;
const HOLD: Duration = Duration::from_secs(60);

fn add(report: &mut Report, measure: &str, store: Store, figure: f64, limit: f64) {
    let row = Row::new(measure, crate::label(store), Better::Lower, Samples(vec![figure]));
    report.add(row.aiming_at(Target::Figure(limit)));
}

/// `holder` locks under one operator, spread over the four outside backends.
pub async fn holders(report: &mut Report) {
    const STORES: [Store; 4] = [Store::Postgres, Store::MySql, Store::Redis, Store::ZooKeeper];
    let audited = Audited::start().await;
    let operator = Operator::install(&audited.cluster).await;
    let (namespace, replica) = (operator.namespace(), operator.start().await);
    for store in STORES {
        let backend = operator.backend(store).await;
        let spec = json!({"backendRef": {"name": backend}, "holder": "job", "holdFor": "forever"});
        let create = async |name| {
            locks::create(namespace, &format!("{name}-{}", store as usize), spec.clone()).await;
        };
        locks::many(LOCKS / STORES.len(), create).await;
    }
    let before = locks::all_acquired(namespace, LOCKS).await;
    tokio::time::sleep(HOLD / 2).await;
    let requests = audited.requests(HOLD / 2).await.a_minute_by(&operator);
    let (after, prefix) = (locks::acquired(namespace).await, format!("{}/", namespace.name()));
    let mut kept = 0;
    for store in STORES {
        let config = Config::new(store.url().parse().unwrap());
        let backend = dlock::engine::connect(&config).await.unwrap();
        for (key, record) in backend.list(&prefix).try_collect::<Vec<_>>().await.unwrap() {
            let name = &key.name()[prefix.len()..];
            let token = record.unwrap().holders().first().and_then(|claim| claim.token());
            let is_same =
                |grant: &(u64, u64)| after.get(name) == Some(grant) && token == Some(grant.0);
            kept += usize::from(before.get(name).is_some_and(is_same));
        }
    }
    for (measure, figure, limit) in [
        ("how many were lost in a minute", (LOCKS - kept) as f64, 0.0),
        ("API requests a minute, in the second half of it", requests, 100.0),
        ("the operator's peak memory, in MB", megabytes(replica.pid(), "VmHWM"), 200.0),
    ] {
        let measure = format!("10,000 `holder` locks: {measure}");
        let row = Row::new(&measure, "four backends", Better::Lower, Samples(vec![figure]));
        report.add(row.aiming_at(Target::Figure(limit)));
    }
}

/// Elected locks on Leases, each with a pod, through a restart and the relist that follows.
pub async fn elected(report: &mut Report) {
    let mut audited = Audited::start().await;
    let operator = Operator::install(&audited.cluster).await;
    let (namespace, first) = (operator.namespace(), operator.start().await);
    locks::create_elected(namespace, LOCKS, 1).await;
    let before = locks::all_acquired(namespace, LOCKS).await;

    let flags: [&dyn AsRef<_>; _] =
        [&"-N", &namespace.name(), &"--kubeconfig", &audited.cluster.kubeconfig()];
    crate::status::time(report, &format!("{LOCKS} locks"), &flags).await;

    let scope =
        Scope { default_namespace: namespace.name().into(), watch: Watch::AsUsed, upgrades: true };
    let leases = std::sync::Arc::new(Leases::new(audited.cluster.config(), scope).unwrap());
    let backend = dlock::engine::Engine::start(leases, <dyn dlock::host::Host>::system(), false);
    let any =
        backend.inspect(&Key::new(Some(namespace.name()), "lock-0", None).unwrap()).await.unwrap();
    let heartbeat = any.claims[0].request.heartbeat.clone().unwrap().key;
    let beat = async || backend.inspect(&heartbeat).await.unwrap().claims[0].renewed_at;
    let peak = |replica: &Replica| megabytes(replica.pid(), "VmHWM");
    let first_peak = peak(&first);
    first.kill();
    let (last, restarted) = (beat().await, Instant::now());
    let second = operator.launch(None, &[]).await;
    while beat().await == last {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let store = Store::Kubernetes;
    add(
        report,
        "10,000 locks and pods: from a restart to all renewing, in s",
        store,
        restarted.elapsed().as_secs_f64(),
        5.0,
    );
    tokio::time::sleep(Duration::from_secs(20)).await;
    let after = locks::acquired(namespace).await;
    let lost = before.iter().filter(|(name, grant)| after.get(*name) != Some(grant)).count();
    add(report, "10,000 locks and pods: how many that restart lost", store, lost as f64, 0.0);

    // A restarted API server has no history, so watches that are behind must list again.
    audited.cluster.api_server().restart().await;
    tokio::time::sleep(Duration::from_secs(30)).await;
    add(
        report,
        "10,000 locks and pods: peak memory, through a relist, in MB",
        store,
        first_peak.max(peak(&second)),
        // Five times as many should fit in the chart's limit.
        (memory_limit_of_chart() / 5.0).floor(),
    );
}
