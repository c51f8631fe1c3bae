//! Elected pods on nodes whose kubelets stop renewing their Leases. The pods stay Ready throughout.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::shards::{holders, wait_shares};
use crate::site::{PATIENCE, SHORT_LEASE, Site, WEB, election, with};
use crate::support::{Cluster, eventually, pods, unique};
use crate::witness::Witness;

const DEFAULT_LEASE: Duration = Duration::from_secs(15);
/// The duration of a node's Lease, in seconds, and the silence that deposes its pod.
const DEFAULT_NODE: (u32, Duration) = (40, Duration::from_secs(25));
const QUICK_NODE: (u32, Duration) = (12, Duration::from_secs(18));
/// Far more often than the Lease says, so that a busy machine makes no renewal late.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// A node with one pod.
struct Node {
    pod: String,
    leases: Api<Lease>,
    lease_seconds: u32,
    renewing: Option<AbortOnDropHandle<()>>,
}

impl Node {
    async fn start(site: &Site, prefix: &str, lease_seconds: u32) -> Self {
        // All tests share the namespace of the nodes' Leases.
        let pod = unique(prefix);
        pods::start(site.namespace(), &pod, WEB).await;
        let leases = Api::namespaced(site.cluster.client(), "kube-node-lease");
        let mut node = Self { pod, leases, lease_seconds, renewing: None };
        node.start_kubelet().await;
        node
    }

    fn renew(&self) -> impl Future<Output = kube::Result<Lease>> + use<> {
        renew(self.leases.clone(), format!("node-of-{}", self.pod), self.lease_seconds)
    }

    async fn start_kubelet(&mut self) {
        eventually("the node's Lease to be renewed", PATIENCE, async || self.renew().await).await;
        let (leases, seconds) = (self.leases.clone(), self.lease_seconds);
        let name = format!("node-of-{}", self.pod);
        self.renewing = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                sleep(RENEWAL_INTERVAL).await;
                // The API server may be away.
                let _ = renew(leases.clone(), name.clone(), seconds).await;
            }
        })));
    }

    /// Returns when its last renewal was sent.
    async fn stop_kubelet(&mut self) -> Instant {
        self.renewing = None;
        // After a stall of this machine, the first may come late, and then its silence would not count.
        self.renew().await.unwrap();
        let sent = Instant::now();
        self.renew().await.unwrap();
        sent
    }
}

async fn renew(leases: Api<Lease>, name: String, seconds: u32) -> kube::Result<Lease> {
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": seconds,
            // The node's clock is years behind.
            "renewTime": format!("{:.6}", jiff::Timestamp::now() - Duration::from_secs(100_000_000)),
        },
    });
    leases.patch(&name, &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await
}

/// Starts a standby's node and the holder's.
async fn two_nodes(site: &Site, lease_seconds: u32) -> (Node, Node) {
    (Node::start(site, "a", lease_seconds).await, Node::start(site, "b", lease_seconds).await)
}

/// Waits longer than [`Site::wait_marked`], since a machine that stalls starts the count again.
async fn wait_successor(site: &Site, pod: &str) -> u64 {
    eventually("the standby to be marked", PATIENCE * 3, async || {
        site.marked("web").await.get(pod).copied()
    })
    .await
}

#[tokio::test]
async fn the_pod_on_a_silent_node_is_replaced_unless_its_lock_has_a_longer_lease() {
    let (site, (seconds, silence)) = (Site::new().await, DEFAULT_NODE);
    let witness = Witness::start(&site, "web").await;
    let (standby, mut holder) = two_nodes(&site, seconds).await;
    site.edit_pod(&holder.pod, json!({"annotations": {"dlock.dev/priority": "1"}})).await;
    let _replica = site.operator.start().await;
    site.create("web", json!({"podSelector": {"matchLabels": {"app": "web"}}})).await;
    site.create("patient", election(DEFAULT_LEASE * 2)).await;
    site.wait_marked("web", &[&holder.pod]).await;
    let patient = site.wait_marked("patient", &[&holder.pod]).await;

    let last_renewal = holder.stop_kubelet().await;
    let token = wait_successor(&site, &standby.pod).await;
    let elapsed = last_renewal.elapsed();
    println!("the successor was seen {elapsed:?} after the node's last renewal");
    assert!(elapsed >= silence + Duration::from_secs(4));
    assert_eq!(witness.verify(1, token).await, 2);
    assert_eq!(site.wait_marked("patient", &[&holder.pod]).await, patient);
    let conditions = pods::get(site.namespace(), &holder.pod).await.status.unwrap().conditions;
    assert!(conditions.unwrap().iter().any(|c| c.reason.as_deref() == Some("NodeSilent")));
}

#[tokio::test]
async fn the_pod_on_a_silent_node_loses_its_shards_and_gets_none_until_the_node_is_back() {
    let (site, (seconds, silence)) = (Site::new().await, QUICK_NODE);
    let (_first, _second) = two_nodes(&site, seconds).await;
    let mut third = Node::start(&site, "c", seconds).await;
    let _replica = site.operator.start().await;
    site.create("web", with(election(SHORT_LEASE), "shards", 6)).await;
    wait_shares(&site, &[2, 2, 2]).await;

    let last_renewal = third.stop_kubelet().await;
    let spread = wait_shares(&site, &[3, 3]).await;
    assert!(last_renewal.elapsed() >= silence);
    sleep(SHORT_LEASE * 2).await;
    assert_eq!(holders(&site).await, spread);

    third.start_kubelet().await;
    wait_shares(&site, &[2, 2, 2]).await;
}

#[tokio::test]
async fn a_restart_of_the_kubelet_and_a_stalled_watch_depose_nobody() {
    let (site, (seconds, silence)) = (Site::new().await, DEFAULT_NODE);
    let witness = Witness::start(&site, "web").await;
    let (_standby, mut holder) = two_nodes(&site, seconds).await;
    let proxy = site.operator.proxy();
    let _replica = site.operator.start_with(Some(&proxy), &[]).await;
    site.create("web", election(DEFAULT_LEASE)).await;
    let token = site.wait_marked("web", &[&holder.pod]).await;

    holder.stop_kubelet().await;
    sleep(Duration::from_secs(13)).await;
    holder.start_kubelet().await;
    sleep(RENEWAL_INTERVAL * 2).await;
    proxy.hang_existing();
    sleep(silence + Duration::from_secs(5)).await;
    assert_eq!(site.wait_marked("web", &[&holder.pod]).await, token);
    assert_eq!(witness.verify(1, token).await, 1);
}

#[tokio::test]
async fn silence_during_a_stall_of_the_api_server_does_not_count() {
    let (mut site, (seconds, silence)) =
        (Site::in_cluster(Cluster::private(&[]).await).await, QUICK_NODE);
    let witness = Witness::start(&site, "web").await;
    let (standby, mut holder) = two_nodes(&site, seconds).await;
    let _replica = site.operator.start().await;
    site.create("web", election(DEFAULT_LEASE)).await;
    site.wait_marked("web", &[&holder.pod]).await;

    // The standby's kubelet comes back with the API server, and the holder's never does.
    holder.stop_kubelet().await;
    site.cluster.api_server().freeze();
    sleep(silence).await;
    let thawed = Instant::now();
    site.cluster.api_server().thaw();
    let token = wait_successor(&site, &standby.pod).await;
    assert!(thawed.elapsed() >= silence);
    assert_eq!(witness.verify(1, token).await, 2);
}

#[tokio::test]
async fn a_silent_node_is_found_among_more_nodes_than_get_a_watch_each() {
    const HOLDERS: usize = 34;
    let site = Site::new().await;
    let mut nodes = Vec::new();
    for index in 0..=HOLDERS {
        nodes.push(Node::start(&site, &format!("n{index:02}"), DEFAULT_NODE.0).await);
    }
    let _replica = site.operator.start().await;
    site.create("web", with(election(DEFAULT_LEASE), "permits", HOLDERS)).await;
    let names: Vec<_> = nodes.iter().map(|node| node.pod.clone()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    site.wait_marked("web", &names[1..]).await;

    nodes[HOLDERS].stop_kubelet().await;
    wait_successor(&site, names[0]).await;
    site.wait_marked("web", &names[..HOLDERS]).await;
}

#[tokio::test]
async fn an_operator_that_may_not_see_the_nodes_leases_says_so_and_waits_for_kubernetes() {
    let site = Site::new().await;
    let (roles, namespace) = (Api::<ClusterRole>::all(site.cluster.client()), site.namespace());
    let mut role = roles.get(&format!("dlock.{}", namespace.name())).await.unwrap();
    let rules = role.rules.as_mut().unwrap();
    rules.retain(|rule| !rule.resources.iter().flatten().any(|kind| kind == "leases"));
    roles.replace(role.metadata.name.as_ref().unwrap(), &Default::default(), &role).await.unwrap();
    let account = format!("--serviceaccount={}:dlock", namespace.name());
    for arguments in [
        ["create", "role", "leases", "--verb=*", "--resource=leases.coordination.k8s.io"],
        ["create", "rolebinding", "leases", "--role=leases", &account],
    ] {
        namespace.kubectl(&arguments, "").await.unwrap();
    }
    let (standby, holder) = two_nodes(&site, DEFAULT_NODE.0).await;
    let replica = site.operator.start().await;
    site.create("web", election(SHORT_LEASE)).await;
    site.wait_marked("web", &[&holder.pod]).await;
    replica.wait_for_output("not allowed to watch the Leases in kube-node-lease", PATIENCE).await;

    pods::lose_node(namespace, &holder.pod).await;
    site.wait_marked("web", &[&standby.pod]).await;
    site.wait_reason("web", "Ready", "").await;
}
