//! Watching heartbeats for their end, on behalf of every key with claims that use them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::call::LaneCommand;
use super::core::Core;
use super::key::{HeartbeatMonitor, HeartbeatTracker};
use crate::lock::{HeartbeatRef, Instant, Record, Result};
use crate::store::{ChangeFeed, Pace};

/// The monitors that are in use, one for each heartbeat. All lanes share them.
pub struct HeartbeatMonitors {
    core: Arc<Core>,
    running: Mutex<HashMap<HeartbeatRef, Weak<HeartbeatMonitor>>>,
}

impl HeartbeatMonitors {
    pub fn new(core: Arc<Core>) -> Arc<Self> {
        Arc::new(Self { core, running: Mutex::default() })
    }
}

impl HeartbeatTracker for HeartbeatMonitors {
    fn is_renewed_here(&self, heartbeat: &HeartbeatRef) -> bool {
        self.core.is_renewed_here(heartbeat)
    }

    fn monitor(&self, heartbeat: &HeartbeatRef) -> Arc<HeartbeatMonitor> {
        let mut running = self.running.lock();
        if let Some(monitor) = running.get(heartbeat).and_then(Weak::upgrade) {
            return monitor;
        }
        let (stop, ended) = (CancellationToken::new(), Arc::new(OnceLock::new()));
        let watching = watch_until_ended(self.core.clone(), heartbeat.clone(), ended.clone());
        let stopped = stop.clone();
        self.core.spawn(async move {
            stopped.run_until_cancelled(watching).await;
        });
        let monitor = Arc::new(HeartbeatMonitor::new(ended, stop.drop_guard()));
        running.retain(|_, monitor| monitor.strong_count() > 0);
        running.insert(heartbeat.clone(), Arc::downgrade(&monitor));
        monitor
    }
}

/// Waits for the heartbeat to end, and then notifies the lanes. Following its key removes the
/// heartbeat's entry when it expires. But a missing entry is not proof: it may have been lost or
/// deleted while the operator still relies on its last renewal. So a whole lease must also pass
/// with no renewal seen.
async fn watch_until_ended(
    core: Arc<Core>,
    heartbeat: HeartbeatRef,
    ended: Arc<OnceLock<Instant>>,
) {
    let (beats, mut update) = watch::channel(None);
    let id = heartbeat.claim_id().to_owned();
    let listener = Arc::new(move |_: &_, record: Result<Arc<Record>>| {
        beats
            .send_replace(record.ok().map(|record| record.find(&id).map(|claim| claim.renewed_at)));
    });
    let pace =
        if core.capabilities.feed == ChangeFeed::None { Pace::Prompt } else { Pace::Relaxed };
    let _following = core.follow(&heartbeat.key, pace, listener);
    let (mut last_beat, mut quiet_since) = (None, None);
    loop {
        let now = core.host.now();
        let seen = *update.borrow_and_update();
        match seen {
            // Renewals may go unseen while the key cannot be read, so the count starts again.
            None => quiet_since = None,
            Some(Some(beat)) if last_beat != Some(beat) => {
                (last_beat, quiet_since) = (Some(beat), Some(now))
            }
            Some(_) => drop(quiet_since.get_or_insert(now)),
        }
        let changed = match quiet_since.filter(|_| seen == Some(None)) {
            Some(since) => core.host.before(since + heartbeat.lease, update.changed()).await,
            None => Some(update.changed().await),
        };
        match changed {
            Some(Ok(())) => {}
            Some(Err(_)) => return,
            None => break,
        }
    }
    ended.get_or_init(|| core.host.now());
    core.lanes.broadcast(|| LaneCommand::HeartbeatsChanged);
}
