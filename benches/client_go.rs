//! client-go's election at its defaults, as kube-controller-manager runs it.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::{Cluster, Process, unique};

const PATIENCE: Duration = Duration::from_secs(90);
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

/// The milliseconds from signalling the leader until its standby leads.
pub async fn handover(cluster: &Cluster, namespace: &str, signal: Signal) -> f64 {
    let lease = unique("client-go");
    let leader = candidate(cluster, namespace, &lease);
    leader.wait_for_output(LEADS, PATIENCE).await;
    let standby = candidate(cluster, namespace, &lease);
    standby.wait_for_output("ttempting to acquire", PATIENCE).await;
    tokio::time::sleep(Duration::from_millis(rand::random_range(2000..4000))).await;
    let ended = Instant::now();
    leader.signal(signal);
    standby.wait_for_output(LEADS, PATIENCE).await;
    ended.elapsed().as_secs_f64() * 1000.0
}
