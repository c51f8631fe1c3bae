//! Deleting emptied Leases. They stay a moment, since a busy key is about to be written again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{DeleteParams, Preconditions};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Shared;
use crate::lock::{Key, Version};

/// How long a Lease stays that this process emptied.
pub const OWN_DELAY: Duration = Duration::from_secs(1);
/// How long one stays that another emptied, and may have died before deleting.
pub const OTHERS_DELAY: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
const LONGEST_DELETE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Janitor {
    emptied: Mutex<HashMap<Key, (Version, Instant)>>,
    work: Notify,
}

impl Janitor {
    /// The version of the key's Lease, if it was last seen empty.
    pub fn emptied(&self, key: &Key) -> Option<Version> {
        self.emptied.lock().get(key).map(|(version, _)| *version)
    }

    /// Notes a write, unless a later one is known.
    pub fn note(&self, key: &Key, version: Version, empty: bool, delay: Duration) {
        let mut emptied = self.emptied.lock();
        let due = Instant::now() + delay;
        match emptied.get_mut(key) {
            Some((known, _)) if *known > version => {}
            Some((known, known_due)) if *known == version && empty => {
                *known_due = due.min(*known_due)
            }
            _ if empty => {
                emptied.insert(key.clone(), (version, due));
                self.work.notify_one();
            }
            _ => drop(emptied.remove(key)),
        }
    }
}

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
pub async fn delete_due(shared: &Shared, within: Duration) {
    let limit = Instant::now() + within;
    let due: Vec<_> =
        shared.janitor.emptied.lock().extract_if(|_, (_, due)| *due <= limit).collect();
    let delete = |(key, (version, _)): (Key, (Version, Instant))| async move {
        let place = shared.place(&key);
        let unchanged = Preconditions { resource_version: Some(version.to_string()), uid: None };
        let options = DeleteParams::default().preconditions(unchanged);
        let Ok(leases) = shared.connection.leases(Some(&place.namespace)) else { return };
        match tokio::time::timeout(LONGEST_DELETE, leases.delete(&place.name, &options)).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.code < 429 => {}
            _ => shared.janitor.note(&key, version, true, OTHERS_DELAY),
        }
    };
    futures::stream::iter(due).for_each_concurrent(AT_ONCE, delete).await;
}
