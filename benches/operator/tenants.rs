//! What one tenant notices while another is at every limit, and callers with no token flood the operator.
//!
//! All of it is on Leases, the slowest backend and the one whose claims the operator keeps in memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dlock::client::{Remote, RemoteConfig};
use dlock::{Client, Guard};
use futures::future::try_join_all;
use serde_json::json;
use tempfile::TempDir;

use super::load::{Limits, Load};
use super::locks;
use crate::memory::{megabytes, memory_limit_of_chart};
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, Namespace, Operator, Replica, eventually};

const MEASURE_FOR: Duration = Duration::from_secs(60);
const ACQUIRE_EVERY: Duration = Duration::from_millis(250);
/// How many locks of each kind the quiet tenant holds.
const HELD: usize = 5;
/// How many locks ask for a lease of their own.
const ODD_LEASES: usize = 500;
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(report: &mut Report) {
    // A small machine, or a debug build, can run it with a part of each limit.
    let divisor = std::env::var("BENCH_TENANT_DIVISOR").map_or(1, |n| n.parse().expect("a number"));
    let limits = Limits::defaults_divided_by(divisor);
    let cluster = Cluster::private(&[]).await;
    let mut operator = Operator::install(&cluster).await;
    operator.serve_all_namespaces();
    let flags = limits.flags();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    // The first replica reconciles, and takes all the load. The other adds its heartbeats.
    let replica = operator.start_with(None, &flags).await;
    let leads = async || replica.metric("dlock_leader").await == Some(1.0);
    eventually("the replica to reconcile", PATIENCE, leads).await;
    let _standby = operator.start_with(None, &flags).await;
    let ca = operator.ca().await;
    let quiet = QuietTenant::start(cluster.namespace("quiet").await, &replica, &ca).await;
    let guards = quiet.hold_claims().await;
    let before = locks::all_acquired(&quiet.namespace, 2 * HELD).await;

    let noisy = cluster.namespace("noisy").await;
    create_too_many_locks(&noisy, &limits, ODD_LEASES / divisor).await;
    eprintln!("with the locks: {:.0} MB", megabytes(replica.pid(), "VmRSS"));
    let token = noisy.token("default", Some("dlock"), None).await;
    let load = Load::start(&replica, &ca, noisy.name(), token, limits).await;
    eprintln!("with the claims and connections: {:.0} MB", megabytes(replica.pid(), "VmRSS"));
    let evictions = async || replica.metric("dlock_api_evictions_total").await.unwrap_or(0.0);
    let earlier = evictions().await;
    let (acquires, failures) = quiet.time_acquires().await;
    let evicted = evictions().await - earlier;
    assert!(evicted > 0.0, "the flood did not reach its limit");
    eprintln!("{evicted} anonymous connections were closed");
    drop(load);

    let after = locks::acquired(&quiet.namespace).await;
    let lost = before.iter().filter(|(name, grant)| after.get(*name) != Some(grant)).count()
        + guards.iter().filter(|guard| !guard.is_held()).count();
    let heading = match divisor {
        1 => "Beside a tenant at every limit, and a flood with no token".to_owned(),
        _ => format!("Beside a tenant at 1/{divisor} of every limit, and a flood with no token"),
    };
    for (what, figure, target) in [
        ("locks lost", lost as f64, Target::Figure(0.0)),
        ("acquires that failed", failures as f64, Target::Figure(0.0)),
        ("median acquire, in ms", acquires.median(), Target::None),
        ("slowest acquire, in ms", acquires.quantile(1.0), Target::Figure(1000.0)),
        (
            "the operator's peak memory, in MB",
            megabytes(replica.pid(), "VmHWM"),
            Target::Figure(memory_limit_of_chart()),
        ),
    ] {
        report
            .add(Row::new(&heading, what, Better::Lower, Samples(vec![figure])).aiming_at(target));
    }
}

/// Fills the limit on heartbeats with the shortest leases, and that on locks with elections.
async fn create_too_many_locks(namespace: &Namespace, limits: &Limits, odd_leases: usize) {
    locks::create(namespace, Load::LOCK, json!({"leaseDuration": "1h"})).await;
    // The elections take one heartbeat.
    let catalog = dlock::catalog::Limits::DEFAULT;
    let fitting = (catalog.heartbeats - 1) / catalog.weight(Duration::from_secs(1));
    let elected = limits.locks - 1 - fitting;
    locks::create_elected(namespace, elected, 1).await;
    locks::all_acquired(namespace, elected).await;
    let last = odd_leases.max(fitting);
    for n in 0..=last {
        let lease = format!("{}ms", 1000 + n);
        let spec = json!({"holder": "job", "holdFor": "forever", "leaseDuration": lease});
        locks::create(namespace, &format!("odd-{n}"), spec).await;
    }
    locks::create(namespace, "one-more", json!({})).await;
    wait_for_reason(namespace, &format!("odd-{last}"), "TooManyHeartbeats").await;
    wait_for_reason(namespace, "one-more", "TooManyLocks").await;
}

async fn wait_for_reason(namespace: &Namespace, lock: &str, reason: &str) {
    eventually(&format!("{lock} to show {reason}"), PATIENCE, async || {
        let lock = namespace.api::<dlock::api::DistributedLock>().get(lock).await.unwrap();
        lock.status.iter().flat_map(|status| &status.conditions).any(|it| it.reason == reason)
    })
    .await;
}

/// Uses elections, `holder` locks and the claim API, all with the default lease.
struct QuietTenant {
    namespace: Namespace,
    remote: RemoteConfig,
    _files: TempDir,
}

impl QuietTenant {
    async fn start(namespace: Namespace, replica: &Replica, ca: &str) -> Self {
        locks::create(&namespace, "jobs", json!({})).await;
        locks::create_elected(&namespace, HELD, 1).await;
        for n in 0..HELD {
            let spec = json!({"holder": "job", "holdFor": "forever"});
            locks::create(&namespace, &format!("deploy-{n}"), spec).await;
        }
        wait_for_reason(&namespace, "jobs", "Ready").await;
        let files = TempDir::new().unwrap();
        let (token_file, ca_file) = (files.path().join("token"), files.path().join("ca.crt"));
        std::fs::write(&token_file, namespace.token("default", Some("dlock"), None).await).unwrap();
        std::fs::write(&ca_file, ca).unwrap();
        let remote = RemoteConfig { server: replica.url(), token_file, ca_file: Some(ca_file) };
        Self { namespace, remote, _files: files }
    }

    /// Over a new connection, as a pod that has just started does.
    async fn acquire(&self, tag: String) -> dlock::Result<Guard> {
        let client = Client::new(Arc::new(Remote::new(self.remote.clone())?));
        let lock = client.in_namespace(self.namespace.name()).lock("jobs").tag(&tag);
        lock.acquire_within(PATIENCE).await
    }

    async fn hold_claims(&self) -> Vec<Guard> {
        try_join_all((0..HELD).map(|n| self.acquire(format!("held-{n}")))).await.unwrap()
    }

    /// How long each took, in ms, and how many failed.
    async fn time_acquires(&self) -> (Samples, usize) {
        let (mut times, mut failures, began) = (Samples::default(), 0, Instant::now());
        while began.elapsed() < MEASURE_FOR {
            let started = Instant::now();
            let acquired = self.acquire(format!("timed-{}", times.0.len())).await;
            times.0.push(started.elapsed().as_secs_f64() * 1000.0);
            if let Err(error) = async { acquired?.release().await }.await {
                eprintln!("the quiet tenant failed: {error}");
                failures += 1;
            }
            tokio::time::sleep(ACQUIRE_EVERY).await;
        }
        (times, failures)
    }
}
