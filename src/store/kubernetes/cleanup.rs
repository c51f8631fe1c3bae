//! Deleting the emptied Leases that are due.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use futures::StreamExt;
use kube::api::ListParams;
use tokio::time::{Instant, timeout};

use super::format::LeaseLocation;
use super::janitor::{OTHERS_DELAY, OWN_DELAY};
use super::requests::ListFreshness;
use super::shared::Shared;
use crate::lock::{Error, Result, Version};
use crate::store::Read;

pub(super) const AT_ONCE: usize = 8;
pub(super) const LONGEST_TRY: Duration = Duration::from_secs(5);

pub async fn run(shared: Arc<Shared>) {
    loop {
        if shared.janitor.emptied.lock().is_empty() {
            shared.janitor.work.notified().await;
        }
        tokio::time::sleep(OWN_DELAY / 2).await;
        delete_due(&shared, Duration::ZERO).await;
    }
}

/// Deletes the Leases that are due `within` this time, if they are still empty.
pub async fn delete_due(shared: &Arc<Shared>, within: Duration) {
    let _deleting = shared.janitor.deleting.lock().await;
    let (limit, mut jobs) = (Instant::now() + within, Vec::new());
    shared.janitor.emptied.lock().retain(|location, leases| {
        let due = leases.extract_if(|_, lease| lease.due <= limit);
        let due: Vec<_> = due.map(|(name, lease)| (name, lease.version)).collect();
        let main_is_spare = leases.get(location.name.as_str()).is_some_and(|main| main.is_own);
        if !due.is_empty() {
            jobs.push((location.clone(), due, main_is_spare));
        }
        !leases.is_empty()
    });
    let work = |(location, due, main_is_spare): (
        LeaseLocation,
        Vec<(CompactString, Version)>,
        bool,
    )| async move {
        let delete = async {
            for (name, version) in due.iter().filter(|(name, _)| *name != location.name) {
                shared.requests.delete(&location, name, *version).await?;
            }
            if main_is_spare { Ok(()) } else { delete_main(shared, &location).await }
        };
        if let Err(_) | Ok(Err(Error::Unreachable(_))) = timeout(LONGEST_TRY, delete).await {
            for (name, version) in &due {
                shared.janitor.note(&location, name, *version, Some(OTHERS_DELAY));
            }
        }
    };
    futures::stream::iter(jobs).for_each_concurrent(AT_ONCE, work).await;
}

/// Deletes a key's main Lease if a single read shows that it is empty and that the key has no
/// entries. A process that adds an entry after that read also rewrites the main Lease, so the
/// conditional deletion then fails.
async fn delete_main(shared: &Arc<Shared>, location: &LeaseLocation) -> Result<()> {
    let first = Read { limit: Some(1), ..Read::ALL };
    let snapshot = match shared.caught_up_cache(location).await? {
        Some(cache) => cache.look(location, |leases| leases.snapshot(location, &first))?,
        None => {
            // Two Leases are enough: the main one sorts first, and any other that matches has an
            // entry.
            let options =
                ListParams::default().labels(&location.selector_for(0, Read::END)).limit(2);
            let (mut index, _) = shared
                .requests
                .list(Some(&location.namespace), options, ListFreshness::Seen)
                .await?;
            if index.keys().any(|other| other != location) {
                return Ok(());
            }
            index.remove(location).unwrap_or_default().snapshot(location, &first)?
        }
    };
    match snapshot.main.filter(|main| main.is_empty() && snapshot.entries.is_empty()) {
        Some(main) => shared.requests.delete(location, &main.name, main.version).await,
        None => Ok(()),
    }
}
