//! client-go's election at its defaults: as kube-controller-manager runs it, and in a Go program
//! beside the Go client.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join_all;
use nix::sys::signal::Signal;

use crate::candidate;
use crate::operator::access::Access;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, Process, Store, env, unique};

const PATIENCE: Duration = Duration::from_secs(90);
const HANDOVERS: usize = 11;
const LEADS: &str = "uccessfully acquired lease";

pub fn candidate(cluster: &Cluster, namespace: &str, lease: &str) -> Process {
    let mut command = Command::new("kube-controller-manager");
    command
        .args(["--secure-port=0", "--controllers=certificatesigningrequest-cleaner-controller"])
        .args([
            "--leader-elect-resource-namespace",
            namespace,
            "--leader-elect-resource-name",
            lease,
        ])
        .arg("--kubeconfig")
        .arg(cluster.kubeconfig());
    Process::spawn("client-go", command)
}

/// The milliseconds from killing the leader until its standby leads.
pub async fn crash(cluster: &Cluster, namespace: &str) -> f64 {
    let lease = unique("client-go");
    let leader = candidate(cluster, namespace, &lease);
    leader.wait_for_output(LEADS, PATIENCE).await;
    let standby = candidate(cluster, namespace, &lease);
    standby.wait_for_output("ttempting to acquire", PATIENCE).await;
    tokio::time::sleep(Duration::from_millis(rand::random_range(2000..4000))).await;
    let ended = Instant::now();
    leader.signal(Signal::SIGKILL);
    standby.wait_for_output(LEADS, PATIENCE).await;
    ended.elapsed().as_secs_f64() * 1000.0
}

/// One Go program leads in three ways. Both ways through client-go set `ReleaseOnCancel`.
pub async fn graceful_handovers(report: &mut Report) {
    let access = Access::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    let program = candidate::build(directory.path());
    let start = |way: &str, lock: &str| {
        let mut command = Command::new(&program);
        command.args(["-way", way, "-lock", lock, "-release"]).envs(access.variables());
        command.args(["-namespace", access.operator.namespace().name()]);
        command.env("KUBECONFIG", env::kubeconfig());
        Process::spawn(way, command)
    };
    // client-go's time is that of its standby's next poll. So its handovers can run side by side,
    // and each must come at a random point between two polls.
    let on_leases = (0..HANDOVERS).map(async |_| {
        let (lease, pause) =
            (unique("lease"), Duration::from_millis(rand::random_range(4000..12000)));
        graceful_handover(|| start("lease", &lease), pause).await
    });
    let on_leases = Samples(join_all(on_leases).await);
    for store in Store::ALL {
        let lock = access.lock(store, "15s").await;
        for (way, name) in [("elect", "`Elect`"), ("client-go", "client-go with dlock's lock")] {
            let mut samples = Samples::default();
            for _ in 0..HANDOVERS {
                let pause = Duration::from_millis(rand::random_range(300..600));
                samples.0.push(graceful_handover(|| start(way, &lock), pause).await);
            }
            let measure = format!("From SIGTERM to the successor leading, in Go by {name}, in ms");
            report.add(
                Row::new(&measure, crate::label(store), Better::Lower, samples)
                    .against("client-go with ReleaseOnCancel", on_leases.clone())
                    .aiming_at(Target::TimesPeer(20.0)),
            );
        }
    }
}

/// The milliseconds from signalling the leader, once its standby has waited for `pause`, until the
/// standby leads.
async fn graceful_handover(start: impl Fn() -> Process, pause: Duration) -> f64 {
    let leader = start();
    candidate::began_to_lead(&leader, PATIENCE).await;
    let standby = start();
    standby.wait_for_output(candidate::STANDS, PATIENCE).await;
    tokio::time::sleep(pause).await;
    let signalled = SystemTime::now();
    leader.signal(Signal::SIGTERM);
    let began = candidate::began_to_lead(&standby, PATIENCE).await;
    standby.signal(Signal::SIGTERM);
    for process in [leader, standby] {
        assert!(process.wait(PATIENCE).await.success());
    }
    began.duration_since(signalled).expect("the standby led too soon").as_secs_f64() * 1000.0
}
