//! Beside the real client-go, as kube-controller-manager runs it.

use std::process::Command;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::{sleep, timeout};

use crate::site::{LEASE, PATIENCE, Site};
use crate::support::{Cluster, Process, eventually};

fn leads(manager: &Process) -> bool {
    manager.stderr().to_lowercase().contains("successfully acquired lease")
}

#[tokio::test]
async fn neither_leads_while_the_other_does() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.namespace("client-go").await;
    let site = Site::new("kubernetes", "ClientGo", None).await;
    let work =
        ["-N", namespace.name(), "--lease", "3s", "leader", "sh", "-c", "echo at work; sleep 120"];
    let run = site.dlock("run", &work);
    run.wait_for_output("at work", PATIENCE).await;

    let mut command = Command::new("kube-controller-manager");
    command.arg("--kubeconfig").arg(cluster.kubeconfig()).args([
        "--secure-port=0",
        "--controllers=certificatesigningrequest-cleaner-controller",
        "--leader-elect-lease-duration=5s",
        "--leader-elect-renew-deadline=4s",
        "--leader-elect-retry-period=500ms",
        "--leader-elect-resource-name=leader",
        &format!("--leader-elect-resource-namespace={}", namespace.name()),
    ]);
    let manager = Process::spawn("kube-controller-manager", command);
    manager.wait_for_output("to acquire leader lease", PATIENCE).await;
    sleep(LEASE * 2).await;
    assert!(!leads(&manager) && run.exit_status().is_none());
    run.kill_tree();
    eventually("client-go to lead", PATIENCE, async || leads(&manager)).await;

    let client = site.client.clone().in_namespace(namespace.name());
    let refusal = client.lock("leader").acquire_within(LEASE * 2).await.unwrap_err().to_string();
    assert!(refusal.contains("held by ClientGo ("), "{refusal}");
    assert_eq!(manager.exit_status(), None);
    manager.kill();
    let guard = client.lock("leader").lease(LEASE).acquire_within(PATIENCE).await.unwrap();
    guard.release().await.unwrap();
    let leases = namespace.api::<Lease>();
    let spec = leases.get("leader").await.unwrap().spec.unwrap();
    assert_eq!(spec.holder_identity.unwrap_or_default(), "");

    let guard = client.lock("lead").tag("er").lease(LEASE).try_acquire().await.unwrap();
    leases.delete("leader", &Default::default()).await.unwrap();
    let cause = timeout(PATIENCE, guard.lost()).await.unwrap().to_string();
    assert!(cause.contains("without checking the owner"), "{cause}");
    assert!(leases.get_opt("leader").await.unwrap().is_none());
    let refusal = client.lock("Not a name").try_acquire().await.unwrap_err().to_string();
    assert!(refusal.contains("name a Lease"), "{refusal}");
}
