//! What the reconciler knows of the nodes' Leases. Nothing here does I/O or reads a clock.
//!
//! A watch reports renewals, but a quiet watch proves nothing, since it may have stalled. So a node
//! counts as silent only from when a version of its Lease was first seen until a consistent read
//! finds that same version.
//!
//! This state lasts for one term as the reconciler. The reconciler stays elected only by writing a
//! Lease of its own every few seconds. So if the API server stops taking writes, the term ends, and
//! that time is never counted as a node's silence.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use compact_str::CompactString;
use k8s_openapi::api::coordination::v1::Lease;

use crate::lock::Instant;

/// A kubelet renews its Lease four times in the Lease's duration, which is 40 s by default.
const RENEWALS_PER_DURATION: u32 = 4;
const DEFAULT_PERIOD: Duration = Duration::from_secs(10);
/// How late a renewal may be. This covers the kubelet's jitter of 4%, and a slow write.
const TOLERANCE: Duration = Duration::from_secs(2);
/// The extra silence that a kubelet's restart can explain. A kubelet may stop just before a renewal
/// is due, and systemd waits 10 s to start it again.
const LONGEST_RESTART: Duration = Duration::from_secs(15);
/// How often the Lease of a silent node is read.
const READ_INTERVAL: Duration = Duration::from_secs(2);
const READ_RETRY: Duration = Duration::from_secs(10);
/// How long the Lease of a node that no election follows is kept after its last renewal.
const REMEMBERED: Duration = Duration::from_secs(60);

/// One version of a node's Lease.
#[derive(Clone, Copy, Debug)]
pub struct NodeRenewal {
    pub version: u64,
    /// The time from one renewal to the next.
    pub period: Duration,
}

impl NodeRenewal {
    /// Returns `None` if the node renews less often than the default, or its Lease does not say how
    /// often.
    pub fn of(lease: &Lease) -> Option<Self> {
        let seconds = lease.spec.as_ref()?.lease_duration_seconds?;
        let period = Duration::from_secs(seconds.try_into().ok()?) / RENEWALS_PER_DURATION;
        let version = lease.metadata.resource_version.as_ref()?.parse().ok()?;
        (period <= DEFAULT_PERIOD).then_some(Self { version, period })
    }
}

#[derive(Default)]
pub struct Nodes {
    leases: HashMap<CompactString, NodeLease>,
    /// How many elections follow each node.
    followed: BTreeMap<CompactString, usize>,
    /// When each node's Lease is due to be read. An item whose time differs from that Lease's
    /// `read_at` is stale, and is skipped.
    reads: BTreeSet<(Instant, CompactString)>,
}

#[derive(Clone, Copy)]
struct NodeLease {
    latest: NodeRenewal,
    /// When the latest renewal was first seen.
    renewed_at: Instant,
    /// When the last read that found no later renewal was sent.
    unchanged_until: Instant,
    /// Since when no renewal has come late, and no read has failed.
    steady_since: Instant,
    /// Whether the latest renewal came late, in which case the node never counts as silent. A
    /// kubelet does not correct the duration in an existing Lease, so this may be its usual pace.
    was_late: bool,
    read_at: Instant,
}

impl NodeLease {
    fn overdue_at(&self) -> Instant {
        self.renewed_at + self.latest.period + TOLERANCE
    }

    fn is_overdue(&self) -> bool {
        self.unchanged_until >= self.overdue_at()
    }

    /// When the node has been silent for too long, if the time before `since` is not counted.
    fn silent_at(&self, since: Instant) -> Instant {
        since.max(self.renewed_at).max(self.steady_since) + self.latest.period + LONGEST_RESTART
    }

    fn is_silent(&self, since: Instant) -> bool {
        !self.was_late && self.unchanged_until >= self.silent_at(since)
    }
}

impl Nodes {
    /// Whether a read has shown that the node missed a renewal.
    pub fn is_overdue(&self, node: &str) -> bool {
        self.leases.get(node).is_some_and(NodeLease::is_overdue)
    }

    /// Whether the node has been silent for longer than a kubelet's restart explains.
    pub fn is_silent(&self, node: &str) -> bool {
        self.leases.get(node).is_some_and(|lease| lease.is_silent(lease.renewed_at))
    }

    /// Whether `node` has been silent for too long, counting only the time in which `other` has
    /// been renewing on time. A fault between the API server and all kubelets silences both nodes,
    /// and `node` must not look dead just because `other` was the first to come back.
    pub fn is_silent_beside(&self, node: &str, other: &str, now: Instant) -> bool {
        let other = self.leases.get(other).filter(|other| now < other.overdue_at());
        let both = self.leases.get(node).zip(other);
        both.is_some_and(|(lease, other)| lease.is_silent(other.steady_since))
    }

    pub fn followed(&self) -> impl ExactSizeIterator<Item = &CompactString> {
        self.followed.keys()
    }

    pub fn is_followed(&self, node: &str) -> bool {
        self.followed.contains_key(node)
    }

    pub fn follow(&mut self, node: &CompactString) {
        *self.followed.entry(node.clone()).or_default() += 1;
        self.reads.extend(self.leases.get(node).map(|lease| (lease.read_at, node.clone())));
    }

    pub fn unfollow(&mut self, node: &str) {
        let Some(count) = self.followed.get_mut(node) else { return };
        *count -= 1;
        if *count == 0 {
            self.followed.remove(node);
            // The node may not be watched any more, so its next renewal could go unseen. Forget it,
            // or it would go on looking overdue.
            if self.is_overdue(node) {
                self.leases.remove(node);
            }
        }
    }

    /// Records a node's Lease, as a watch reported it or as a read sent at `read_sent` found it.
    pub fn observe(
        &mut self,
        node: &str,
        renewal: Option<NodeRenewal>,
        read_sent: Option<Instant>,
        now: Instant,
    ) {
        let Some(latest) = renewal else {
            self.leases.remove(node);
            return;
        };
        let lease = match (self.leases.get(node).copied(), read_sent) {
            (Some(known), Some(sent)) if known.latest.version == latest.version => {
                let silent_at = known.silent_at(known.renewed_at);
                let read_at = if sent < silent_at { silent_at } else { now + READ_INTERVAL };
                NodeLease { unchanged_until: sent.max(known.unchanged_until), read_at, ..known }
            }
            (Some(known), _) if known.latest.version >= latest.version => return,
            (known, _) => {
                // While the watch is stalled, a punctual renewal is found only by the read at
                // `overdue_at`, so a read is given time to return. A watch gets no such slack, since
                // it also reports the late renewals of nodes that were not being read.
                let slack = if read_sent.is_some() { TOLERANCE } else { Duration::ZERO };
                let on_time =
                    known.filter(|known| !known.is_overdue() && now <= known.overdue_at() + slack);
                NodeLease {
                    latest,
                    renewed_at: now,
                    unchanged_until: now,
                    steady_since: on_time.map_or(now, |known| known.steady_since),
                    was_late: known.is_some() && on_time.is_none(),
                    read_at: now + latest.period + TOLERANCE,
                }
            }
        };
        self.store(node, lease);
    }

    /// Restarts the count of the node's silence, since a failed read shows nothing about the node.
    pub fn note_failed_read(&mut self, node: &str, now: Instant) {
        if let Some(known) = self.leases.get(node) {
            self.store(node, NodeLease { steady_since: now, read_at: now + READ_RETRY, ..*known });
        }
    }

    fn store(&mut self, node: &str, lease: NodeLease) {
        if let Some(old) = self.leases.insert(node.into(), lease) {
            self.reads.remove(&(old.read_at, node.into()));
        }
        if self.is_followed(node) {
            self.reads.insert((lease.read_at, node.into()));
        }
    }

    /// When [`Nodes::take_due_read`] may next name a node.
    pub fn next_read_at(&self) -> Option<Instant> {
        self.reads.first().map(|(at, _)| *at)
    }

    /// Takes a node whose Lease is due to be read. Its next read is scheduled when the outcome of
    /// this one is recorded.
    pub fn take_due_read(&mut self, now: Instant) -> Option<CompactString> {
        while self.next_read_at()? <= now {
            let (at, node) = self.reads.pop_first()?;
            if self.is_followed(&node) && self.leases.get(&node).is_some_and(|l| l.read_at == at) {
                return Some(node);
            }
        }
        None
    }

    pub fn forget_unfollowed(&mut self, now: Instant) {
        let Self { leases, followed, .. } = self;
        leases.retain(|node, l| followed.contains_key(node) || now < l.renewed_at + REMEMBERED);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_lease_that_is_renewed_at_least_at_the_default_pace_is_used() {
        let period = |seconds: Value| {
            let spec = json!({"leaseDurationSeconds": seconds});
            let lease = json!({"metadata": {"resourceVersion": "7"}, "spec": spec});
            NodeRenewal::of(&serde_json::from_value(lease).unwrap()).map(|renewal| renewal.period)
        };
        assert_eq!(period(json!(40)), Some(Duration::from_secs(10)));
        assert_eq!(period(json!(20)), Some(Duration::from_secs(5)));
        assert_eq!([json!(41), json!(-1), Value::Null].map(period), [None; 3]);
    }

    #[test]
    fn a_lease_is_read_only_when_it_is_followed_and_a_renewal_is_missing() {
        let (mut nodes, mut now) = (Nodes::default(), Instant::default());
        nodes.follow(&"followed".into());
        nodes.follow(&"without-a-lease".into());
        for version in 1..10 {
            let renewal = Some(NodeRenewal { version, period: DEFAULT_PERIOD });
            nodes.observe("followed", renewal, None, now);
            nodes.observe("other", renewal, None, now);
            now = now + DEFAULT_PERIOD.mul_f64(1.04);
            assert_eq!(nodes.take_due_read(now), None);
        }
        now = now + REMEMBERED;
        assert_eq!(nodes.take_due_read(now), Some("followed".into()));
        assert_eq!(nodes.take_due_read(now), None);
        nodes.forget_unfollowed(now);
        assert_eq!(nodes.leases.keys().collect::<Vec<_>>(), ["followed"]);
    }
}
