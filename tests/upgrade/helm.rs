//! `helm upgrade` from the released chart, while released commands use the operator.
//!
//! With no controller or kubelet, the test plays the Deployment and the Service.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use futures::future::join_all;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::Version::{New, Released};
use crate::journal::Journal;
use crate::locks::{Held, Locks};
use crate::replica::Replica;
use crate::service::Service;
use crate::storage::Storage;
use crate::support::env::repository_path;
use crate::support::{Cluster, Namespace, Process, Store, unique};
use crate::{PATIENCE, Version};

const RELEASED_COMMIT: &str = "8c7b6fb";
/// The default. By then every claim that the new replicas fail to renew has run out.
const LEASE: Duration = Duration::from_secs(15);
const QUEUE: [&str; 3] = ["holder", "z-next", "a-last"];

#[tokio::test]
async fn helm_upgrade_under_load_stops_no_holder_and_drops_no_waiter() {
    let release = Release::install().await;
    let released = join_all([(); 2].map(|()| release.start_replica(Released))).await;
    let namespaces = [release.cluster.namespace("a").await, release.cluster.namespace("b").await];
    let teams = [
        Team::start(&release, Locks { namespace: &namespaces[0], backend: None }).await,
        Team::start(&release, Locks { namespace: &namespaces[1], backend: Some("postgres") }).await,
    ];

    let is_over = CancellationToken::new();
    let upgrade = async {
        release.helm("upgrade", &repository_path("charts/dlock")).await;
        let new = release.roll_out(&released).await;
        sleep(LEASE).await;
        is_over.cancel();
        new
    };
    let callers = teams.iter().flat_map(|team| ["x", "y"].map(|name| team.call(name, &is_over)));
    let (_new, longest_runs) = tokio::join!(upgrade, join_all(callers));
    println!("the longest short command, two on Leases and two on PostgreSQL: {longest_runs:.1?}");
    for team in &teams {
        team.finish().await;
    }
}

async fn succeed(name: &str, command: Command) {
    let process = Process::spawn(name, command);
    assert!(process.wait(PATIENCE).await.success(), "{name} failed");
}

struct Release {
    cluster: Cluster,
    namespace: Namespace,
    service: Service,
    postgres: Storage,
    files: TempDir,
}

impl Release {
    async fn install() -> Self {
        let cluster = Cluster::private(&[]).await;
        let release = Self {
            namespace: cluster.namespace("dlock").await,
            cluster,
            service: Service::start().await,
            postgres: Storage::new(Store::Postgres).await,
            files: TempDir::with_prefix("dlock-helm-").unwrap(),
        };
        let archive = release.files.path().join("released.tgz");
        let mut git = Command::new("git");
        git.current_dir(repository_path("")).args(["archive", "--output"]).arg(&archive);
        git.arg(format!("{RELEASED_COMMIT}:charts")).arg("dlock");
        succeed("git archive", git).await;
        release.helm("install", &archive).await;
        let established = ["wait", "--for=condition=Established", "--timeout=2m", "crd", "--all"];
        release.cluster.kubectl(&established, "").await.unwrap();
        let backend = json!({
            "apiVersion": "dlock.dev/v1alpha1",
            "kind": "LockBackend",
            "metadata": {"name": "postgres"},
            "spec": {"url": release.postgres.url, "namespaceSelector": {}},
        });
        release.cluster.kubectl(&["create", "-f", "-"], &backend.to_string()).await.unwrap();
        release
    }

    async fn helm(&self, verb: &str, chart: &Path) {
        let mut helm = Command::new("helm");
        helm.args([verb, "dlock", "--namespace", self.namespace.name()]).arg(chart);
        helm.arg(format!("--set=image.repository=example.invalid/dlock,image.tag={verb}"));
        helm.arg(format!("--set=externalUrl={}", self.service.url));
        helm.env("KUBECONFIG", self.cluster.kubeconfig()).env("HOME", self.files.path());
        succeed("helm", helm).await;
    }

    async fn deployment(&self) -> DeploymentSpec {
        self.namespace.api::<Deployment>().get("dlock").await.unwrap().spec.unwrap()
    }

    /// Starts the Deployment's container, and adds it to the Service once it is ready.
    async fn start_replica(&self, version: Version) -> Replica {
        let container = self.deployment().await.template.spec.unwrap().containers.remove(0);
        let replica = Replica::start(version, &self.namespace, |command| {
            command.args(container.args.iter().flatten().filter(|arg| !arg.contains("listen=")));
            for variable in container.env.iter().flatten() {
                command.envs(variable.value.iter().map(|value| (&variable.name, value)));
            }
            command.env("DLOCK_POD_NAME", unique("dlock"));
        })
        .await;
        self.service.add(replica.address);
        replica
    }

    /// Replaces the replicas in the order that the Deployment's strategy gives.
    async fn roll_out(&self, old: &[Replica]) -> Vec<Replica> {
        let deployment = self.deployment().await;
        let strategy = deployment.strategy.unwrap().rolling_update.unwrap();
        assert_eq!(strategy.max_unavailable, Some(IntOrString::Int(0)));
        let surge = match strategy.max_surge.unwrap() {
            IntOrString::Int(count) => count as usize,
            IntOrString::String(percent) => {
                (percent.trim_end_matches('%').parse::<usize>().unwrap() * old.len()).div_ceil(100)
            }
        };
        let mut new = Vec::new();
        for batch in old.chunks(surge) {
            new.extend(join_all(batch.iter().map(|_| self.start_replica(New))).await);
            sleep(Duration::from_secs(deployment.min_ready_seconds.unwrap_or(0) as u64)).await;
            for replica in batch {
                self.service.remove(replica.address);
                replica.terminate();
            }
        }
        join_all(old.iter().map(Replica::ended)).await;
        new
    }
}

/// One namespace's locks, and the released commands that use them through the operator.
struct Team<'a> {
    locks: Locks<'a>,
    held: Held,
    url: &'a str,
    credentials: TempDir,
    /// The holder of the lock `long`, and its waiters.
    queue: Vec<Process>,
    long: Journal,
    busy: Journal,
}

impl<'a> Team<'a> {
    async fn start(release: &'a Release, locks: Locks<'a>) -> Self {
        let credentials = TempDir::with_prefix("dlock-credentials-").unwrap();
        let token = locks.namespace.token("default", Some("dlock"), None).await;
        let tls = release.namespace.api::<Secret>().get("dlock-tls").await.unwrap().data.unwrap();
        fs::write(credentials.path().join("token"), token).unwrap();
        fs::write(credentials.path().join("ca.crt"), &tls["ca.crt"].0).unwrap();
        for name in ["long", "busy"] {
            locks.create(name, json!({})).await;
            locks.wait_reason(name, "Free").await;
        }
        let (held, url) = (locks.hold().await, &release.service.url);
        let (long, busy) = (Journal::new(), Journal::new());
        let mut team = Self { locks, held, url, credentials, queue: Vec::new(), long, busy };
        for (waiters, name) in (0..).zip(QUEUE) {
            team.queue.push(Process::spawn(name, team.long.work(team.run(), "long", name)));
            team.long.token_of(QUEUE[0]).await;
            team.locks.wait_status("long", name, |status| status.waiters == waiters).await;
        }
        team
    }

    fn run(&self) -> Command {
        let mut run = Command::new(Released.binary());
        run.args(["run", "--server", self.url]);
        run.arg("--token-file").arg(self.credentials.path().join("token"));
        run.arg("--ca-file").arg(self.credentials.path().join("ca.crt"));
        run
    }

    /// Runs one short command after another, and says how long the slowest took.
    async fn call(&self, holder: &str, is_over: &CancellationToken) -> Duration {
        self.busy.finish(holder);
        let mut longest = Duration::ZERO;
        while !is_over.is_cancelled() {
            let began = Instant::now();
            succeed("a short command", self.busy.work(self.run(), "busy", holder)).await;
            longest = longest.max(began.elapsed());
        }
        longest
    }

    async fn finish(&self) {
        assert!(self.busy.grants().len() > 2);
        assert_eq!(self.long.holders(), QUEUE[..1]);
        for (process, name) in self.queue.iter().zip(QUEUE) {
            self.long.finish(name);
            assert!(process.wait(PATIENCE).await.success(), "{name} was interrupted");
        }
        assert_eq!(self.long.holders(), QUEUE);
        self.locks.hand_on(&self.held).await;
    }
}
