//! The state that all of a store's connections share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::feed;
use super::locate::Locator;
use super::marker::Marker;
use crate::lock::Instant;
use crate::store::{Change, PauseTimer};

/// The state that all of a store's connections share, and that survives a reconnection.
pub(super) struct Shared {
    pub(super) locator: Locator,
    pub(super) upgrades: bool,
    pub(super) promoted: bool,
    pub(super) configured_max_lease: Option<Duration>,
    /// The start of the last epoch in which the marker was seen to have `configured_max_lease`.
    pub(super) configured_epoch: AtomicU64,
    /// When this process may next try to raise the lease limit, after a raise that too few replicas
    /// acknowledged.
    pub(super) next_raise: Mutex<Instant>,
    pub(super) remembered: Mutex<Option<Marker>>,
    /// The highest version that this process has seen. It keeps tokens rising if a server loses its
    /// data and its clock is also behind.
    pub(super) highest_version: AtomicU64,
    pub(super) timer: PauseTimer,
    pub(super) feed: feed::SubscriptionFeed,
}

impl Shared {
    /// The lease limit that this process still has to write to the marker, if any. It does so only
    /// once in each epoch, or processes with different limits would keep overwriting each other.
    pub(super) fn wanted_max_lease(&self, marker: &Marker) -> Option<Duration> {
        let is_set = self.configured_epoch.load(Ordering::Relaxed) == marker.epoch_start;
        self.configured_max_lease.filter(|_| !is_set)
    }

    pub(super) fn remember(&self, marker: &Marker) {
        if self.configured_max_lease.map(|limit| limit.as_millis() as u64)
            == Some(marker.max_lease_ms)
        {
            self.configured_epoch.store(marker.epoch_start, Ordering::Relaxed);
        }
        self.highest_version.fetch_max(marker.epoch_start, Ordering::Relaxed);
        let earlier = self.remembered.lock().replace(marker.clone());
        if earlier.is_some_and(|earlier| earlier.epoch_start != marker.epoch_start) {
            if marker.pause_ends(&self.timer, crate::host::now()).is_some() {
                tracing::warn!(
                    "grants are paused: locks are moving to this Redis, or it restarted, was \
                     flushed or failed over and may have lost writes"
                );
            }
            self.feed.report(Change::Resync);
        }
    }

    pub(super) fn max_lease(&self) -> Option<Duration> {
        self.remembered.lock().as_ref().map(Marker::max_lease)
    }
}
