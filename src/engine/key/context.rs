//! Everything that a key's state learns from outside, other than the store's answers.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::DropGuard;

use crate::lock::{HeartbeatRef, Instant, WallTime};
use crate::store::Capabilities;

/// The facts for one batch. The lane reads the clocks and draws the random number once for all its
/// keys.
pub struct BatchContext<'a> {
    pub now: Instant,
    pub wall: WallTime,
    /// For spreading out the retries of different processes.
    pub random: u64,
    pub capabilities: &'a Capabilities,
    /// See [`crate::store::Config`].
    pub serves_cluster: bool,
    pub heartbeats: &'a dyn HeartbeatTracker,
}

/// What this process knows of heartbeats. It answers at once, from memory.
pub trait HeartbeatTracker: Sync {
    /// Whether this process renews the heartbeat.
    fn is_renewed_here(&self, heartbeat: &HeartbeatRef) -> bool;

    /// Asks to be told of the heartbeat's end. The tracker does the watching, outside this call.
    fn monitor(&self, heartbeat: &HeartbeatRef) -> Arc<HeartbeatMonitor>;
}

/// Tells of one heartbeat's end. The heartbeat is watched until the monitor is dropped.
pub struct HeartbeatMonitor {
    ended: Arc<OnceLock<Instant>>,
    _stop: DropGuard,
}

impl HeartbeatMonitor {
    pub fn new(ended: Arc<OnceLock<Instant>>, stop: DropGuard) -> Self {
        Self { ended, _stop: stop }
    }

    /// When the heartbeat was found to have ended, if it was.
    pub fn ended_at(&self) -> Option<Instant> {
        self.ended.get().copied()
    }
}
