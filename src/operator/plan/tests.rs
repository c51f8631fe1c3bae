//! Plans carried out on a record and pods in memory, with time moved by hand.

use std::cell::Cell;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::*;
use crate::lock::{Beat, Context, Key, Op, decide};
use crate::operator::pods::{Container, Mark, Presence};
use crate::operator::spec::{Election, Handover, NamedHolder};

const LEASE: Duration = Duration::from_secs(15);

struct Story {
    spec: Spec,
    shown: Shown,
    record: Record,
    liveness: Liveness,
    pods: Pods,
    memory: Memory,
    now: Instant,
    /// Lower tokens date from before the last failover.
    epoch_start: Token,
    has_untold_rival: bool,
    counter: Cell<u64>,
}

fn heartbeat(id: &str) -> Liveness {
    let key = Key::heartbeat("ns", "cluster", LEASE);
    Liveness::Alive(Some(HeartbeatRef { key, id: id.into(), lease: LEASE }))
}

fn among(app: &str) -> Way {
    let match_labels = Some([("app".to_owned(), app.to_owned())].into());
    let selector = LabelSelector { match_labels, ..Default::default() }.try_into().unwrap();
    Way::Elected(Election { selector, handover: None })
}

fn pod_ref(name: &str) -> PodRef {
    PodRef { namespace: "ns".into(), name: name.into(), uid: format_compact!("uid-{name}") }
}

impl Story {
    fn new(way: Way) -> Self {
        let (namespace, name, uid) = ("ns".into(), "web".into(), "uid".into());
        Self {
            spec: Spec { namespace, name, uid, lease: LEASE, permits: 1, way },
            shown: Shown::Nothing,
            record: Record::default(),
            liveness: heartbeat("first"),
            pods: Pods::default(),
            memory: Memory::default(),
            now: Instant(Duration::from_secs(1000)),
            epoch_start: 0,
            has_untold_rival: false,
            counter: Cell::new(0),
        }
    }

    /// An election among these pods, of which the last is the newest.
    fn election(pods: &[&str]) -> Self {
        let mut story = Self::new(among("web"));
        pods.iter().for_each(|name| story.edit(name, |_| {}));
        story.settle();
        story
    }

    fn next(&self) -> u64 {
        self.counter.replace(self.counter.get() + 1) + 1
    }

    fn wall(&self) -> WallTime {
        WallTime(0) + self.now.0
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Pod)) {
        let mut pod = match self.pods.find(&pod_ref(name)) {
            Presence::Here(pod) => Pod::clone(pod),
            _ => Pod {
                id: pod_ref(name),
                created: WallTime(self.next()),
                labels: [("app".into(), "web".into())].into(),
                ready: true,
                containers: [Container::default()].into(),
                ..Pod::default()
            },
        };
        change(&mut pod);
        (pod.version, pod.marks_seen) = (self.next(), self.now);
        self.pods.apply(pod, self.now);
    }

    fn crash(&mut self, name: &str) {
        let exited = Container { stopped: true, exits: 1, last_exit: Some(self.wall()) };
        self.edit(name, |pod| (pod.ready, pod.containers[0]) = (false, exited));
    }

    fn plan(&mut self) -> Plan {
        let ids = Cell::new(self.next() * 100);
        let facts = Facts {
            spec: &self.spec,
            shown: &self.shown,
            record: Some(&self.record),
            liveness: self.liveness.clone(),
            closing: None,
            owns_name: true,
            may_join: true,
            may_forget: true,
            has_untold_rival: &|| self.has_untold_rival,
            pods: &self.pods,
            cluster: &Cluster { id: "cluster".into(), name: "east".into() },
            now: self.now,
            wall: self.wall(),
            new_id: &|| ids.replace(ids.get() + 1).to_string().into(),
        };
        plan(&facts, &mut self.memory)
    }

    fn write(&mut self, op: Option<Op>) {
        let (now, beat) = (self.wall(), Beat::default());
        let context =
            Context { now, beat, expired: &[], vanished: None, paused: false, room: 1 << 20 };
        self.record = decide(&self.record, &op, &context).record;
        let version = self.next();
        self.record.number_grants(version);
        if self.record.can_grant() {
            self.write(None);
        }
    }

    fn make(&mut self, call: Call) {
        match call {
            Call::Join(request) => self.write(Some(Op::Join { request, give_up: false })),
            Call::Vet(_, token) => {
                let outcome =
                    if token < self.epoch_start { Vetting::Failed } else { Vetting::Passed };
                self.memory.note_vetting(token, outcome);
            }
            Call::Release(ticket) => self.write(Some(Op::Leave { ticket, keep_for: None })),
            Call::Adopt(ticket, heartbeat) => self.write(Some(Op::Adopt { ticket, heartbeat })),
            Call::Revoke(_) | Call::Find(_) => panic!("unexpected {call:?}"),
            Call::Mark(seen, marking) => {
                let lock = self.spec.name.clone();
                let mark = match marking {
                    Marking::Set(token) => Mark {
                        label: Some(true),
                        token: Some(token),
                        condition: true,
                        ..Mark::default()
                    },
                    Marking::Clear { claim, .. } => Mark { ended_claim: claim, ..Mark::default() },
                };
                if matches!(self.pods.find(&seen.id), Presence::Here(now) if now.version == seen.version)
                {
                    self.edit(&seen.id.name, |pod| pod.marks = [Mark { lock, ..mark }].into());
                }
            }
        }
    }

    /// Carries out plans until there is nothing to do, and never with too many pods marked.
    fn settle(&mut self) -> Verdict {
        for _ in 0..20 {
            let (plan, before) = (self.plan(), self.marked().len());
            if plan.calls.is_empty() {
                return plan.verdict;
            }
            for call in plan.calls {
                self.make(call);
                assert!(self.marked().len() <= before.max(self.spec.permits as usize));
            }
        }
        panic!("the plans do not settle: {:?}", self.plan());
    }

    fn after(&mut self, time: Duration) -> Vec<String> {
        self.now = self.now + time;
        self.settle();
        self.marked()
    }

    fn marked(&self) -> Vec<String> {
        let marked = self.pods.all().filter(|pod| pod.is_marked("web"));
        let mut names: Vec<_> = marked.map(|pod| pod.id.name.to_string()).collect();
        names.sort();
        names
    }
}

const NOW: Duration = Duration::ZERO;
const MOMENT: Duration = Duration::from_millis(1);
const NOBODY: [&str; 0] = [];

#[test]
fn priority_wins_then_the_newest_and_a_healthy_holder_stays() {
    let mut story = Story::election(&["a", "b", "c"]);
    story.edit("a", |pod| pod.priority = 1);
    assert_eq!(story.after(LEASE), ["c"]);
    story.crash("c");
    assert_eq!(story.after(NOW), ["a"]);
}

#[test]
fn without_proof_the_successor_waits_a_lease_and_a_new_reconciler_waits_again() {
    let mut story = Story::election(&["a", "b"]);
    story.edit("b", |pod| pod.ready = false);
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE - MOMENT), NOBODY);
    story.memory = Memory::default();
    story.edit("b", |pod| pod.ready = true);
    assert_eq!(story.after(MOMENT), NOBODY);
    assert_eq!(story.after(LEASE), ["a"]);
}

#[test]
fn a_graceful_shutdown_is_waited_for_and_forcing_it_proves_nothing() {
    let mut story = Story::election(&["a", "b"]);
    let grace_end = story.now + LEASE * 10;
    story.edit("b", |pod| pod.grace_end = Some(grace_end));
    story.settle();
    assert_eq!(story.after(LEASE * 2), NOBODY);
    story.pods.remove(&pod_ref("b"), None, story.now);
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE), ["a"]);
}

#[test]
fn a_deposed_reconcilers_late_mark_fails() {
    let mut story = Story::election(&[]);
    story.edit("a", |_| {});
    let join = story.plan().calls.remove(0);
    story.make(join);
    let late_mark = story.plan().calls.remove(0);

    // The successor gives the lock to another pod, although the first was never marked.
    story.memory = Memory::default();
    story.edit("b", |pod| pod.labels = [("app".into(), "new".into())].into());
    story.spec.way = among("new");
    story.settle();
    assert_eq!(story.after(LEASE), ["b"]);
    story.make(late_mark);
    assert_eq!(story.marked(), ["b"]);
}

#[test]
fn a_mark_on_its_way_fails_once_its_claim_has_vanished() {
    let mut story = Story::election(&[]);
    story.edit("a", |_| {});
    let join = story.plan().calls.remove(0);
    story.make(join);
    let late_mark = story.plan().calls.remove(0);
    story.record = Record::default();
    story.edit("b", |pod| pod.labels = [("app".into(), "new".into())].into());
    story.spec.way = among("new");
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE), ["b"]);
    story.make(late_mark);
    assert_eq!(story.marked(), ["b"]);
}

#[test]
fn a_second_claim_for_the_holder_is_dropped() {
    let mut story = Story::election(&["a"]);
    let mut twin = Request::clone(&story.record.claims[0].request);
    twin.ticket.id = "twin".into();
    story.make(Call::Join(twin.into()));
    assert_eq!(story.after(NOW), ["a"]);
    assert_eq!(story.record.claims.len(), 1);
}

#[test]
fn a_lost_claim_keeps_others_out_for_a_lease_but_not_its_own_pod() {
    let mut story = Story::election(&["a"]);
    story.edit("b", |_| {});
    story.record = Record::default();
    assert_eq!(story.after(NOW), ["a"]);
    story.record = Record::default();
    story.edit("a", |pod| pod.ready = false);
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE), ["b"]);
}

#[test]
fn a_lapse_unmarks_and_a_new_heartbeat_is_adopted() {
    let mut story = Story::election(&["a"]);
    let verdict = story.settle();
    story.liveness = heartbeat("second");
    assert_eq!(story.settle(), verdict);
    assert_eq!(story.after(LEASE), ["a"]);
    story.liveness = Liveness::Lapsed;
    assert_eq!((story.settle(), story.marked().len()), (Verdict::Unavailable, 0));
}

#[test]
fn permits_can_be_raised_without_unmarking_and_lowered() {
    let mut story = Story::election(&["a", "b", "c", "d"]);
    story.spec.permits = 3;
    assert_eq!(story.after(NOW), ["b", "c", "d"]);
    story.spec.permits = 1;
    assert_eq!(story.after(NOW), ["d"]);
    assert_eq!(story.after(LEASE), ["d"]);
    assert_eq!(story.record.claims.len(), 1);
}

#[test]
fn lowering_permits_counts_the_holders_of_other_clusters() {
    let mut story = Story::election(&[]);
    story.spec.permits = 2;
    story.make(Call::Join(Request { permits: 2, ..Request::new("west", "west", LEASE) }.into()));
    story.edit("a", |_| {});
    assert_eq!(story.after(NOW), ["a"]);
    story.spec.permits = 1;
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE), NOBODY);
    assert_eq!(story.record.holders().len(), 1);
}

#[test]
fn a_claim_for_a_pod_of_another_namespace_is_not_acted_on() {
    let mut story = Story::election(&["a"]);
    let mut request = Request::clone(&story.record.claims[0].request);
    request.ticket.id = "foreign".into();
    request.details.insert(detail::POD.into(), "other/a".into());
    story.make(Call::Join(request.into()));
    assert_eq!(story.plan().calls, []);
}

#[test]
fn a_handover_moves_the_lock_once() {
    let mut story = Story::election(&["a", "b", "c"]);
    let token = story.record.claims[0].token().unwrap();
    let Way::Elected(election) = &mut story.spec.way else { unreachable!() };
    election.handover = Some(Handover { token, to: Some("a".into()) });
    assert_eq!(story.after(NOW), NOBODY);
    assert_eq!(story.after(LEASE), ["a"]);
    story.crash("a");
    assert_eq!(story.after(NOW), ["c"]);
}

#[test]
fn a_named_claim_is_released_only_once_status_says_that_it_ended() {
    let holder = NamedHolder { name: "ci".into(), hold_for: Some(LEASE), ..Default::default() };
    let mut story = Story::new(Way::Named(holder));
    let Verdict::Acquired(token) = story.settle() else { panic!("not acquired") };
    story.shown = Shown::Acquired(token);
    story.after(LEASE);
    assert_eq!((story.settle(), story.record.claims.len()), (Verdict::Ended(Cause::Expired), 1));
    story.shown = Shown::Ended(Cause::Expired);
    story.after(NOW);
    assert_eq!(story.record.claims, []);
}

#[test]
fn a_restarted_container_keeps_the_claim_that_it_makes() {
    let mut story = Story::new(Way::Claimed);
    story.liveness = Liveness::Alive(None);
    let claim = |id: &str| {
        let mut request = Request::new(id, "a", LEASE);
        let details =
            [(detail::LOCK_UID, "uid"), (detail::POD, "ns/a"), (detail::POD_UID, "uid-a")];
        request.details.extend(details.map(|(name, value)| (name.into(), value.into())));
        Call::Join(request.into())
    };
    story.edit("a", |_| {});
    story.make(claim("first"));
    assert_eq!(story.after(NOW), ["a"]);

    // The second instance claims before pod status tells of the first one's end.
    let exited = Container { stopped: true, exits: 1, last_exit: Some(story.wall() + MOMENT) };
    story.now = story.now + LEASE / 3;
    story.make(claim("second"));
    story.settle();
    story.edit("a", |pod| pod.containers[0] = exited);
    story.settle();
    assert_eq!(story.record.claims.iter().map(Claim::id).collect::<Vec<_>>(), ["second"]);
}

#[test]
fn a_grant_that_a_failover_brings_back_is_not_shown_again() {
    let mut story = Story::election(&["a"]);
    let lagging = story.record.clone();
    story.edit("a", |pod| pod.ready = false);
    story.settle();
    story.after(LEASE);
    story.edit("a", |pod| pod.ready = true);
    let Verdict::Acquired(before) = story.settle() else { panic!("nobody was elected") };

    (story.record, story.epoch_start) = (lagging, story.next());
    assert_eq!(story.after(Duration::ZERO), [""; 0]);
    assert_eq!(story.after(LEASE), ["a"]);
    assert!(matches!(story.settle(), Verdict::Acquired(after) if after > before));
}

#[test]
fn a_new_reconciler_waits_for_a_holder_that_went_with_its_claim() {
    let mut story = Story::election(&["a", "b"]);
    story.pods.remove(&pod_ref("b"), None, story.now);
    (story.record, story.memory) = Default::default();
    assert_eq!(story.after(Duration::ZERO), [""; 0]);
    assert_eq!(story.after(LEASE), ["a"]);
}

#[test]
fn a_new_reconciler_waits_for_an_unmarked_holder_whose_claim_is_lost() {
    let mut story = Story::election(&["a", "b"]);
    story.edit("b", |pod| pod.ready = false);
    story.settle();
    (story.record, story.memory) = Default::default();
    assert_eq!(story.after(LEASE / 2), [""; 0]);
    assert_eq!(story.after(LEASE), ["a"]);
}

#[test]
fn a_grant_is_not_shown_until_the_last_holder_was_told_of_its_loss() {
    let mut story = Story::new(Way::Named(NamedHolder { name: "a".into(), ..Default::default() }));
    story.has_untold_rival = true;
    assert_eq!(story.settle(), Verdict::Unchanged);
    assert!(story.plan().wake_at.is_some());
    story.has_untold_rival = false;
    assert!(matches!(story.settle(), Verdict::Acquired(_)));
}
