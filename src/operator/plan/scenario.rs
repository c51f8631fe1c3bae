//! A test harness that carries out plans on a record and pods in memory, with a manual clock.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use compact_str::{CompactString, format_compact};
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::*;
use crate::catalog::Cluster;
use crate::lock::{
    Claim, HeartbeatRef, Holding, Instant, Key, Record, Request, Token, WallTime, admitted,
    free_slot,
};
use crate::operator::cause::Cause;
use crate::operator::nodes::Nodes;
use crate::operator::pods::{Container, Mark, Marking, Pod, PodPresence, PodRef, Pods};
use crate::operator::spec::{Election, LockSpec};

pub const LEASE: Duration = Duration::from_secs(15);

pub struct Scenario {
    pub spec: LockSpec,
    pub shown: ShownStatus,
    pub acquired_at: Option<WallTime>,
    pub owns_name: bool,
    pub record: Record,
    pub is_read: bool,
    pub backend_is_gone: bool,
    pub closing: Option<Cause>,
    pub liveness: Liveness,
    pub pods: Pods,
    pub nodes: Nodes,
    pub memory: PlanMemory,
    pub now: Instant,
    /// Lower tokens date from before the last failover.
    pub epoch_start: Token,
    pub conflicting_lock: Option<CompactString>,
    pub assignment: Option<Assignment>,
    /// The name of the pod that holds each other lock.
    pub other_locks: Vec<&'static str>,
    counter: Cell<u64>,
}

pub fn heartbeat(id: &str) -> Liveness {
    let key = Key::heartbeat("ns", "cluster", LEASE);
    Liveness::Alive(Some(HeartbeatRef { key, id: id.into(), lease: LEASE }))
}

pub fn among(app: &str) -> LockKind {
    let match_labels = Some([("app".to_owned(), app.to_owned())].into());
    let selector = LabelSelector { match_labels, ..Default::default() }.try_into().unwrap();
    LockKind::Elected(Election { selector, ..Election::default() })
}

pub fn pod_ref(name: &str) -> PodRef {
    PodRef { namespace: "ns".into(), name: name.into(), uid: format_compact!("uid-{name}") }
}

impl Scenario {
    pub fn new(kind: LockKind) -> Self {
        let (namespace, name, uid) = ("ns".into(), "web".into(), "uid".into());
        Self {
            spec: LockSpec {
                namespace,
                name,
                uid,
                lease: LEASE,
                permits: 1,
                preempt_after: None,
                kind,
            },
            shown: ShownStatus::Nothing,
            acquired_at: None,
            owns_name: true,
            record: Record::default(),
            is_read: true,
            backend_is_gone: false,
            closing: None,
            liveness: heartbeat("first"),
            pods: Pods::default(),
            nodes: Nodes::default(),
            memory: PlanMemory::default(),
            now: Instant(Duration::from_secs(1000)),
            epoch_start: 0,
            conflicting_lock: None,
            assignment: None,
            other_locks: Vec::new(),
            counter: Cell::new(0),
        }
    }

    /// An election among these pods, of which the last is the newest.
    pub fn election(pods: &[&str]) -> Self {
        let mut scenario = Self::new(among("web"));
        pods.iter().for_each(|name| scenario.edit(name, |_| {}));
        scenario.settle();
        scenario
    }

    pub fn next(&self) -> u64 {
        self.counter.replace(self.counter.get() + 1) + 1
    }

    pub fn wall(&self) -> WallTime {
        WallTime(0) + self.now.0
    }

    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Pod)) {
        let mut pod = match self.pods.find(&pod_ref(name)) {
            PodPresence::Here(pod) => Pod::clone(pod),
            _ => Pod {
                id: pod_ref(name),
                created: WallTime(self.next()),
                labels: [("app".into(), "web".into())].into(),
                node: Some(name.into()),
                ready: true,
                containers: [Container::default()].into(),
                ..Pod::default()
            },
        };
        change(&mut pod);
        (pod.version, pod.marks_seen) = (self.next(), self.now);
        self.pods.apply(pod, self.now);
    }

    pub fn crash(&mut self, name: &str) {
        let exited = Container { stopped: true, exits: 1, last_exit: Some(self.wall()) };
        self.edit(name, |pod| (pod.ready, pod.finished, pod.containers[0]) = (false, true, exited));
    }

    pub fn plan(&mut self) -> Plan {
        let ids = Cell::new(self.next() * 100);
        let facts = LockFacts {
            spec: &self.spec,
            shown: &self.shown,
            acquired_at: self.acquired_at,
            record: self.is_read.then_some(&self.record),
            backend_is_gone: self.backend_is_gone,
            liveness: self.liveness.clone(),
            closing: self.closing,
            owns_name: self.owns_name,
            may_join: true,
            may_forget: true,
            conflicting_lock: &|| self.conflicting_lock.clone(),
            assignment: self.assignment.as_ref(),
            other_locks: &|pod| {
                self.other_locks.iter().filter(|name| **name == pod.id.name).count()
            },
            pods: &self.pods,
            nodes: &self.nodes,
            cluster: &Cluster { id: "cluster".into(), name: "east".into() },
            now: self.now,
            wall: self.wall(),
            new_id: &|| ids.replace(ids.get() + 1).to_string().into(),
        };
        plan(&facts, &mut self.memory)
    }

    /// Changes the claims, and grants those that are then admitted.
    fn write(&mut self, change: impl FnOnce(&mut Vec<Claim>)) {
        change(&mut self.record.claims);
        let (since, claims) = (self.wall(), &self.record.claims);
        for index in 0..admitted(claims.iter().map(|claim| &*claim.request)) {
            if self.record.claims[index].lacks_slot() {
                self.record.claims[index].slot = Some(free_slot(&self.record.claims[..index]));
            }
            let holding = Holding { token: self.next(), since, ready: true, ending: None };
            self.record.claims[index].holding.get_or_insert(holding.into());
        }
    }

    fn join(&mut self, request: Arc<Request>) {
        let renewed_at = self.wall();
        self.write(|claims| match claims.iter_mut().find(|c| c.id() == request.ticket.id) {
            Some(claim) => {
                let hold_for = claim.request.hold_for.max(request.hold_for);
                Arc::make_mut(&mut claim.request).hold_for = hold_for;
            }
            None => {
                let is_ahead =
                    |c: &Claim| c.holding.is_some() || c.request.priority >= request.priority;
                let index = claims.partition_point(is_ahead);
                claims.insert(index, Claim::new(request, renewed_at));
            }
        });
    }

    pub fn make(&mut self, call: Call) {
        match call {
            Call::Join(request) => self.join(request),
            Call::VerifyGrant(_, token) => {
                let outcome = if token < self.epoch_start {
                    Verification::Failed
                } else {
                    Verification::Passed
                };
                self.memory.note_verification(token, outcome);
            }
            Call::Release(ticket) => self.write(|claims| claims.retain(|c| c.id() != ticket.id)),
            Call::Adopt(ticket, heartbeat) => self.write(|claims| {
                for claim in claims.iter_mut().filter(|claim| claim.id() == ticket.id) {
                    let request = Arc::make_mut(&mut claim.request);
                    (request.lease, request.heartbeat) = (heartbeat.lease, Some(heartbeat.clone()));
                }
            }),
            Call::Revoke(..) | Call::Find(_) => panic!("unexpected {call:?}"),
            Call::Mark(seen, marking) => {
                let lock = self.spec.name.clone();
                let mark = match marking {
                    Marking::Set(token, slot) => Mark {
                        slot,
                        label: Some(true),
                        token: Some(token),
                        condition: true,
                        ..Mark::default()
                    },
                    Marking::Clear { claim, cause } => Mark {
                        ended_claim: claim,
                        was_lost: Cause::OUTAGES.contains(&cause),
                        ..Mark::default()
                    },
                };
                if matches!(self.pods.find(&seen.id), PodPresence::Here(now) if now.version == seen.version)
                {
                    self.edit(&seen.id.name, |pod| pod.marks = [Mark { lock, ..mark }].into());
                }
            }
        }
    }

    /// Carries out plans until there is nothing to do, and checks that too many pods are never
    /// marked.
    pub fn settle(&mut self) -> AcquiredState {
        for _ in 0..20 {
            let (plan, before) = (self.plan(), self.marked().len());
            if plan.calls.is_empty() {
                return plan.acquired_state;
            }
            for call in plan.calls {
                self.make(call);
                assert!(self.marked().len() <= before.max(self.spec.permits as usize));
            }
        }
        panic!("the plans do not settle: {:?}", self.plan());
    }

    pub fn after(&mut self, time: Duration) -> Vec<String> {
        self.now = self.now + time;
        self.settle();
        self.marked()
    }

    /// The name of each pod that is marked with a slot, in the order of the slots.
    pub fn by_slot(&self) -> Vec<String> {
        let slot = |pod: &Pod| Some((pod.mark("web")?.slot?, pod.id.name.to_string()));
        let slots = self.pods.all().filter_map(|pod| slot(pod)).sorted();
        slots.map(|(slot, name)| format!("{slot}={name}")).collect()
    }

    pub fn marked(&self) -> Vec<String> {
        let marked = self.pods.all().filter(|pod| pod.is_marked("web"));
        let mut names: Vec<_> = marked.map(|pod| pod.id.name.to_string()).collect();
        names.sort();
        names
    }
}
