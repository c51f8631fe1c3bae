//! A lane's keys, and whose turn it is. Namespaces take turns, so that one with a long backlog
//! does not hold up the others.

use std::collections::{BTreeSet, HashMap, hash_map};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use slab::Slab;

use super::fair_queue::FairQueue;
use super::key::KeyState;
use crate::lock::{Instant, Key};

/// A key's index in the scheduler. It may be given to another key once this one is removed.
pub type KeySlot = usize;

/// The hash of the part of a key before its first slash.
type NamespaceId = u64;

pub struct KeyScheduler {
    slots: HashMap<Key, KeySlot, FixedState>,
    entries: Slab<Box<ScheduledKey>>,
    timers: BTreeSet<(Instant, KeySlot)>,
    /// The keys with a renewal to send, which go before those in `due`. Either list may still name
    /// a key that has already had its turn.
    urgent: FairQueue<NamespaceId, KeySlot>,
    due: FairQueue<NamespaceId, KeySlot>,
    was_last_urgent: bool,
}

struct ScheduledKey {
    state: KeyState,
    namespace: NamespaceId,
    timer: Option<Instant>,
    is_due: bool,
}

impl KeyScheduler {
    pub fn new(seed: u64) -> Self {
        Self {
            slots: HashMap::with_hasher(FixedState::with_seed(seed)),
            entries: Slab::new(),
            timers: BTreeSet::new(),
            urgent: FairQueue::default(),
            due: FairQueue::default(),
            was_last_urgent: false,
        }
    }

    pub fn find(&self, key: &Key) -> Option<KeySlot> {
        self.slots.get(key).copied()
    }

    pub fn find_or_add(&mut self, key: Key) -> KeySlot {
        let hasher = self.slots.hasher().clone();
        match self.slots.entry(key) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(new) => {
                let namespace = new.key().name().split_once('/').map(|(namespace, _)| namespace);
                let entry = ScheduledKey {
                    namespace: hasher.hash_one(namespace),
                    state: KeyState::new(new.key().clone()),
                    timer: None,
                    is_due: false,
                };
                *new.insert(self.entries.insert(Box::new(entry)))
            }
        }
    }

    pub fn state(&mut self, slot: KeySlot) -> &mut KeyState {
        &mut self.entries[slot].state
    }

    pub fn remove(&mut self, slot: KeySlot) {
        let entry = self.entries.remove(slot);
        self.slots.remove(&entry.state.key);
        if let Some(time) = entry.timer {
            self.timers.remove(&(time, slot));
        }
    }

    pub fn make_due(&mut self, slot: KeySlot) {
        if !std::mem::replace(&mut self.entries[slot].is_due, true) {
            self.due.push(self.entries[slot].namespace, slot);
        }
    }

    /// Makes a key due, ahead of those that are not urgent.
    pub fn make_urgent(&mut self, slot: KeySlot) {
        self.entries[slot].is_due = true;
        self.urgent.push(self.entries[slot].namespace, slot);
    }

    /// Applies `change` to every key, and makes each one due.
    pub fn make_all_due(&mut self, change: impl Fn(&mut KeyState)) {
        for (slot, entry) in &mut self.entries {
            change(&mut entry.state);
            if !std::mem::replace(&mut entry.is_due, true) {
                self.due.push(entry.namespace, slot);
            }
        }
    }

    /// Makes a key due at `time` or sooner. Waking early is harmless, and cheaper than moving the
    /// timer at every write.
    pub fn make_due_by(&mut self, slot: KeySlot, time: Instant) {
        let timer = &mut self.entries[slot].timer;
        if timer.is_none_or(|set| time < set) {
            if let Some(set) = timer.replace(time) {
                self.timers.remove(&(set, slot));
            }
            self.timers.insert((time, slot));
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn fire_timers(&mut self, now: Instant) {
        while let Some(&(_, slot)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.timers.pop_first();
            self.entries[slot].timer = None;
            self.make_due(slot);
        }
    }

    /// Whether any key may be due.
    pub fn has_backlog(&self) -> bool {
        self.has_urgent() || !self.due.is_empty()
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn pop_due(&mut self, only_urgent: bool) -> Option<KeySlot> {
        loop {
            let slot = if only_urgent { self.urgent.pop() } else { self.pop_next() }?;
            if self.entries.get_mut(slot).is_some_and(|entry| std::mem::take(&mut entry.is_due)) {
                return Some(slot);
            }
        }
    }

    /// Renewals go first. But every other turn is open to the namespaces that have none to send,
    /// or a namespace that renews without rest would shut them out.
    fn pop_next(&mut self) -> Option<KeySlot> {
        if std::mem::take(&mut self.was_last_urgent)
            && let Some(slot) = self.due.pop_among(|namespace| !self.urgent.has_group(namespace))
        {
            return Some(slot);
        }
        self.was_last_urgent = self.has_urgent();
        self.urgent.pop().or_else(|| self.due.pop())
    }

    pub fn urgent_keys(&self) -> impl Iterator<Item = &Key> {
        self.urgent.iter().filter_map(|slot| Some(&self.entries.get(*slot)?.state.key))
    }

    pub fn get(&self, key: &Key) -> Option<&KeyState> {
        Some(&self.entries[self.find(key)?].state)
    }

    pub fn due_keys(&mut self) -> impl Iterator<Item = &mut KeyState> {
        self.entries.iter_mut().filter(|(_, entry)| entry.is_due).map(|(_, entry)| &mut entry.state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which these keys get their turns. Those that end in `!` are urgent.
    fn order_of(keys: &str) -> String {
        let mut scheduler = KeyScheduler::new(1);
        for key in keys.split(' ') {
            let slot = scheduler.find_or_add(Key::from_stored(key));
            if key.ends_with('!') { scheduler.make_urgent(slot) } else { scheduler.make_due(slot) }
        }
        let mut order = Vec::new();
        while let Some(slot) = scheduler.pop_due(false) {
            order.push(scheduler.state(slot).key.as_stored().to_owned());
        }
        assert!(!scheduler.has_backlog());
        order.join(" ")
    }

    #[test]
    fn within_a_namespace_renewals_go_first_and_the_rest_in_order() {
        assert_eq!(order_of("a/1 a/2! a/3 a/4! a/5!"), "a/2! a/4! a/5! a/1 a/3");
        assert_eq!(order_of("1 2! 3 4!"), "2! 4! 1 3");
    }

    #[test]
    fn a_backlog_in_one_namespace_does_not_hold_up_another() {
        assert_eq!(order_of("a/1 a/2 a/3 b/1 b/2"), "a/1 b/1 a/2 b/2 a/3");
        assert_eq!(order_of("a/1! a/2! a/3! b/1!"), "a/1! b/1! a/2! a/3!");
    }

    #[test]
    fn renewals_get_at_least_every_other_turn_and_shut_out_no_other_namespace() {
        assert_eq!(order_of("a/0 a/1! a/2! a/3! b/1 c/1"), "a/1! b/1 a/2! c/1 a/3! a/0");
    }
}
