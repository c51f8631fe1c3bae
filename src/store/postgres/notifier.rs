//! Telling other processes of writes.
//!
//! Transactions that NOTIFY commit one at a time across the whole server. So writes never do it
//! themselves: one task sends the latest news of each key, in a transaction that waits for no disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::notice::{Notice, channel};
use crate::lock::Key;
use crate::store::sql::Pool;

/// Later news should not queue behind a dead connection.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Notifier {
    pool: Arc<Pool>,
    unsent: Mutex<HashMap<Key, Notice>>,
    /// It changes only while `unsent` is locked.
    sending: watch::Sender<bool>,
}

impl Notifier {
    pub fn new(pool: Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool, unsent: Mutex::default(), sending: watch::Sender::new(false) })
    }

    pub fn announce(self: &Arc<Self>, key: Key, notice: Notice) {
        let mut unsent = self.unsent.lock();
        unsent.insert(key, notice);
        if !self.sending.send_replace(true) {
            tokio::spawn(self.clone().send_all());
        }
    }

    pub async fn flush(&self) {
        let mut sending = self.sending.subscribe();
        let _ = timeout(FLUSH_TIMEOUT, sending.wait_for(|sending| !sending)).await;
    }

    async fn send_all(self: Arc<Self>) {
        while let Some(notices) = self.take_unsent() {
            let Some(marker) = self.pool.primary.marker() else { continue };
            let script = format!(
                "SET LOCAL synchronous_commit = off; \
                 SELECT count(pg_notify('{}', payload)) FROM unnest(ARRAY['{}']) AS payload;",
                channel(&marker),
                notices.iter().map(|(key, notice)| notice.payload(key)).format("','"),
            );
            // A notice that is lost only makes a waiter late.
            if let Ok(Err(error)) = timeout(SEND_TIMEOUT, self.pool.run(&script)).await {
                tracing::debug!(%error, "cannot notify waiters");
            }
        }
    }

    fn take_unsent(&self) -> Option<HashMap<Key, Notice>> {
        let mut unsent = self.unsent.lock();
        if unsent.is_empty() {
            self.sending.send_replace(false);
            return None;
        }
        Some(std::mem::take(&mut unsent))
    }
}
