//! The emptied Leases that await deletion. Each is kept for a moment, because a busy key can reuse
//! it for its next claim.

use std::collections::HashMap;
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::format::LeaseLocation;
use crate::lock::Version;

/// How long a Lease is kept after this process emptied it.
pub const OWN_DELAY: Duration = Duration::from_secs(1);
/// How long a Lease is kept after another process emptied it. That process should delete it, but
/// may have died.
pub const OTHERS_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Janitor {
    pub(super) emptied: Mutex<HashMap<LeaseLocation, HashMap<CompactString, EmptiedLease>>>,
    pub(super) work: Notify,
    /// Held while Leases are deleted, so that a process which is ending can wait for that.
    pub(super) deleting: tokio::sync::Mutex<()>,
}

pub(super) struct EmptiedLease {
    pub(super) version: Version,
    pub(super) due: Instant,
    pub(super) is_own: bool,
}

impl Janitor {
    /// Takes a Lease that this process emptied, to use it again. The main one is preferred.
    pub fn take_spare(&self, location: &LeaseLocation) -> Option<(CompactString, Version)> {
        let mut emptied = self.emptied.lock();
        let leases = emptied.get_mut(location)?;
        let own = leases.iter().filter(|(_, lease)| lease.is_own);
        let name = own.map(|(name, _)| name).min_by_key(|name| name.len())?.clone();
        leases.remove(&name).map(|lease| (name, lease.version))
    }

    /// Notes a version of a Lease, unless a later one is known. `delay` says when to delete an
    /// empty Lease. `None` means that the Lease is not to be deleted, and cancels any pending
    /// deletion.
    pub fn note(
        &self,
        location: &LeaseLocation,
        name: &str,
        version: Version,
        delay: Option<Duration>,
    ) {
        let mut emptied = self.emptied.lock();
        let known = emptied.get(location).and_then(|leases| leases.get(name));
        let is_own = delay == Some(OWN_DELAY);
        if known.is_some_and(|known| known.version > version || known.version == version && !is_own)
        {
            return;
        }
        if let Some(delay) = delay {
            let lease = EmptiedLease { version, due: Instant::now() + delay, is_own };
            emptied.entry(location.clone()).or_default().insert(name.into(), lease);
            self.work.notify_one();
        } else if let Some(leases) = emptied.get_mut(location) {
            leases.remove(name);
        }
    }
}
