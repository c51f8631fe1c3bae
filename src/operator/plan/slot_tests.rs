//! Elections with several permits: a slot has one worker, and a holder keeps its slot.

use std::time::Duration;

use super::scenario::{LEASE, Scenario};
use super::*;

/// An election whose pods have the slots in this order.
fn filled(permits: u32, pods: &[&str]) -> Scenario {
    let mut scenario = Scenario::election(&[]);
    scenario.spec.permits = permits;
    pods.iter().for_each(|name| add(&mut scenario, name));
    scenario
}

fn add(scenario: &mut Scenario, name: &str) {
    scenario.edit(name, |_| {});
    scenario.settle();
}

fn slots_after(scenario: &mut Scenario, time: Duration) -> Vec<String> {
    scenario.after(time);
    scenario.by_slot()
}

#[test]
fn permits_can_be_raised_while_some_are_free() {
    let mut scenario = filled(2, &["a"]);
    scenario.spec.permits = 4;
    scenario.settle();
    assert_eq!(scenario.record.claims.len(), 1);
    ["b", "c", "d"].iter().for_each(|name| add(&mut scenario, name));
    assert_eq!(scenario.by_slot(), ["0=a", "1=b", "2=c", "3=d"]);
}

#[test]
fn a_holder_that_leaves_during_a_raise_of_permits_changes_no_other_slot() {
    let mut scenario = filled(2, &["a", "b"]);
    scenario.spec.permits = 3;
    let join = scenario.plan().calls.remove(0);
    scenario.crash("b");
    scenario.settle();
    scenario.make(join);
    ["c", "d"].iter().for_each(|name| add(&mut scenario, name));
    assert_eq!(scenario.by_slot(), ["0=a", "1=c", "2=d"]);
}

#[test]
fn pods_whose_claims_were_lost_stop_before_they_swap_slots() {
    let mut scenario = filled(2, &["a", "b"]);
    scenario.record.claims.clear();
    assert_eq!(slots_after(&mut scenario, Duration::ZERO), [""; 0]);
    assert_eq!(slots_after(&mut scenario, LEASE), ["0=b", "1=a"]);
}

#[test]
fn a_free_permit_does_not_give_away_the_slot_of_a_pod_that_may_be_at_work() {
    let mut scenario = filled(3, &["a", "b"]);
    scenario.record.claims.remove(0);
    scenario.edit("a", |pod| pod.ready = false);
    add(&mut scenario, "c");
    assert_eq!(scenario.by_slot(), ["1=b"]);
    assert_eq!(slots_after(&mut scenario, LEASE), ["0=c", "1=b"]);
}

#[test]
fn a_pod_whose_claim_was_lost_gets_the_same_slot_back_at_once() {
    let mut scenario = filled(2, &["a", "b"]);
    scenario.record.claims.remove(0);
    assert_eq!(slots_after(&mut scenario, Duration::ZERO), ["0=a", "1=b"]);
}

#[test]
fn no_standby_waits_to_preempt_a_holder_whose_priority_was_raised_above_its_own() {
    let mut scenario = filled(2, &["a"]);
    scenario.spec.preempt_after = Some(LEASE);
    for (name, priority) in [("b", 5), ("a", 20), ("c", 10)] {
        scenario.edit(name, |pod| pod.priority = priority);
        scenario.settle();
    }
    assert_eq!(scenario.record.waiters(), []);
    scenario.edit("c", |pod| pod.priority = 30);
    assert!(matches!(scenario.plan().calls[..], [Call::Join(_)]));
}
