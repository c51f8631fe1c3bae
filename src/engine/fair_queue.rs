//! A queue in which groups take turns, so that one group's backlog delays no other.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use foldhash::fast::RandomState;

/// Gives out one item of each group in turn. Within a group, the first in is the first out.
pub struct FairQueue<G, T> {
    /// The groups that have items, in the order of their next turns.
    turns: VecDeque<G>,
    items: HashMap<G, VecDeque<T>, RandomState>,
}

impl<G, T> Default for FairQueue<G, T> {
    fn default() -> Self {
        Self { turns: VecDeque::new(), items: HashMap::default() }
    }
}

impl<G: Clone + Eq + Hash, T> FairQueue<G, T> {
    pub fn push(&mut self, group: G, item: T) {
        let items = self.items.entry(group).or_insert_with_key(|group| {
            self.turns.push_back(group.clone());
            VecDeque::new()
        });
        items.push_back(item);
    }

    pub fn pop(&mut self) -> Option<T> {
        self.pop_among(|_| true)
    }

    /// Takes an item from the first group that `is_eligible` accepts. The groups that it passes
    /// over keep their turns.
    pub fn pop_among(&mut self, is_eligible: impl Fn(&G) -> bool) -> Option<T> {
        let group = self.turns.remove(self.turns.iter().position(is_eligible)?)?;
        let items = self.items.get_mut(&group)?;
        let item = items.pop_front();
        if items.is_empty() {
            self.items.remove(&group);
        } else {
            self.turns.push_back(group);
        }
        item
    }

    pub fn has_group(&self, group: &G) -> bool {
        self.items.contains_key(group)
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// Every item, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.values().flatten()
    }
}
