//! A tracked lock's id, and the backend and key where its claims are.

use std::sync::Arc;

use compact_str::CompactString;

use crate::catalog::Catalog;
use crate::lock::Key;
use crate::store::Backend;

/// Identifies a tracked lock. An id is never reused.
pub(super) type LockId = u64;

/// Where a lock's claims are.
#[derive(Clone)]
pub struct LockLocation {
    pub backend: Arc<dyn Backend>,
    pub name: CompactString,
    pub key: Key,
}

impl LockLocation {
    /// The backend's address in memory, which tells live backends apart.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.backend).addr()
    }

    /// Where the claims of one of this lock's shards are.
    pub fn of_shard(&self, shard: u32) -> Self {
        let key = self.key.clone().with_tag(Some(&shard.to_string()));
        Self { key: key.expect("a number is a valid tag"), ..self.clone() }
    }

    pub fn is_built_in(&self, catalog: &Catalog) -> bool {
        Arc::ptr_eq(&self.backend, catalog.built_in())
    }
}

impl PartialEq for LockLocation {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address() && self.key == other.key
    }
}
