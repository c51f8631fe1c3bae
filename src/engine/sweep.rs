//! Walking over every key: for listings, and to remove dead claims that no waiter would remove.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::call::KeyCommand;
use super::core::{Core, LastRenewals};
use super::key::record_of;
use super::timeout::with_timeout;
use crate::lock::{Key, Record, Result};

const OPERATOR_INTERVAL: Duration = Duration::from_secs(60);
/// Other programs sweep rarely: there are many of them, and their sweeps matter only where no
/// operator runs.
const PROGRAM_INTERVAL: Duration = Duration::from_secs(30 * 60);

pub fn list(
    core: Arc<Core>,
    prefix: &str,
) -> BoxStream<'static, Result<(Key, Result<Arc<Record>>)>> {
    let state = (core.store.list(prefix), core, LastRenewals::new());
    let next = |(mut stored, core, mut known): (BoxStream<'static, _>, Arc<Core>, _)| async move {
        let Some((key, found)) = with_timeout(&*core.host, stored.try_next()).await? else {
            return Ok(None);
        };
        let record = match Result::and_then(found, record_of) {
            Ok(record) => core.with_last_renewals(Arc::new(record), &mut known).await,
            Err(error) => Err(error),
        };
        Ok(Some(((key, record), (stored, core, known))))
    };
    stream::try_unfold(state, next).boxed()
}

/// Sweeps the keys at intervals. The wall clock only picks which keys to watch. As always, a claim
/// is removed only after it was seen to expire.
pub async fn run(core: Arc<Core>) {
    let interval = if core.serves_cluster { OPERATOR_INTERVAL } else { PROGRAM_INTERVAL };
    loop {
        let jitter = interval / 1024 * (core.host.random() % 256) as u32;
        core.host.sleep(interval + jitter).await;
        let started = core.host.wall();
        let swept = list(core.clone(), "").try_for_each(async |(key, record)| {
            if record
                .is_ok_and(|record| record.claims.iter().any(|claim| claim.looks_dead(started)))
            {
                core.lanes.send(&key, KeyCommand::Sweep);
            }
            Ok(())
        });
        if let Err(error) = swept.await {
            tracing::debug!(%error, "could not sweep dead claims");
        }
    }
}
