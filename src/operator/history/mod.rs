//! Writes this replica's backlog to the stored histories. Every replica does this.

mod cleanup;
mod write;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::catalog::Catalog;
use crate::lock::Instant;

/// A replica updates at most 25 histories a second.
const SPACING: Duration = Duration::from_millis(40);
/// How often an empty backlog is looked at.
const IDLE_PAUSE: Duration = Duration::from_millis(200);
const AT_ONCE: usize = 4;
const AT_ONCE_WHEN_STOPPING: usize = 32;
const LONGEST_STOP: Duration = Duration::from_secs(3);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// Writes until `stop`, and then writes what is left.
pub async fn keep(catalog: Arc<Catalog>, stop: CancellationToken) {
    let mut writes = JoinSet::new();
    stop.run_until_cancelled(write_steadily(&catalog, &mut writes)).await;
    catalog.grant_log.end_windows(Instant(Duration::MAX));
    let _ = timeout(LONGEST_STOP, write_the_rest(&catalog, &mut writes)).await;
    let grants = catalog.history_backlog.rows();
    if grants > 0 {
        tracing::warn!(grants, "stopping before these grants were written to their histories");
    }
}

async fn write_steadily(catalog: &Arc<Catalog>, writes: &mut JoinSet<()>) {
    let (mut cleanups, mut next_cleanup) = (JoinSet::new(), Instant::default());
    loop {
        let now = catalog.host().now();
        catalog.grant_log.end_windows(now);
        while writes.try_join_next().is_some() {}
        let next = (writes.len() < AT_ONCE).then(|| catalog.history_backlog.take(now)).flatten();
        let Some((id, unwritten)) = next else {
            sleep(if writes.is_empty() { IDLE_PAUSE } else { SPACING }).await;
            continue;
        };
        writes.spawn(write::update(catalog.clone(), id, unwritten, false));
        for (namespace, reports) in catalog.history_backlog.take_refused() {
            tracing::warn!(%namespace, reports, "too many histories are unwritten; dropped reports");
        }
        // A cleanup only ever follows a write, so that an idle operator sends no request for it.
        if now >= next_cleanup {
            next_cleanup = now + CLEANUP_INTERVAL;
            cleanups.shutdown().await;
            cleanups.spawn(cleanup::delete_abandoned(catalog.clone()));
        }
        sleep(SPACING).await;
    }
}

async fn write_the_rest(catalog: &Arc<Catalog>, writes: &mut JoinSet<()>) {
    // A key whose write is under way cannot be taken, so those writes must end first.
    while writes.join_next().await.is_some() {}
    catalog.history_backlog.hurry();
    let now = catalog.host().now();
    while let Some((id, unwritten)) = catalog.history_backlog.take(now) {
        if writes.len() == AT_ONCE_WHEN_STOPPING {
            writes.join_next().await;
        }
        writes.spawn(write::update(catalog.clone(), id, unwritten, true));
    }
    while writes.join_next().await.is_some() {}
}
