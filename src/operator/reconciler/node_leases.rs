//! Watching and reading the Leases of the nodes that elections follow.

use std::pin::pin;
use std::sync::Once;
use std::time::Duration;

use compact_str::CompactString;
use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio_util::task::AbortOnDropHandle;

use super::calls;
use super::cluster_state::ClusterState;
use super::inbox::{Input, NodeUpdate, TermUpdate};
use super::term::Term;
use crate::lock::Instant;
use crate::operator::nodes::NodeRenewal;
use crate::operator::topics::Topic;

const NAMESPACE: &str = "kube-node-lease";
/// The most nodes that get a watch of their own. A watch can select only one name, and takes a
/// connection, so above this number a single watch covers all nodes.
const MOST_WATCHES: usize = 32;
const PAGE: u32 = 250;
const FORBIDDEN_RETRY: Duration = Duration::from_secs(300);
/// Reads are spaced out, because many Leases become due at once when a zone or a watch fails.
const READ_SPACING: Duration = Duration::from_millis(20);
const MOST_READS_IN_FLIGHT: usize = 8;

impl Term {
    /// Replaces the nodes that one election follows.
    pub(super) fn follow_nodes(&mut self, old: &[CompactString], new: &[CompactString]) {
        if old != new {
            new.iter().for_each(|node| self.nodes.follow(node));
            old.iter().for_each(|node| self.nodes.unfollow(node));
            self.node_leases.are_outdated = true;
        }
    }

    pub(super) fn handle_node_update(&mut self, node: &str, update: NodeUpdate, now: Instant) {
        match update {
            NodeUpdate::Watched(renewal) => self.nodes.observe(node, renewal, None, now),
            NodeUpdate::Read { sent, outcome } => {
                self.node_leases.reads_in_flight -= 1;
                match outcome {
                    Ok(renewal) => self.nodes.observe(node, renewal, Some(sent), now),
                    Err(failure) => {
                        tracing::debug!(node, "{}", failure.message);
                        self.nodes.note_failed_read(node, now);
                    }
                }
                // Only a read can show that a node is silent, so only a read wakes its elections.
                self.wake(Topic::node(node));
            }
        }
    }

    pub(super) fn update_node_watches(&mut self, state: &ClusterState) {
        if !std::mem::take(&mut self.node_leases.are_outdated) {
            return;
        }
        let mut earlier = std::mem::take(&mut self.node_leases.watches);
        // Starting the watch of all nodes takes a long listing. So once it runs, it is kept until
        // the number of nodes has fallen to half the limit.
        let most = if earlier.contains_key(&None) { MOST_WATCHES / 2 } else { MOST_WATCHES };
        let wanted = match self.nodes.followed() {
            nodes if nodes.len() > most => vec![None],
            nodes => nodes.cloned().map(Some).collect(),
        };
        for node in wanted {
            let watching = earlier.remove(&node).unwrap_or_else(|| {
                let (inbox, term) = (state.inbox.clone(), self.number);
                let report = move |lease: &Lease, renewal| {
                    let update =
                        TermUpdate::Node(lease.name_any().into(), NodeUpdate::Watched(renewal));
                    inbox.send(Input::Term(term, update));
                };
                AbortOnDropHandle::new(tokio::spawn(watch(leases(state), node.clone(), report)))
            });
            self.node_leases.watches.insert(node, watching);
        }
    }

    /// Starts a read if one is due, and says when the next one is.
    pub(super) fn read_node_leases(
        &mut self,
        state: &ClusterState,
        now: Instant,
    ) -> Option<Instant> {
        let node_leases = &mut self.node_leases;
        if node_leases.reads_in_flight == MOST_READS_IN_FLIGHT {
            return None;
        }
        if node_leases.not_before <= now
            && let Some(node) = self.nodes.take_due_read(now)
        {
            node_leases.reads_in_flight += 1;
            node_leases.not_before = now + READ_SPACING;
            let (leases, inbox, term) = (leases(state), state.inbox.clone(), self.number);
            self.tasks.spawn(async move {
                let outcome = calls::ask("", "cannot read the node's Lease", read(&leases, &node));
                let update = NodeUpdate::Read { sent: now, outcome: outcome.await };
                inbox.send(Input::Term(term, TermUpdate::Node(node, update)));
            });
        }
        self.nodes.next_read_at().map(|at| at.max(node_leases.not_before))
    }
}

fn leases(state: &ClusterState) -> Api<Lease> {
    Api::namespaced(state.catalog.client(), NAMESPACE)
}

fn is_forbidden(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_forbidden())
}

/// Reads a node's Lease. The request gives no `resourceVersion`, so the read is consistent: it
/// shows every write that ended before it was sent.
async fn read(leases: &Api<Lease>, node: &str) -> kube::Result<Option<NodeRenewal>> {
    match leases.get_opt(node).await {
        Err(error) if is_forbidden(&error) => Ok(None),
        answer => Ok(answer?.as_ref().and_then(NodeRenewal::of)),
    }
}

async fn watch(
    leases: Api<Lease>,
    node: Option<CompactString>,
    report: impl Fn(&Lease, Option<NodeRenewal>),
) {
    static WARNED: Once = Once::new();
    let mut config = watcher::Config::default().page_size(PAGE);
    config.field_selector = node.map(|node| format!("metadata.name={node}"));
    let mut events = pin!(watcher::watcher(leases, config).default_backoff());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Apply(lease) | Event::InitApply(lease)) => {
                report(&lease, NodeRenewal::of(&lease));
            }
            Ok(Event::Delete(lease)) => report(&lease, None),
            Ok(Event::Init | Event::InitDone) => {}
            Err(
                watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error),
            ) if is_forbidden(&error) => {
                WARNED.call_once(|| {
                    tracing::warn!(
                        "not allowed to watch the Leases in {NAMESPACE}: an elected pod on a dead \
                         node is replaced only after Kubernetes marks it not ready"
                    );
                });
                tokio::time::sleep(FORBIDDEN_RETRY).await;
            }
            Err(error) => tracing::debug!(
                error = &error as &dyn std::error::Error,
                "cannot watch the nodes' Leases; will try again"
            ),
        }
    }
}
