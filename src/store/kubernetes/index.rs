//! Leases in memory, by key and position.

use std::collections::{BTreeSet, HashMap};

use compact_str::CompactString;

use super::format::{LeaseContents, LeaseLocation, StoredLease};
use crate::lock::{Result, Token};
use crate::store::{Entry, Read};

/// The position at which an unreadable Lease sorts. It is before every entry, so one look at the
/// front finds it.
const UNREADABLE: Token = 0;

/// The Leases of many keys.
pub type LeaseIndex = HashMap<LeaseLocation, KeyLeases>;

/// The Leases of one key, or those that a list selected.
#[derive(Clone, Debug, Default)]
pub struct KeyLeases {
    /// Boxed, because most keys have one Lease, and a table has room for at least four.
    by_name: HashMap<CompactString, Box<StoredLease>>,
    in_order: BTreeSet<(Token, CompactString)>,
}

/// A key's main Lease and a range of its entries, as they were at one moment.
#[derive(Default)]
pub struct Snapshot {
    pub main: Option<StoredLease>,
    pub entries: Vec<Entry>,
}

impl KeyLeases {
    pub fn get(&self, name: &str) -> Option<&StoredLease> {
        self.by_name.get(name).map(Box::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = &StoredLease> {
        self.by_name.values().map(Box::as_ref)
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn insert(&mut self, lease: StoredLease) {
        self.remove(&lease.name);
        self.in_order.extend(sort_key(&lease));
        self.by_name.insert(lease.name.clone(), Box::new(lease));
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(sort_key) = self.by_name.remove(name).as_deref().and_then(sort_key) {
            self.in_order.remove(&sort_key);
        }
    }

    /// The entries that `read` asks for. It fails if any of the Leases is unreadable.
    pub fn snapshot(&self, location: &LeaseLocation, read: &Read) -> Result<Snapshot> {
        if let Some((_, name)) = self.in_order.first()
            && let LeaseContents::Unreadable(error) = &self.by_name[name].contents
        {
            return Err(error.clone());
        }
        let entries = self
            .in_order
            .range((read.after + 1, CompactString::default())..)
            .take_while(|(position, _)| *position <= read.up_to)
            .take(read.limit.unwrap_or(usize::MAX))
            .filter_map(|(_, name)| self.by_name[name].entry());
        Ok(Snapshot { main: self.get(&location.name).cloned(), entries: entries.collect() })
    }
}

fn sort_key(lease: &StoredLease) -> Option<(Token, CompactString)> {
    let is_unreadable = matches!(lease.contents, LeaseContents::Unreadable(_));
    Some((lease.position().or(is_unreadable.then_some(UNREADABLE))?, lease.name.clone()))
}
