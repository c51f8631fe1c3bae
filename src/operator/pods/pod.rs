//! The few facts about a pod that plans need.

use std::cmp::Reverse;

use compact_str::CompactString;

use super::Mark;
use super::shard_marks::split_shard_name;
use crate::lock::{Instant, Request, WallTime, detail};
use crate::operator::topics::Topic;

/// Identifies a pod. The UID tells it apart from other pods that have had the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: CompactString,
}

impl PodRef {
    /// The pod that a claim is for.
    pub fn of(request: &Request) -> Option<Self> {
        let (namespace, name) = request.detail(detail::POD)?.split_once('/')?;
        let uid = request.detail(detail::POD_UID)?.into();
        Some(Self { namespace: namespace.into(), name: name.into(), uid })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub id: PodRef,
    /// Its `resourceVersion`, on which every write to it is conditional.
    pub version: u64,
    pub created: WallTime,
    pub node: Option<CompactString>,
    pub labels: Box<[(CompactString, CompactString)]>,
    pub priority: i32,
    /// The warning to give if the priority annotation is not a number, and so counts as 0.
    pub bad_priority: Option<Box<str>>,
    /// The lock that the pod says it claims through the API.
    pub claims_lock: Option<CompactString>,
    /// Whether an injected `dlock run` or sidecar claims that lock.
    pub is_injected: bool,
    /// Since when the application beside an injected sidecar has not been running.
    pub application_down_since: Option<Instant>,
    /// The pod's `pod-deletion-cost` annotation, if it has one.
    pub deletion_cost: Option<CompactString>,
    pub ready: bool,
    /// Since when the kubelet has reported the pod as not ready, though no container has exited.
    pub unready_since: Option<Instant>,
    /// When the pod's grace period ends. It is set once the pod is being deleted or its kubelet is
    /// stopping it.
    pub grace_end: Option<Instant>,
    /// Whether the phase is `Succeeded` or `Failed`, so that the kubelet starts no container again.
    pub finished: bool,
    /// Its containers and native sidecars.
    pub containers: Box<[Container]>,
    /// Sorted by the lock's name.
    pub marks: Box<[Mark]>,
    /// When this replica first saw the marks in their current state.
    pub marks_seen: Instant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Container {
    /// Whether the kubelet saw it exit, and has not started it again.
    pub stopped: bool,
    /// How many times the container has exited.
    pub exits: u32,
    /// When the container last exited, by its node's clock, rounded down to a second.
    pub last_exit: Option<WallTime>,
}

impl Pod {
    pub fn mark(&self, lock: &str) -> Option<&Mark> {
        let index = self.marks.binary_search_by(|mark| mark.lock.as_str().cmp(lock)).ok()?;
        Some(&self.marks[index])
    }

    pub fn is_marked(&self, lock: &str) -> bool {
        self.mark(lock).is_some_and(Mark::is_set)
    }

    /// Whether the pod is marked for the object with this name, or for one of its shards.
    pub fn is_marked_for_object(&self, name: &str) -> bool {
        self.marks.iter().any(|mark| mark.is_set() && split_shard_name(&mark.lock).0 == name)
    }

    pub fn can_be_elected(&self) -> bool {
        self.ready && self.grace_end.is_none() && !self.has_stopped()
    }

    /// Whether the kubelet has seen every container exit. The phase alone is no proof, because the
    /// control plane sets it to `Failed` for pods on a node that it cannot reach.
    pub fn has_stopped(&self) -> bool {
        !self.containers.is_empty() && self.containers.iter().all(|container| container.stopped)
    }

    pub fn has_stopped_for_good(&self) -> bool {
        self.has_stopped() && self.finished
    }

    /// Sorts the best candidate first: by priority, then the newest.
    pub fn rank(&self) -> impl Ord + use<'_> {
        Reverse((self.priority, self.created, &self.id.name))
    }

    /// The topics under which the pod is indexed, so that locks can find it.
    pub fn topics(&self) -> impl Iterator<Item = Topic> {
        let namespace = &self.id.namespace;
        let labels = self.labels.iter().map(|(name, value)| Topic::label(namespace, name, value));
        let marks = self.marks.iter().map(|mark| Topic::lock(namespace, &mark.lock));
        labels.chain(marks).chain([Topic::namespace(namespace)])
    }
}
