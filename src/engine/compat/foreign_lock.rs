//! Naming and reading the foreign lock of a key.

use std::sync::Arc;
use std::time::Duration;

use super::acquisition_times::AcquisitionTimes;
use super::view::{self, ForeignLockState};
use crate::engine::timeout::with_timeout;
use crate::host::Host;
use crate::lock::{Error, Key, Record, Result, Ticket};
use crate::store::{Backend, Compatibility, ForeignHolder, ForeignLocks};

/// How often the claim whose turn it is tries to take the foreign lock.
pub(super) const POLL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct Compat {
    pub(super) inner: Arc<dyn Backend>,
    pub(super) kind: Compatibility,
    pub(super) foreign: Arc<dyn ForeignLocks>,
    pub(super) host: Arc<dyn Host>,
    pub(super) acquisition_times: Arc<AcquisitionTimes>,
}

/// The other programs' name for a lock.
pub(super) fn name(key: &Key) -> String {
    [key.name(), key.tag().unwrap_or_default()].concat()
}

impl Compat {
    /// The owner value that dlock writes into the foreign lock for this claim. It is a hash, so
    /// every process derives the same value, and nobody can recover the claim's id from it.
    pub(super) fn owner_value(&self, key: &Key, ticket: &Ticket) -> String {
        let claim = [key.as_stored(), ticket.id.as_str(), ticket.owner.as_str()].join("\0");
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, claim.as_bytes());
        self.foreign
            .owner_value(digest.as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes))
    }

    pub(super) async fn read_holder(&self, key: &Key) -> Result<Option<ForeignHolder>> {
        with_timeout(&*self.host, self.foreign.read_holder(&name(key))).await
    }

    /// Reads the foreign lock once, and adjusts the record to show who really holds the lock.
    pub(super) async fn with_foreign_holder(
        &self,
        key: &Key,
        record: Arc<Record>,
    ) -> Result<Arc<Record>> {
        if key.is_heartbeat() {
            return Ok(record);
        }
        let mut foreign_holder = match self.read_holder(key).await {
            // No foreign lock can have this name, so its claims were made without compatibility.
            Err(Error::Invalid(_)) => return Ok(record),
            found => found?,
        };
        let hold = record.holders().first().map_or(ForeignLockState::Pending, |claim| {
            let owner_value = self.owner_value(key, &claim.request.ticket);
            match foreign_holder.take_if(|foreign_holder| foreign_holder.owner_value == owner_value)
            {
                Some(_) => ForeignLockState::Taken,
                None if view::is_known_taken(claim) => {
                    ForeignLockState::Lost(view::why_lost(self.kind, foreign_holder.as_ref()))
                }
                None => ForeignLockState::Pending,
            }
        });
        let foreign =
            foreign_holder.map(|found| view::claim_of(self.kind, &found, self.host.wall()));
        Ok(Arc::new(view::show(&record, &hold, foreign)))
    }
}
