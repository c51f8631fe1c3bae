//! Open connections by the address that they come from, for a server that anybody can reach.
//!
//! To make room, such a server closes the oldest connection of the busiest address. A flood then
//! pushes out only itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

/// Holds a `T` for each connection. Each counts with a weight of its own.
pub struct ByAddress<T> {
    addresses: HashMap<IpAddr, AddressUsage<T>>,
    weight: usize,
    last_id: u64,
}

/// The connections of one address.
pub struct AddressUsage<T> {
    pub weight: usize,
    /// Each with its weight, by id, which puts the oldest first.
    connections: BTreeMap<u64, (usize, T)>,
}

impl<T> Default for ByAddress<T> {
    fn default() -> Self {
        Self { addresses: HashMap::new(), weight: 0, last_id: 0 }
    }
}

impl<T> ByAddress<T> {
    /// The sum of all weights.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Adds the connection that `make` returns. Both `make` and the caller get its id.
    pub fn insert(&mut self, address: IpAddr, weight: usize, make: impl FnOnce(u64) -> T) -> u64 {
        let empty = || AddressUsage { weight: 0, connections: BTreeMap::new() };
        let usage = self.addresses.entry(address).or_insert_with(empty);
        self.last_id += 1;
        self.weight += weight;
        usage.weight += weight;
        usage.connections.insert(self.last_id, (weight, make(self.last_id)));
        self.last_id
    }

    pub fn remove(&mut self, address: IpAddr, id: u64) -> Option<T> {
        let usage = self.addresses.get_mut(&address)?;
        let (weight, connection) = usage.connections.remove(&id)?;
        self.weight -= weight;
        usage.weight -= weight;
        if usage.connections.is_empty() {
            self.addresses.remove(&address);
        }
        Some(connection)
    }

    /// The address with the most weight; among equals, the one with the oldest connection.
    pub fn busiest(&self) -> Option<(&IpAddr, &AddressUsage<T>)> {
        let addresses = self.addresses.iter();
        addresses.max_by_key(|(_, usage)| (usage.weight, Reverse(usage.connections.keys().next())))
    }

    /// Removes the oldest connection of the busiest address.
    pub fn evict(&mut self) -> Option<T> {
        let (&address, usage) = self.busiest()?;
        let id = *usage.connections.keys().next()?;
        self.remove(address, id)
    }
}

impl<T> AddressUsage<T> {
    pub fn connections(&self) -> impl Iterator<Item = &T> {
        self.connections.values().map(|(_, connection)| connection)
    }
}
