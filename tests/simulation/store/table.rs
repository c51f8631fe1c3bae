//! The entries of every key, and what they were before each write.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::lock::{Key, StoredClaim, Token, Version};
use dlock::store::{Action, Content, Entry, EntryId, Outcome, Read, Value};
use itertools::Itertools;

#[derive(Default)]
pub struct Table {
    keys: BTreeMap<Key, Rows>,
    /// It gives both versions and positions.
    counter: Version,
}

#[derive(Default)]
struct Rows {
    entries: BTreeMap<Token, Entry>,
    writes: Vec<Write>,
    /// The version of the last entry that went to the back.
    last_move: Version,
    last_moved_at: Option<Duration>,
}

struct Write {
    time: Duration,
    version: Version,
    position: Token,
    replaced: Option<Entry>,
}

impl Write {
    fn undo(&self, entries: &mut BTreeMap<Token, Entry>) {
        match self.replaced.clone() {
            Some(entry) => entries.insert(self.position, entry),
            None => entries.remove(&self.position),
        };
    }
}

impl Table {
    /// The number of the newest write.
    pub fn version(&self) -> Version {
        self.counter
    }

    /// The keys that have entries.
    pub fn keys(&self) -> Vec<Key> {
        self.keys.keys().filter(|key| self.count(key) > 0).cloned().collect()
    }

    pub fn count(&self, key: &Key) -> usize {
        self.keys.get(key).map_or(0, |rows| rows.entries.len())
    }

    pub fn get(&self, key: &Key, position: Token) -> Option<Entry> {
        self.keys.get(key)?.entries.get(&position).cloned()
    }

    pub fn changed_since(&self, key: &Key, version: Version) -> bool {
        let last = self.keys.get(key).and_then(|rows| rows.writes.last());
        last.is_some_and(|write| write.version > version)
    }

    pub fn moved_since(&self, key: &Key, version: Version) -> bool {
        self.keys.get(key).is_some_and(|rows| rows.last_move > version)
    }

    pub fn last_moved_at(&self, key: &Key) -> Option<Duration> {
        self.keys.get(key)?.last_moved_at
    }

    pub fn read(&self, key: &Key, read: &Read) -> Vec<Entry> {
        self.read_as_of(key, read, self.counter)
    }

    /// What `read` would have found just after the write `version`.
    pub fn read_as_of(&self, key: &Key, read: &Read, version: Version) -> Vec<Entry> {
        let Some(rows) = self.keys.get(key).filter(|_| read.after < read.up_to) else {
            return Vec::new();
        };
        let pick = |entries: &BTreeMap<Token, Entry>| {
            let range = entries.range(read.after + 1..=read.up_to);
            range.take(read.limit.unwrap_or(usize::MAX)).map(|(_, entry)| entry.clone()).collect()
        };
        if !self.changed_since(key, version) {
            return pick(&rows.entries);
        }
        let mut entries = rows.entries.clone();
        let later = rows.writes.iter().rev().take_while(|write| write.version > version);
        later.for_each(|write| write.undo(&mut entries));
        pick(&entries)
    }

    /// Writes at `position`, or else at the back.
    pub fn put(
        &mut self,
        key: &Key,
        position: Option<Token>,
        value: &Value,
        time: Duration,
    ) -> EntryId {
        self.counter += 1;
        let (version, position) = (self.counter, position.unwrap_or(self.counter));
        let id = EntryId { position, version, ..EntryId::default() };
        let entry = Entry { id: id.clone(), content: Ok(Content::Claim(value.bytes.clone())) };
        let rows = self.keys.entry(key.clone()).or_default();
        let replaced = rows.entries.insert(position, entry);
        rows.writes.push(Write { time, version, position, replaced });
        id
    }

    pub fn remove(&mut self, key: &Key, position: Token, time: Duration) {
        self.counter += 1;
        let rows = self.keys.get_mut(key).expect("the entry is there");
        let replaced = rows.entries.remove(&position);
        rows.writes.push(Write { time, version: self.counter, position, replaced });
    }

    pub fn move_back(&mut self, key: &Key, from: Token, value: &Value, time: Duration) -> EntryId {
        self.remove(key, from, time);
        let id = self.put(key, None, value, time);
        let rows = self.keys.get_mut(key).expect("the entry is there");
        (rows.last_move, rows.last_moved_at) = (id.version, Some(time));
        id
    }

    pub fn lose_writes_since(&mut self, time: Duration) {
        for rows in self.keys.values_mut() {
            while let Some(write) = rows.writes.pop_if(|write| write.time >= time) {
                write.undo(&mut rows.entries);
            }
        }
        self.counter += 1_000_000;
    }
}

/// One step, for the log.
pub fn describe(action: &Action, outcome: &Outcome) -> String {
    let at = |id: &EntryId| format!("{}v{}", id.position, id.version);
    let all = |entries: &[Entry]| entries.iter().map(|entry| at(&entry.id)).join(" ");
    let claim = |value: &Value| {
        let StoredClaim { claim, yields, .. } = StoredClaim::decode(&value.bytes).unwrap();
        let (holder, id) = (&claim.request.holder, claim.id());
        let mark = if yields { " marked" } else { "" };
        format!("{holder} ({id:.4}){mark} token {:?} ending {:?}", claim.token(), claim.ending())
    };
    let action = match action {
        Action::Append { value, .. } => format!("append {}", claim(value)),
        Action::Update(id, value) => format!("update {} to {}", at(id), claim(value)),
        Action::MoveBack(id, value) => format!("move {} back as {}", at(id), claim(value)),
        Action::Remove(id) => format!("remove {}", at(id)),
        Action::Read(Read { after, up_to, limit, fresh, .. }) => {
            let up_to = if *up_to == Read::END { "the end".into() } else { up_to.to_string() };
            format!("read after {after} up to {up_to}, limit {limit:?}, fresh {fresh}")
        }
    };
    match outcome {
        Outcome::Written(id, None) => format!("{action}: {}", at(id)),
        Outcome::Written(id, Some(ahead)) => format!("{action}: {} [{}]", at(id), all(ahead)),
        Outcome::Read(entries) => format!("{action}: [{}]", all(entries)),
        Outcome::Removed | Outcome::Missed => format!("{action}: {outcome:?}"),
    }
}
