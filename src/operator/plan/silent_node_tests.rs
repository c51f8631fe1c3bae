//! Elections whose pods each have a node of the same name, with time moved second by second.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;

use super::scenario::{LEASE, Scenario};
use crate::operator::nodes::NodeRenewal;

const PERIOD: u64 = 10;
const FOREVER: u64 = u64::MAX;

/// An election with its kubelets, which all renew in second 0.
struct Run {
    scenario: Scenario,
    second: u64,
    /// The version of each node's Lease, and the second of its next renewal.
    kubelets: BTreeMap<&'static str, (u64, u64)>,
    /// The seconds in which each kubelet cannot renew. It renews as soon as its outage ends.
    outages: Vec<(&'static str, Range<u64>)>,
    stalled_watches: &'static [&'static str],
    reads_fail: Range<u64>,
    followed: Vec<CompactString>,
    /// Each second in which the set of marked pods changed, with the new set.
    history: Vec<(u64, String)>,
}

impl Run {
    fn new(pods: &[&'static str], outages: &[(&'static str, Range<u64>)]) -> Self {
        Self {
            scenario: Scenario::election(pods),
            second: 0,
            kubelets: pods.iter().map(|pod| (*pod, (0, 0))).collect(),
            outages: outages.to_vec(),
            stalled_watches: &[],
            reads_fail: 0..0,
            followed: Vec::new(),
            history: Vec::new(),
        }
    }

    fn until(&mut self, end: u64) -> Vec<(u64, &str)> {
        while self.second < end {
            self.renew_and_read();
            let marked = self.scenario.after(Duration::ZERO).join(" ");
            if self.history.last().is_none_or(|(_, last)| *last != marked) {
                self.history.push((self.second, marked));
            }
            let followed = self.scenario.plan().nodes;
            followed.iter().for_each(|node| self.scenario.nodes.follow(node));
            self.followed.iter().for_each(|node| self.scenario.nodes.unfollow(node));
            self.followed = followed;
            self.scenario.now = self.scenario.now + Duration::from_secs(1);
            self.second += 1;
        }
        self.history.iter().map(|(second, marked)| (*second, marked.as_str())).collect()
    }

    fn renew_and_read(&mut self) {
        let (second, now, nodes) = (self.second, self.scenario.now, &mut self.scenario.nodes);
        let renewal = |version| Some(NodeRenewal { version, period: Duration::from_secs(PERIOD) });
        for (node, (version, due)) in &mut self.kubelets {
            let is_out = self.outages.iter().any(|(of, when)| of == node && when.contains(&second));
            if *due <= second && !is_out {
                (*version, *due) = (*version + 1, second + PERIOD);
                if !self.stalled_watches.contains(node) {
                    nodes.observe(node, renewal(*version), None, now);
                }
            }
        }
        while let Some(node) = nodes.take_due_read(now) {
            match self.reads_fail.contains(&second) {
                true => nodes.note_failed_read(&node, now),
                false => nodes.observe(&node, renewal(self.kubelets[&*node].0), Some(now), now),
            }
        }
    }
}

#[test]
fn the_holder_on_a_dead_node_is_replaced_29_seconds_after_its_last_renewal() {
    let mut run = Run::new(&["a", "b"], &[("b", 21..FOREVER)]);
    assert_eq!(run.until(200), [(0, "b"), (45, ""), (49, "a")]);
}

#[test]
fn a_kubelet_that_restarts_just_before_each_renewal_deposes_nobody() {
    let mut run = Run::new(&["a", "b"], &[("b", 10..25), ("b", 45..60)]);
    assert_eq!(run.until(200), [(0, "b")]);
}

#[test]
fn a_node_that_comes_back_gives_its_pod_the_whole_lease_to_stop() {
    let mut run = Run::new(&["a", "b"], &[("b", 1..28)]);
    assert_eq!(run.until(100), [(0, "b"), (25, ""), (25 + LEASE.as_secs(), "a")]);
}

#[test]
fn a_new_reconciler_waits_the_whole_lease_and_keeps_the_successor() {
    let mut run = Run::new(&["a", "b"], &[("b", 1..FOREVER)]);
    run.until(27);
    (run.scenario.memory, run.scenario.nodes, run.followed) = Default::default();
    assert_eq!(run.until(100), [(0, "b"), (25, ""), (27 + LEASE.as_secs(), "a")]);
}

#[test]
fn a_stalled_watch_deposes_nobody_and_reads_still_find_a_dead_node() {
    for stalled in [&["b"][..], &["a", "b"]] {
        let mut run = Run::new(&["a", "b"], &[("b", 101..FOREVER)]);
        run.until(1);
        run.stalled_watches = stalled;
        assert_eq!(run.until(200), [(0, "b"), (133, ""), (137, "a")]);
    }
}

#[test]
fn silence_does_not_count_while_reads_fail() {
    let mut run = Run::new(&["a", "b"], &[("b", 1..FOREVER)]);
    run.reads_fail = 20..60;
    assert_eq!(run.until(200), [(0, "b"), (80, ""), (84, "a")]);
}

#[test]
fn an_outage_of_all_kubelets_deposes_nobody_though_the_standby_comes_back_first() {
    for end in 13..60 {
        let mut run = Run::new(&["a", "b"], &[("a", 1..end), ("b", 1..end + 2 * PERIOD)]);
        assert_eq!(run.until(120), [(0, "b")], "until second {end}");
    }
}

#[test]
fn a_node_that_always_renews_late_is_left_to_kubernetes() {
    let mut run = Run::new(&["a", "b"], &[("b", 1..20), ("b", 21..50), ("b", 51..80)]);
    assert_eq!(run.until(100), [(0, "b")]);
}

#[test]
fn a_better_standby_on_a_dead_node_is_passed_over() {
    let mut run = Run::new(&["a", "b", "c"], &[("b", 1..FOREVER), ("c", 1..FOREVER)]);
    assert_eq!(run.until(100), [(0, "c"), (25, ""), (29, "a")]);
}

#[test]
fn a_waiting_successor_whose_node_misses_a_renewal_gives_way_to_a_live_one() {
    let mut run = Run::new(&["a", "b", "c"], &[("b", 1..FOREVER)]);
    run.until(5);
    run.scenario.edit("c", |pod| pod.ready = false);
    assert_eq!(run.until(100), [(0, "c"), (5, ""), (5 + LEASE.as_secs(), "a")]);
}

#[test]
fn a_waiting_successor_keeps_its_claim_while_every_standbys_node_is_overdue() {
    let mut run = Run::new(&["a", "b", "c"], &[("a", 1..FOREVER), ("b", 1..FOREVER)]);
    run.until(5);
    run.scenario.edit("c", |pod| pod.ready = false);
    run.until(15);
    run.scenario.edit("a", |pod| pod.priority = 1);
    assert_eq!(run.until(100), [(0, "c"), (5, ""), (5 + LEASE.as_secs(), "b")]);
}

#[test]
fn a_standby_on_the_holders_node_does_not_hide_a_live_one() {
    let outages = ["b", "c", "e"].map(|node| (node, 21..FOREVER));
    let mut run = Run::new(&["a", "b", "c", "d", "e"], &outages);
    run.scenario.edit("d", |pod| pod.node = Some("e".into()));
    run.until(10);
    assert_eq!(run.followed, ["a", "b", "c", "e"]);
    assert_eq!(run.until(100), [(0, "e"), (45, ""), (49, "a")]);
}

#[test]
fn a_further_standbys_node_is_followed_for_each_that_is_overdue() {
    let outages = ["b", "c", "d", "e"].map(|node| (node, 1..FOREVER));
    let mut run = Run::new(&["a", "b", "c", "d", "e"], &outages);
    run.until(1);
    // The Lease of a node that is not followed is not watched.
    run.scenario.nodes.observe("a", None, None, run.scenario.now);
    run.stalled_watches = &["a"];
    run.until(12);
    assert_eq!(run.followed, ["b", "c", "d", "e"]);
    run.until(13);
    assert_eq!(run.followed, ["a", "b", "c", "d", "e"]);
    run.stalled_watches = &[];
    assert_eq!(run.until(100), [(0, "e"), (45, ""), (49, "a")]);
}

#[test]
fn an_outage_of_all_kubelets_deposes_nobody_though_a_further_standby_comes_back_first() {
    for end in 13..60 {
        let mut outages = ["b", "c", "d", "e"].map(|node| (node, 1..end + 2 * PERIOD)).to_vec();
        outages.push(("a", 1..end));
        let mut run = Run::new(&["a", "b", "c", "d", "e"], &outages);
        assert_eq!(run.until(120), [(0, "e")], "until second {end}");
    }
}

#[test]
fn no_more_holders_are_deposed_than_standbys_can_replace() {
    let mut run = Run::new(&["a", "b", "c"], &[("b", 1..FOREVER), ("c", 1..FOREVER)]);
    run.scenario.spec.permits = 2;
    assert_eq!(run.until(100), [(0, "b c"), (25, "b"), (29, "a b")]);
}

#[test]
fn a_holder_with_a_longer_lease_or_no_standby_elsewhere_stays_and_no_node_is_followed() {
    let changes: [fn(&mut Scenario); 3] = [
        |scenario| scenario.spec.lease = LEASE + Duration::from_secs(1),
        |scenario| scenario.edit("a", |pod| pod.ready = false),
        |scenario| scenario.edit("a", |pod| pod.node = Some("b".into())),
    ];
    for change in changes {
        let mut run = Run::new(&["a", "b"], &[("b", 1..FOREVER)]);
        change(&mut run.scenario);
        assert_eq!(run.until(100), [(0, "b")]);
        assert!(run.followed.is_empty());
    }
}

#[test]
fn a_holder_stays_if_its_node_or_the_standbys_has_no_lease() {
    for without in ["a", "b"] {
        let mut run = Run::new(&["a", "b"], &[("b", 1..FOREVER)]);
        run.kubelets.remove(without);
        assert_eq!(run.until(100), [(0, "b")]);
    }
}

#[test]
fn a_shutdown_on_a_silent_node_is_still_waited_for() {
    let mut run = Run::new(&["a", "b"], &[("b", 1..FOREVER)]);
    run.until(26);
    let grace_end = run.scenario.now + Duration::from_secs(30);
    run.scenario.edit("b", |pod| pod.grace_end = Some(grace_end));
    assert_eq!(run.until(100), [(0, "b"), (25, ""), (56 + LEASE.as_secs(), "a")]);
}
