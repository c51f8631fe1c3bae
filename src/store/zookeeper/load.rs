//! How much a session's ephemeral nodes weigh.
//!
//! The transaction that ends a session lists their paths. If that is too long for
//! `jute.maxbuffer`, the ensemble stops and cannot read its own log again (ZOOKEEPER-4306).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Servers read a transaction of twice `jute.maxbuffer`, 2 MiB by default. The rest is room for
/// nodes whose making was not answered, which count only once their key has been listed.
pub const MAX_BYTES: usize = 900 * 1024;

/// The bytes of one session's ephemeral paths, made or about to be.
#[derive(Default)]
pub struct Load(Arc<AtomicUsize>);

/// Counts until it is dropped.
pub struct Share(Arc<AtomicUsize>, usize);

impl Load {
    /// For nodes that exist.
    pub fn count(&self, bytes: usize) -> Share {
        self.0.fetch_add(bytes, Relaxed);
        Share(self.0.clone(), bytes)
    }

    /// For a node to be made; none if it does not fit.
    pub fn reserve(&self, bytes: usize) -> Option<Arc<Share>> {
        let share = self.count(bytes);
        (self.0.load(Relaxed) <= MAX_BYTES).then(|| Arc::new(share))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// What one node adds to the transaction: its path, and that path's length.
pub fn weight(parent: &str, name: &str) -> usize {
    parent.len() + 1 + name.len() + size_of::<i32>()
}
