//! A key's nodes in order, and what follows from that order. Nothing here does I/O.
//!
//! The holders are the longest front of the line that the grant rule admits, so a grant needs no
//! write. It is never taken back, because a place is only ever given at the back, and a claim
//! leaves its place only in a transaction that proves that it still waits.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::node::Node;
use crate::lock::{Error, Occupancy, Record, Result, Ticket, Token, WallTime};

#[derive(Debug, Default)]
pub struct Line {
    nodes: Vec<Node>,
    holders: usize,
}

impl Line {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn holders(&self) -> &[Node] {
        &self.nodes[..self.holders]
    }

    pub fn waiters(&self) -> &[Node] {
        &self.nodes[self.holders..]
    }

    /// Takes out the nodes that are `gone`, and returns them.
    ///
    /// `changed` is the transaction that last created or deleted one.
    pub fn update(
        &mut self,
        gone: impl Fn(&Node) -> bool,
        new: Vec<Node>,
        changed: i64,
        now: WallTime,
    ) -> Vec<Node> {
        let removed: Vec<_> = self.nodes.extract_if(.., |node| gone(node)).collect();
        if !new.is_empty() {
            let earlier: HashMap<_, _> = removed.iter().map(|node| (node.arrival, node)).collect();
            self.nodes.extend(new.into_iter().map(|mut node| {
                if let Some(earlier) = earlier.get(&node.arrival) {
                    node.follows(earlier);
                }
                node
            }));
            self.nodes.sort_by_key(|node| node.place.unwrap_or(Token::MAX));
        }
        let mut occupancy = Occupancy::default();
        self.holders = 0;
        for (index, node) in self.nodes.iter_mut().enumerate() {
            if index > self.holders || node.place.is_none() || !occupancy.admits(node.request()) {
                node.since = None;
                continue;
            }
            occupancy = occupancy.with(node.request());
            self.holders += 1;
            // If nothing came or went since it joined, it has held from the start.
            let at_once = node.stamp.version == 0 && node.stamp.zxid >= changed;
            node.since.get_or_insert(if at_once { node.claim.renewed_at } else { now });
        }
        removed
    }

    /// Notes a later reading of a node. False if that says nothing without a new listing.
    pub fn refresh(&mut self, mut read: Node) -> bool {
        let Some(node) = self.nodes.iter_mut().find(|node| node.name == read.name) else {
            return false;
        };
        if read.stamp.zxid > node.stamp.zxid {
            if read.place != node.place {
                return false;
            }
            read.follows(node);
            *node = read;
        }
        true
    }

    /// The claim's node. Of several, the first to arrive counts.
    pub fn find(&self, ticket: &Ticket) -> Result<Option<&Node>> {
        let named = self.nodes.iter().filter(|node| node.claim.id() == ticket.id);
        match named.min_by_key(|node| node.arrival) {
            Some(node) if node.is_foreign() || node.request().ticket.owner != ticket.owner => {
                Err(Error::NotOwner)
            }
            found => Ok(found),
        }
    }

    /// The nodes that repeated joins made for the claim in `original`.
    pub fn copies<'a>(&'a self, original: &'a Node) -> impl Iterator<Item = &'a Node> {
        let id = original.claim.id();
        self.nodes
            .iter()
            .filter(move |node| node.arrival > original.arrival && node.claim.id() == id)
    }

    pub fn record(&self) -> Record {
        let mut ids = HashSet::new();
        let distinct = self.nodes.iter().filter(|node| ids.insert(node.claim.id()));
        Record { claims: distinct.map(Node::granted_claim).collect() }
    }

    /// A few nodes, of which one must change before `waiter` can hold.
    pub fn in_the_way(&self, waiter: &Node) -> &[Node] {
        let index = self.nodes.element_offset(waiter).expect("the waiter is one of this line's");
        if waiter.place.is_none() {
            return &self.nodes[index..=index];
        }

        let alone = Occupancy::default().with(waiter.request());
        let mut occupancy = alone;
        for (ahead, node) in self.nodes[..index].iter().enumerate().rev() {
            if !alone.admits(node.request()) {
                return &self.nodes[ahead..=ahead];
            }
            if !occupancy.admits(node.request()) {
                return &self.nodes[ahead..index];
            }
            occupancy = occupancy.with(node.request());
        }
        &self.nodes[..index]
    }

    /// The waiters that must go to the back, in this order, for priority and arrival to hold.
    pub fn out_of_turn(&self) -> Vec<&Node> {
        let mut fair: Vec<_> = self.waiters().iter().collect();
        fair.sort_by_key(|node| (Reverse(node.request().priority), node.arrival));
        let mut last = None;
        let in_turn = |node: &&Node| node.place > std::mem::replace(&mut last, node.place);
        fair.into_iter().skip_while(in_turn).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::super::node::Stamp;
    use super::*;
    use crate::lock::{Beat, Claim, Instant, MIN_LEASE, Mode, Request};

    fn line(nodes: impl IntoIterator<Item = Node>) -> Line {
        let mut line = Line::default();
        line.update(|_| false, nodes.into_iter().collect(), 0, WallTime(0));
        line
    }

    fn node(place: Token, (shared, permits, priority): (bool, u32, i32)) -> Node {
        let mode = if shared { Mode::Shared } else { Mode::Exclusive };
        let name = format!("_dl_{place}");
        let request = Request { mode, permits, priority, ..Request::new(&name, "any", MIN_LEASE) };
        Node {
            name: name.into(),
            claim: Claim {
                request: Arc::new(request),
                beat: Beat::default(),
                renewed_at: WallTime(0),
                holding: None,
            },
            place: Some(place),
            arrival: place,
            key: None,
            stamp: Stamp { zxid: 0, version: 0, session: 0 },
            seen: Instant::default(),
            since: None,
        }
    }

    fn any_line() -> impl Strategy<Value = Line> {
        prop::collection::vec((any::<bool>(), 1..4_u32, -1..2), 1..9)
            .prop_map(|kinds| line((1..).zip(kinds).map(|(place, kind)| node(place, kind))))
    }

    proptest! {
        #[test]
        fn nobody_who_leaves_takes_a_grant_back(mut line in any_line(), leaving in 1..9_u64) {
            let held = line.holders().to_vec();
            line.update(|node| node.arrival == leaving, Vec::new(), 0, WallTime(0));
            for before in held.iter().filter(|node| node.arrival != leaving) {
                prop_assert!(line.holders().iter().any(|node| node.name == before.name));
            }
        }

        #[test]
        fn those_in_the_way_are_enough_to_keep_a_waiter_out(full in any_line()) {
            for waiter in full.waiters() {
                let rest = line(full.in_the_way(waiter).iter().chain([waiter]).cloned());
                prop_assert!(!rest.nodes().last().unwrap().holds());
            }
        }

        #[test]
        fn sending_those_out_of_turn_back_makes_the_line_fair(unfair in any_line()) {
            let late = unfair.out_of_turn();
            let stays = |node: &&Node| late.iter().all(|late| late.name != node.name);
            let order = unfair.waiters().iter().filter(stays).chain(late.iter().copied());
            prop_assert!(order.is_sorted_by_key(|n| (Reverse(n.request().priority), n.arrival)));
        }
    }
}
