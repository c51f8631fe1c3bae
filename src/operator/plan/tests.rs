use std::sync::Arc;
use std::time::Duration;

use super::scenario::{LEASE, Scenario, among, heartbeat, pod_ref};
use super::*;
use crate::lock::{Claim, Record, Request, detail};
use crate::operator::cause::Cause;
use crate::operator::pods::Container;
use crate::operator::spec::{Handover, NamedHolder};

const NOW: Duration = Duration::ZERO;
const MOMENT: Duration = Duration::from_millis(1);
const NOBODY: [&str; 0] = [];

#[test]
fn priority_wins_then_the_newest_and_a_healthy_holder_stays() {
    let mut scenario = Scenario::election(&["a", "b", "c"]);
    scenario.edit("a", |pod| pod.priority = 1);
    assert_eq!(scenario.after(LEASE), ["c"]);
    scenario.crash("c");
    assert_eq!(scenario.after(NOW), ["a"]);
}

#[test]
fn among_equal_priorities_the_pod_with_the_fewest_other_locks_wins() {
    let mut scenario = Scenario::election(&["a", "b", "c", "d", "e"]);
    scenario.other_locks = vec!["b", "c", "c", "d", "e", "e"];
    scenario.edit("c", |pod| pod.priority = 1);
    for (holder, successor) in [("e", "c"), ("c", "a"), ("a", "d")] {
        assert_eq!(scenario.after(LEASE), [holder]);
        scenario.crash(holder);
        assert_eq!(scenario.after(NOW), [successor]);
    }
}

#[test]
fn a_shard_leaves_a_healthy_holder_only_for_a_candidate_and_an_assignment_that_names_its_grant() {
    let mut scenario = Scenario::election(&["a", "b", "c"]);
    scenario.edit("b", |pod| pod.ready = false);
    let token = scenario.record.holders()[0].token();
    let to = |pod, ends| Some(Assignment { pod: Some(pod_ref(pod)), ends, ..Default::default() });
    for assignment in [to("a", None), to("a", Some(0)), to("b", token)] {
        scenario.assignment = assignment;
        assert_eq!(scenario.after(LEASE), ["c"]);
    }
    scenario.assignment = to("a", token);
    assert_eq!(scenario.after(NOW), NOBODY);

    // A new reconciler has no assignment at first, and keeps the successor that was chosen.
    (scenario.memory, scenario.assignment) = (PlanMemory::default(), Some(Assignment::default()));
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE - MOMENT), NOBODY);
    assert_eq!(scenario.after(MOMENT), ["a"]);
}

#[test]
fn without_proof_the_successor_waits_a_lease_and_a_new_reconciler_waits_again() {
    let mut scenario = Scenario::election(&["a", "b"]);
    scenario.edit("b", |pod| pod.ready = false);
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE - MOMENT), NOBODY);
    scenario.memory = PlanMemory::default();
    scenario.edit("b", |pod| pod.ready = true);
    assert_eq!(scenario.after(MOMENT), NOBODY);
    assert_eq!(scenario.after(LEASE), ["a"]);
}

#[test]
fn a_holder_outlasts_the_unreadiness_that_a_restarted_kubelet_reports_and_no_longer_one() {
    let mut scenario = Scenario::election(&["a", "b"]);
    let report = |scenario: &mut Scenario, ready: bool| {
        let since = (!ready).then_some(scenario.now);
        scenario.edit("b", |pod| (pod.ready, pod.unready_since) = (ready, since));
    };
    report(&mut scenario, false);
    assert_eq!(scenario.after(LEASE / 5 - MOMENT), ["b"]);
    report(&mut scenario, true);
    assert_eq!(scenario.after(LEASE), ["b"]);

    report(&mut scenario, false);
    assert_eq!(scenario.after(LEASE / 5 - MOMENT), ["b"]);
    report(&mut scenario, false);
    assert_eq!(scenario.after(MOMENT), NOBODY);
    assert_eq!(scenario.after(LEASE), ["a"]);
}

#[test]
fn a_graceful_shutdown_is_waited_for_and_forcing_it_proves_nothing() {
    let mut scenario = Scenario::election(&["a", "b"]);
    let grace_end = scenario.now + LEASE * 10;
    scenario.edit("b", |pod| pod.grace_end = Some(grace_end));
    scenario.settle();
    assert_eq!(scenario.after(LEASE * 2), NOBODY);
    scenario.pods.remove(&pod_ref("b"), None, scenario.now);
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE), ["a"]);
}

#[test]
fn a_container_that_will_restart_and_a_grace_period_that_has_passed_prove_nothing() {
    let mut scenario = Scenario::election(&["a", "b"]);
    scenario.edit("b", |pod| (pod.ready, pod.containers[0].stopped) = (false, true));
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE - MOMENT), NOBODY);
    assert_eq!(scenario.after(MOMENT), ["a"]);

    let (mut scenario, grace) = (Scenario::election(&["a", "b"]), LEASE * 2);
    let grace_end = scenario.now + grace;
    scenario.edit("b", |pod| pod.grace_end = Some(grace_end));
    scenario.settle();
    assert_eq!(scenario.after(grace + LEASE - MOMENT), NOBODY);
    assert_eq!(scenario.after(MOMENT), ["a"]);
}

#[test]
fn a_deposed_reconcilers_late_mark_fails() {
    let mut scenario = Scenario::election(&[]);
    scenario.edit("a", |_| {});
    let join = scenario.plan().calls.remove(0);
    scenario.make(join);
    let late_mark = scenario.plan().calls.remove(0);

    // A new reconciler gives the lock to another pod, before the first pod was ever marked.
    scenario.memory = PlanMemory::default();
    scenario.edit("b", |pod| pod.labels = [("app".into(), "new".into())].into());
    scenario.spec.kind = among("new");
    scenario.settle();
    assert_eq!(scenario.after(LEASE), ["b"]);
    scenario.make(late_mark);
    assert_eq!(scenario.marked(), ["b"]);
}

#[test]
fn a_mark_on_its_way_fails_once_its_claim_has_vanished() {
    let mut scenario = Scenario::election(&[]);
    scenario.edit("a", |_| {});
    let join = scenario.plan().calls.remove(0);
    scenario.make(join);
    let late_mark = scenario.plan().calls.remove(0);
    scenario.record = Record::default();
    scenario.edit("b", |pod| pod.labels = [("app".into(), "new".into())].into());
    scenario.spec.kind = among("new");
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE), ["b"]);
    scenario.make(late_mark);
    assert_eq!(scenario.marked(), ["b"]);
}

#[test]
fn a_second_claim_for_the_holder_is_dropped() {
    let mut scenario = Scenario::election(&["a"]);
    let mut twin = Request::clone(&scenario.record.claims[0].request);
    twin.ticket.id = "twin".into();
    scenario.make(Call::Join(twin.into()));
    assert_eq!(scenario.after(NOW), ["a"]);
    assert_eq!(scenario.record.claims.len(), 1);
}

#[test]
fn a_lost_claim_keeps_others_out_for_a_lease_but_not_its_own_pod() {
    let mut scenario = Scenario::election(&["a"]);
    scenario.edit("b", |_| {});
    scenario.record = Record::default();
    assert_eq!(scenario.after(NOW), ["a"]);
    scenario.record = Record::default();
    scenario.edit("a", |pod| pod.ready = false);
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE), ["b"]);
}

#[test]
fn a_grant_that_is_never_shown_does_not_cut_short_the_wait_for_a_lost_one() {
    let mut scenario = Scenario::election(&["a"]);
    scenario.edit("b", |_| {});
    scenario.record = Record::default();
    scenario.plan().calls.into_iter().for_each(|call| scenario.make(call));
    assert_eq!(scenario.marked(), NOBODY);

    // The pod becomes unready, and is fenced, while the grant of its new claim is being written.
    let grant = scenario.record.claims[0].holding.take();
    scenario.edit("a", |pod| pod.ready = false);
    let is_mark = |call: &Call| matches!(call, Call::Mark(..));
    scenario.plan().calls.into_iter().filter(is_mark).for_each(|call| scenario.make(call));
    scenario.plan();
    scenario.record.claims[0].holding = grant;
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE - MOMENT), NOBODY);
    assert_eq!(scenario.after(MOMENT), ["b"]);
}

#[test]
fn a_lapse_unmarks_and_a_new_heartbeat_is_adopted() {
    let mut scenario = Scenario::election(&["a"]);
    let acquired_state = scenario.settle();
    scenario.liveness = heartbeat("second");
    assert_eq!(scenario.settle(), acquired_state);
    assert_eq!(scenario.after(LEASE), ["a"]);
    scenario.liveness = Liveness::Lapsed;
    assert_eq!((scenario.settle(), scenario.marked().len()), (AcquiredState::Unavailable, 0));
}

#[test]
fn permits_can_be_raised_without_unmarking_and_lowered() {
    let mut scenario = Scenario::election(&["a", "b", "c", "d"]);
    scenario.spec.permits = 3;
    assert_eq!(scenario.after(NOW), ["b", "c", "d"]);
    scenario.spec.permits = 1;
    assert_eq!(scenario.after(NOW), ["d"]);
    assert_eq!(scenario.after(LEASE), ["d"]);
    assert_eq!(scenario.record.claims.len(), 1);
}

#[test]
fn lowering_permits_counts_the_holders_of_other_clusters() {
    let mut scenario = Scenario::election(&[]);
    scenario.spec.permits = 2;
    scenario.make(Call::Join(Request { permits: 2, ..Request::new("west", "west", LEASE) }.into()));
    scenario.edit("a", |_| {});
    assert_eq!(scenario.after(NOW), ["a"]);
    scenario.spec.permits = 1;
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE), NOBODY);
    assert_eq!(scenario.record.holders().len(), 1);
}

#[test]
fn a_claim_for_a_pod_of_another_namespace_is_not_acted_on() {
    let mut scenario = Scenario::election(&["a"]);
    let mut request = Request::clone(&scenario.record.claims[0].request);
    request.ticket.id = "foreign".into();
    request.details.insert(detail::POD.into(), "other/a".into());
    scenario.make(Call::Join(request.into()));
    assert_eq!(scenario.plan().calls, []);
}

#[test]
fn a_handover_moves_the_lock_once() {
    let mut scenario = Scenario::election(&["a", "b", "c"]);
    let token = scenario.record.claims[0].token().unwrap();
    let LockKind::Elected(election) = &mut scenario.spec.kind else { unreachable!() };
    election.handover = Some(Handover { token, to: Some("a".into()) });
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE), ["a"]);
    scenario.crash("a");
    assert_eq!(scenario.after(NOW), ["c"]);
}

#[test]
fn a_named_claim_is_released_only_once_status_says_that_it_ended() {
    let holder = NamedHolder { name: "ci".into(), hold_for: Some(LEASE), ..Default::default() };
    let mut scenario = Scenario::new(LockKind::Named(holder));
    let AcquiredState::Acquired(token) = scenario.settle() else { panic!("not acquired") };
    scenario.shown = ShownStatus::Acquired(token);
    scenario.after(LEASE);
    assert_eq!(
        (scenario.settle(), scenario.record.claims.len()),
        (AcquiredState::Ended(Cause::Expired), 1)
    );
    scenario.shown = ShownStatus::Ended(Cause::Expired);
    scenario.after(NOW);
    assert_eq!(scenario.record.claims, []);
}

#[test]
fn a_restarted_container_keeps_the_claim_that_it_makes() {
    let mut scenario = Scenario::new(LockKind::Claimed);
    scenario.liveness = Liveness::Alive(None);
    let claim = |id: &str| {
        let mut request = Request::new(id, "a", LEASE);
        let details =
            [(detail::LOCK_UID, "uid"), (detail::POD, "ns/a"), (detail::POD_UID, "uid-a")];
        request.details.extend(details.map(|(name, value)| (name.into(), value.into())));
        Call::Join(request.into())
    };
    scenario.edit("a", |_| {});
    scenario.make(claim("first"));
    assert_eq!(scenario.after(NOW), ["a"]);

    // The restarted container claims before the pod's status shows that the first one exited.
    let exited = Container { stopped: true, exits: 1, last_exit: Some(scenario.wall() + MOMENT) };
    scenario.now = scenario.now + LEASE / 3;
    scenario.make(claim("second"));
    scenario.settle();
    scenario.edit("a", |pod| pod.containers[0] = exited);
    scenario.settle();
    assert_eq!(scenario.record.claims.iter().map(Claim::id).collect::<Vec<_>>(), ["second"]);
}

#[test]
fn a_replica_that_has_just_started_waits_a_lease_to_mark_for_a_claim_that_it_took_over() {
    let mut scenario = Scenario::election(&[]);
    scenario.edit("a", |_| {});
    let join = scenario.plan().calls.remove(0);
    scenario.make(join);
    (scenario.memory, scenario.pods.watched_since) = (PlanMemory::default(), Some(scenario.now));
    assert_eq!(scenario.after(NOW), NOBODY);
    assert_eq!(scenario.after(LEASE - MOMENT), NOBODY);
    assert_eq!(scenario.after(MOMENT), ["a"]);
}

#[test]
fn a_grant_that_a_failover_brings_back_is_not_shown_again() {
    let mut scenario = Scenario::election(&["a"]);
    let lagging = scenario.record.clone();
    scenario.edit("a", |pod| pod.ready = false);
    scenario.settle();
    scenario.after(LEASE);
    scenario.edit("a", |pod| pod.ready = true);
    let AcquiredState::Acquired(before) = scenario.settle() else { panic!("nobody was elected") };

    (scenario.record, scenario.epoch_start) = (lagging, scenario.next());
    assert_eq!(scenario.after(Duration::ZERO), [""; 0]);
    assert_eq!(scenario.after(LEASE), ["a"]);
    assert!(matches!(scenario.settle(), AcquiredState::Acquired(after) if after > before));
}

#[test]
fn a_new_reconciler_waits_for_a_holder_that_went_with_its_claim() {
    let mut scenario = Scenario::election(&["a", "b"]);
    scenario.pods.remove(&pod_ref("b"), None, scenario.now);
    (scenario.record, scenario.memory) = Default::default();
    assert_eq!(scenario.after(Duration::ZERO), [""; 0]);
    assert_eq!(scenario.after(LEASE), ["a"]);
}

#[test]
fn a_new_reconciler_waits_for_an_unmarked_holder_whose_claim_is_lost() {
    let mut scenario = Scenario::election(&["a", "b"]);
    scenario.edit("b", |pod| pod.ready = false);
    scenario.settle();
    (scenario.record, scenario.memory) = Default::default();
    assert_eq!(scenario.after(LEASE / 2), [""; 0]);
    assert_eq!(scenario.after(LEASE), ["a"]);
}

#[test]
fn a_grant_waits_for_a_conflicting_lock_and_then_lasts_its_whole_time() {
    let holder = NamedHolder { name: "ci".into(), hold_for: Some(LEASE), ..Default::default() };
    let mut scenario = Scenario::new(LockKind::Named(holder));
    scenario.conflicting_lock = Some("ns/other".into());
    assert_eq!(scenario.settle(), AcquiredState::Behind("ns/other".into()));
    (scenario.now, scenario.conflicting_lock) = (scenario.now + LEASE * 2, None);
    let AcquiredState::Acquired(token) = scenario.settle() else { panic!("not acquired") };
    (scenario.shown, scenario.acquired_at) = (ShownStatus::Acquired(token), Some(scenario.wall()));
    (scenario.now, scenario.memory) = (scenario.now + (LEASE - MOMENT), PlanMemory::default());
    assert_eq!(scenario.settle(), AcquiredState::Acquired(token));
    scenario.now = scenario.now + MOMENT;
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::Expired));
}

#[test]
fn a_grant_that_no_reconciler_has_shown_is_not_used_up() {
    let holder = NamedHolder { name: "ci".into(), hold_for: Some(LEASE), ..Default::default() };
    let mut scenario = Scenario::new(LockKind::Named(holder));
    let acquired_state = scenario.settle();
    (scenario.now, scenario.memory) = (scenario.now + LEASE * 2, PlanMemory::default());
    assert_eq!(scenario.settle(), acquired_state);
}

#[test]
fn a_pod_whose_claim_is_lost_holds_up_other_objects_until_it_has_stopped() {
    let mut scenario = Scenario::election(&["a"]);
    assert!(PlanMemory::default().may_outlast(&scenario.record));
    assert!(!scenario.memory.may_outlast(&scenario.record));
    scenario.record = Record::default();
    scenario.edit("a", |pod| pod.ready = false);
    for (time, outlasts) in [(NOW, true), (LEASE - MOMENT, true), (MOMENT, false)] {
        assert!(scenario.memory.may_outlast(&scenario.record));
        scenario.after(time);
        assert_eq!(scenario.memory.may_outlast(&scenario.record), outlasts);
    }
}

#[test]
fn marks_that_a_namesake_keeps_hold_up_others_for_a_lease_only() {
    let mut scenario = Scenario::election(&["a"]);
    scenario.edit("a", |pod| pod.ready = false);
    (scenario.record, scenario.owns_name) = (Record::default(), false);
    for (time, outlasts) in [(NOW, true), (LEASE, false)] {
        assert_eq!(scenario.after(time), ["a"]);
        assert_eq!(scenario.memory.may_outlast(&scenario.record), outlasts);
    }
}

/// A `holder` lock whose status says `Acquired`.
fn told(hold_for: Option<Duration>) -> (Scenario, AcquiredState) {
    let holder = NamedHolder { name: "ci".into(), hold_for, ..Default::default() };
    let mut scenario = Scenario::new(LockKind::Named(holder));
    let AcquiredState::Acquired(token) = scenario.settle() else { panic!("not acquired") };
    (scenario.shown, scenario.acquired_at) = (ShownStatus::Acquired(token), Some(scenario.wall()));
    (scenario, AcquiredState::Acquired(token))
}

fn stored_hold(scenario: &Scenario) -> Option<Duration> {
    scenario.record.claims[0].request.hold_for
}

#[test]
fn a_told_holder_outlasts_a_lapse_and_a_restart_until_its_time_is_used_up() {
    let (mut scenario, acquired) = told(Some(LEASE * 10));
    assert!(stored_hold(&scenario) >= Some(LEASE * 10));
    scenario.liveness = Liveness::Lapsed;
    scenario.after(LEASE * 4);
    assert_eq!(scenario.settle(), acquired);
    scenario.memory = PlanMemory::default();
    scenario.after(LEASE * 6 - MOMENT);
    assert_eq!(scenario.settle(), acquired);
    scenario.after(MOMENT);
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::Expired));
}

#[test]
fn a_told_holder_moves_to_a_new_heartbeat_and_is_lost_only_with_its_claim() {
    let (mut scenario, acquired) = told(None);
    assert_eq!(stored_hold(&scenario), Some(Duration::MAX));
    scenario.liveness = Liveness::Lapsed;
    scenario.after(LEASE * 1000);
    scenario.liveness = heartbeat("second");
    assert_eq!(scenario.settle(), acquired);
    assert_eq!(
        Liveness::Alive(scenario.record.claims[0].request.heartbeat.clone()),
        scenario.liveness
    );
    scenario.record = Record::default();
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::Lost));
}

#[test]
fn a_reconciler_that_cannot_read_the_record_ends_a_hold_only_on_time_or_with_its_backend() {
    let (mut scenario, _) = told(Some(LEASE * 10));
    (scenario.memory, scenario.liveness, scenario.is_read) =
        (PlanMemory::default(), Liveness::Lapsed, false);
    scenario.after(LEASE * 10 - MOMENT);
    assert_eq!(scenario.settle(), AcquiredState::Unchanged);
    scenario.backend_is_gone = true;
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::LockChanged));
    scenario.backend_is_gone = false;
    scenario.after(MOMENT);
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::Expired));
}

#[test]
fn a_longer_hold_is_stored_and_protects_nobody_until_it_is() {
    let (mut scenario, acquired) = told(Some(LEASE));
    let extend = |scenario: &mut Scenario, time| {
        let LockKind::Named(holder) = &mut scenario.spec.kind else { unreachable!() };
        holder.hold_for = Some(time);
    };
    extend(&mut scenario, LEASE * 2);
    assert_eq!(scenario.settle(), acquired);
    assert!(stored_hold(&scenario) >= Some(LEASE * 2));
    scenario.liveness = Liveness::Lapsed;
    extend(&mut scenario, LEASE * 10);
    scenario.after(LEASE);
    assert_eq!(scenario.settle(), acquired);
    scenario.after(LEASE);
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::NotRenewed));
}

#[test]
fn a_claim_from_format_1_ends_with_its_heartbeat_until_its_hold_is_stored() {
    let (mut scenario, acquired) = told(None);
    Arc::make_mut(&mut scenario.record.claims[0].request).hold_for = None;
    let alive = std::mem::replace(&mut scenario.liveness, Liveness::Lapsed);
    assert_eq!(scenario.settle(), AcquiredState::Ended(Cause::NotRenewed));
    scenario.liveness = alive;
    assert_eq!((scenario.settle(), stored_hold(&scenario)), (acquired, Some(Duration::MAX)));
}

#[test]
fn a_lapse_before_the_holder_is_told_uses_up_none_of_its_time() {
    let (mut scenario, acquired) = told(Some(LEASE));
    (scenario.shown, scenario.acquired_at) = (ShownStatus::Nothing, None);
    let alive = std::mem::replace(&mut scenario.liveness, Liveness::Lapsed);
    assert_eq!(scenario.settle(), AcquiredState::Unavailable);
    scenario.after(LEASE * 2);
    scenario.liveness = alive;
    assert_eq!(scenario.settle(), acquired);
}

#[test]
fn a_claim_on_a_deleted_backend_is_released_a_lease_after_its_holder_was_told() {
    let (mut scenario, _) = told(None);
    (scenario.closing, scenario.liveness) = (Some(Cause::LockChanged), Liveness::Lapsed);
    scenario.settle();
    scenario.after(LEASE * 2);
    scenario.shown = ShownStatus::Ended(Cause::Lost);
    scenario.settle();
    scenario.after(LEASE - MOMENT);
    assert_eq!(scenario.record.claims.len(), 1);
    scenario.after(MOMENT);
    assert_eq!(scenario.record.claims, []);
}

/// An election in which a lapsed heartbeat has unmarked the holder, `a`. `b` is the better
/// candidate.
fn after_a_lapse() -> Scenario {
    let mut scenario = Scenario::election(&["a"]);
    scenario.edit("b", |_| {});
    scenario.liveness = Liveness::Lapsed;
    assert_eq!(scenario.after(NOW), NOBODY);
    scenario.liveness = heartbeat("second");
    scenario
}

#[test]
fn a_healthy_pod_holds_again_after_a_lapse_whatever_is_left_of_its_claim_and_reconciler() {
    for (loses_claim, restarts) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut scenario = after_a_lapse();
        scenario.now = scenario.now + LEASE * 5;
        if loses_claim {
            scenario.record = Record::default();
        }
        if restarts {
            scenario.memory = PlanMemory::default();
        }
        scenario.settle();
        assert_eq!(scenario.after(LEASE), ["a"], "{loses_claim} {restarts}");
    }
}

#[test]
fn a_pod_that_was_replaced_after_a_lapse_is_preferred_no_longer() {
    let mut scenario = after_a_lapse();
    scenario.edit("a", |pod| pod.ready = false);
    scenario.settle();
    assert_eq!(scenario.after(LEASE), ["b"]);
    scenario.edit("a", |pod| pod.ready = true);
    scenario.edit("c", |_| {});
    scenario.crash("b");
    assert_eq!(scenario.after(NOW), ["c"]);
}

#[test]
fn a_successor_stays_chosen_while_its_grant_is_being_written() {
    let mut scenario = Scenario::election(&["a", "b"]);
    let token = scenario.record.claims[0].token().unwrap();
    let LockKind::Elected(election) = &mut scenario.spec.kind else { unreachable!() };
    election.handover = Some(Handover { token, to: None });
    scenario.settle();
    scenario.now = scenario.now + LEASE;
    scenario.record.claims.remove(0);
    assert_eq!(scenario.plan().calls, []);
}

#[test]
fn a_pod_stays_marked_while_the_grant_with_more_permits_is_being_written() {
    let mut scenario = Scenario::election(&["a"]);
    scenario.spec.permits = 2;
    let join = scenario.plan().calls.remove(0);
    scenario.make(join);
    assert!(matches!(scenario.plan().calls[..], [Call::Release(_)]));
    scenario.record.claims.remove(0);
    assert_eq!(scenario.plan().calls, []);
}
