//! Ten thousand locks on each backend, held for five minutes.

use std::time::{Duration, Instant};

use dlock::lock::Key;
use dlock::store::kubernetes::{Leases, Scope, Watch};
use dlock::store::{Backend, Config};
use futures::TryStreamExt;
use futures::future::join_all;
use serde_json::json;

use super::audit::Audited;
use super::locks;
use crate::memory::megabytes;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Operator, Replica, Store};

const LOCKS: usize = 10_000;
const HOLD: Duration = Duration::from_secs(5 * 60);

fn add(report: &mut Report, measure: &str, store: Store, figure: f64, limit: f64) {
    let row = Row::new(measure, crate::label(store), Better::Lower, Samples(vec![figure]));
    report.add(row.aiming_at(Target::Figure(limit)));
}

/// `holder` locks on the four outside backends at once, each under its own operator.
pub async fn holders(report: &mut Report) {
    let audited = Audited::start().await;
    let fill = async |store: Store| {
        let operator = Operator::install(&audited.cluster).await;
        let replica = operator.start().await;
        let spec = json!({"backendRef": {"name": operator.backend(store).await}, "holder": "job", "holdFor": "forever"});
        locks::many(LOCKS, async |name| {
            locks::create(operator.namespace(), &name, spec.clone()).await
        })
        .await;
        let grants = locks::all_acquired(operator.namespace(), LOCKS).await;
        (store, operator, replica, grants)
    };
    let sites =
        join_all([Store::Postgres, Store::MySql, Store::Redis, Store::ZooKeeper].map(fill)).await;
    eprintln!("all are held");
    tokio::time::sleep(HOLD / 5).await;
    let requests = audited.requests(HOLD * 4 / 5).await;
    for (store, operator, replica, before) in sites {
        let after = locks::acquired(operator.namespace()).await;
        let backend =
            dlock::engine::connect(&Config::new(store.url().parse().unwrap())).await.unwrap();
        let prefix = format!("{}/", operator.namespace().name());
        let stored: Vec<_> = backend.list(&prefix).try_collect().await.unwrap();
        let kept = stored.iter().filter(|(key, record)| {
            let name = &key.name()[prefix.len()..];
            let token = record.as_ref().unwrap().holders().first().and_then(|claim| claim.token());
            before
                .get(name)
                .is_some_and(|grant| after.get(name) == Some(grant) && token == Some(grant.0))
        });
        add(
            report,
            "10,000 locks held for five minutes: how many were lost",
            store,
            (LOCKS - kept.count()) as f64,
            0.0,
        );
        add(
            report,
            "10,000 locks: API requests a minute, once settled",
            store,
            requests.a_minute_by(&operator),
            100.0,
        );
        add(
            report,
            "10,000 locks: the operator's peak memory, in MB",
            store,
            megabytes(replica.pid(), "VmHWM"),
            200.0,
        );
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
    tokio::time::sleep(Duration::from_secs(40)).await;
    add(
        report,
        "10,000 locks and pods: peak memory, through a relist, in MB",
        store,
        first_peak.max(peak(&second)),
        200.0,
    );
}
