//! What a slot knows of its key's record.

use std::sync::Arc;

use bytes::Bytes;

use super::Moment;
use crate::engine::monitor::Monitor;
use crate::lock::{Instant, Record, Result, Sightings, Version};
use crate::store::Stored;

/// Before the store was asked, the record is taken to be absent: a wrong guess costs one conflict.
#[derive(Default)]
pub struct View {
    record: Arc<Record>,
    /// The write that left the key as it is. None when it was found absent, or never looked at.
    last_write: Option<Version>,
    bytes: usize,
    sightings: Sightings,
    monitors: Vec<Arc<Monitor>>,
    doubted: bool,
    checked_at: Option<Instant>,
    changed_at: Instant,
}

impl View {
    pub fn record(&self) -> &Arc<Record> {
        &self.record
    }

    /// The version that a write must expect.
    pub fn version(&self) -> Option<Version> {
        self.last_write.filter(|_| !self.record.claims.is_empty())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_known(&self) -> bool {
        self.checked_at.is_some()
    }

    pub fn checked_at(&self) -> Instant {
        self.checked_at.unwrap_or_default()
    }

    pub fn changed_at(&self) -> Instant {
        self.changed_at
    }

    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted
    }

    /// Takes what the store has. It may be older than what was known, after a failover.
    pub fn read(&mut self, stored: Option<Stored>, moment: &Moment) -> Result<()> {
        match stored {
            stored if stored.as_ref().map(|stored| stored.version) == self.version() => {}
            Some(Stored { version, value }) => {
                self.replace(Record::decode(&value, version)?, Some(version), value.len(), moment);
            }
            None => self.replace(Record::default(), None, 0, moment),
        }
        self.confirm(moment);
        Ok(())
    }

    pub fn wrote(&mut self, mut record: Record, version: Version, bytes: usize, moment: &Moment) {
        record.number_grants(version);
        self.replace(record, Some(version), bytes, moment);
        self.confirm(moment);
    }

    /// Takes news of a write if it is surely newer than what is known, and says whether it did.
    pub fn hear(&mut self, version: Version, value: Option<Bytes>, moment: &Moment) -> bool {
        if self.last_write.is_some_and(|known| version <= known) {
            return false;
        }
        let record = value.as_ref().map_or(Ok(Record::default()), |v| Record::decode(v, version));
        match record {
            Ok(record) if self.last_write.is_some() => {
                self.replace(record, Some(version), value.map_or(0, |value| value.len()), moment);
                true
            }
            _ => {
                self.doubt();
                false
            }
        }
    }

    /// When each claim counts as expired, as far as is known.
    pub fn expiries<'a>(&'a self, moment: &Moment) -> impl Iterator<Item = Option<Instant>> + 'a {
        let now = moment.now;
        let own_expiries = self.sightings.expiries(&self.record, now, moment.wall);
        self.record.claims.iter().zip(own_expiries).map(move |(claim, own)| {
            own.or_else(|| {
                let heartbeat = claim.request.heartbeat.as_ref()?;
                self.monitors.iter().any(|m| m.watches(heartbeat) && m.has_ended()).then_some(now)
            })
        })
    }

    /// Starts watching the heartbeats that the record's claims live by, and stops watching others.
    pub fn monitor_heartbeats(&mut self, moment: &Moment) {
        let heartbeats = || self.record.claims.iter().filter_map(|c| c.request.heartbeat.as_ref());
        self.monitors.retain(|monitor| heartbeats().any(|heartbeat| monitor.watches(heartbeat)));
        for heartbeat in heartbeats() {
            if !self.monitors.iter().any(|monitor| monitor.watches(heartbeat)) {
                self.monitors.push(Monitor::of(moment.core, heartbeat));
            }
        }
    }

    fn confirm(&mut self, moment: &Moment) {
        self.doubted = false;
        self.checked_at = Some(moment.now);
    }

    fn replace(&mut self, record: Record, write: Option<Version>, bytes: usize, moment: &Moment) {
        self.sightings.see(&record, moment.now);
        self.record = Arc::new(record);
        self.last_write = write;
        self.bytes = bytes;
        self.changed_at = moment.now;
    }
}
