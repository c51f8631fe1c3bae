//! A lane's keys, and whose turn it is.

use std::collections::{BTreeSet, HashMap, VecDeque, hash_map};

use foldhash::fast::FixedState;
use slab::Slab;

use super::key::KeyState;
use crate::lock::{Instant, Key};

/// An entry's place in the agenda. It may be given to another key once the entry is removed.
pub type Place = usize;

pub struct Agenda {
    places: HashMap<Key, Place, FixedState>,
    entries: Slab<Box<Entry>>,
    timers: BTreeSet<(Instant, Place)>,
    /// Entries with something to do, renewals first. One may be listed after its turn has passed.
    urgent: VecDeque<Place>,
    due: VecDeque<Place>,
}

struct Entry {
    state: KeyState,
    timer: Option<Instant>,
    is_due: bool,
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        Self {
            places: HashMap::with_hasher(FixedState::with_seed(seed)),
            entries: Slab::new(),
            timers: BTreeSet::new(),
            urgent: VecDeque::new(),
            due: VecDeque::new(),
        }
    }

    pub fn find(&self, key: &Key) -> Option<Place> {
        self.places.get(key).copied()
    }

    pub fn find_or_add(&mut self, key: Key) -> Place {
        match self.places.entry(key) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(new) => {
                let entry =
                    Entry { state: KeyState::new(new.key().clone()), timer: None, is_due: false };
                *new.insert(self.entries.insert(Box::new(entry)))
            }
        }
    }

    pub fn state(&mut self, place: Place) -> &mut KeyState {
        &mut self.entries[place].state
    }

    pub fn remove(&mut self, place: Place) {
        let entry = self.entries.remove(place);
        self.places.remove(&entry.state.key);
        if let Some(time) = entry.timer {
            self.timers.remove(&(time, place));
        }
    }

    pub fn make_due(&mut self, place: Place) {
        if !std::mem::replace(&mut self.entries[place].is_due, true) {
            self.due.push_back(place);
        }
    }

    /// Makes an entry due ahead of the others.
    pub fn make_urgent(&mut self, place: Place) {
        self.entries[place].is_due = true;
        self.urgent.push_back(place);
    }

    /// Makes every entry due, after `change`.
    pub fn make_all_due(&mut self, change: impl Fn(&mut KeyState)) {
        for (place, entry) in &mut self.entries {
            change(&mut entry.state);
            if !std::mem::replace(&mut entry.is_due, true) {
                self.due.push_back(place);
            }
        }
    }

    /// Makes an entry due at `time` or sooner. Waking early is harmless, and cheaper than moving
    /// its timer at every write.
    pub fn make_due_by(&mut self, place: Place, time: Instant) {
        let timer = &mut self.entries[place].timer;
        if timer.is_none_or(|set| time < set) {
            if let Some(set) = timer.replace(time) {
                self.timers.remove(&(set, place));
            }
            self.timers.insert((time, place));
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn ring_timers(&mut self, now: Instant) {
        while let Some(&(_, place)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.timers.pop_first();
            self.entries[place].timer = None;
            self.make_due(place);
        }
    }

    /// About how many entries are due.
    pub fn backlog(&self) -> usize {
        self.urgent.len() + self.due.len()
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn pop_due(&mut self, only_urgent: bool) -> Option<Place> {
        loop {
            let place =
                self.urgent.pop_front().or_else(|| self.due.pop_front_if(|_| !only_urgent))?;
            if self.entries.get_mut(place).is_some_and(|entry| std::mem::take(&mut entry.is_due)) {
                return Some(place);
            }
        }
    }

    pub fn urgent_keys(&self) -> impl Iterator<Item = &Key> {
        self.urgent.iter().filter_map(|place| Some(&self.entries.get(*place)?.state.key))
    }

    pub fn get(&self, key: &Key) -> Option<&KeyState> {
        Some(&self.entries[self.find(key)?].state)
    }

    pub fn due_keys(&mut self) -> impl Iterator<Item = &mut KeyState> {
        self.entries.iter_mut().filter(|(_, entry)| entry.is_due).map(|(_, entry)| &mut entry.state)
    }
}
