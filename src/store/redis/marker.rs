//! The marker, which says which server and epoch the entries belong to.

mod rules;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::rules::MarkerInput;
use super::server_info::ServerInfo;
use crate::lock::{Error, Instant, Result, Version};
use crate::store::failover::Lineage;
use crate::store::{DEFAULT_MAX_LEASE, PauseTimer};

const FORMAT: u32 = 2;
/// Format 1 has the same marker, but keeps all of a key's claims in one record.
const OLD_FORMAT: u32 = 1;
/// The longest lease allowed on Redis. A pause of this length is therefore enough when the
/// backend's own limit has been lost.
pub const LEASE_LIMIT: Duration = DEFAULT_MAX_LEASE;
const LEASE_LIMIT_MS: u64 = LEASE_LIMIT.as_millis() as u64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    format: u32,
    /// Some keys may still have a record in format 1, so no step may be taken yet.
    #[serde(default)]
    pub upgrading: bool,
    pub storage_id: String,
    pub run_id: String,
    replication_id: String,
    pub epoch_start: Version,
    /// No lock is known to have been granted here, so `dlock init` may skip the pause.
    first_use: bool,
    /// The pause that must pass before any new grant.
    pause: Option<Delay>,
    pub max_lease_ms: u64,
    /// The longest lease that may still be running, and so the time that a pause must cover.
    promised_ms: u64,
    /// Set when the lease limit is lowered. Once this delay has passed, the longer leases have run
    /// out and `promised_ms` can come down too.
    lowering: Option<Delay>,
    /// The most replicas that were online at once since the last promotion.
    pub replicas: u32,
    #[serde(default)]
    pub lineage: Lineage,
}

/// A wait that each process times on its own clock, from when it first sees this `id`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Delay {
    id: String,
    ms: u64,
}

impl Marker {
    pub fn decode(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        const DAMAGED: &str = "dlock's marker in Redis is damaged";
        let damaged = |_| Error::Corrupt(DAMAGED.into());
        let Header { format } = serde_json::from_slice(json).map_err(damaged)?;
        if ![OLD_FORMAT, FORMAT].contains(&format) {
            return Err(Error::Corrupt(format!(
                "dlock's data in Redis has format {format}, and this release reads format {FORMAT}"
            )));
        }
        let mut marker: Self = serde_json::from_slice(json).map_err(damaged)?;
        marker.upgrading |= format == OLD_FORMAT;
        let delays = marker.pause.iter().chain(&marker.lowering).map(|delay| delay.ms);
        let mut times = delays.chain([marker.max_lease_ms, marker.promised_ms]);
        // A damaged number must not be carried forward: tokens start from `epoch_start` and never
        // come down again, and the times decide how long grants pause.
        if marker.epoch_start >= 1 << 53 || times.any(|ms| ms > LEASE_LIMIT_MS) {
            return Err(Error::Corrupt(DAMAGED.into()));
        }
        Ok(marker)
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a marker is plain data")
    }

    pub fn max_lease(&self) -> Duration {
        Duration::from_millis(self.max_lease_ms)
    }

    /// When the pause ends for this process, if there is one.
    pub fn pause_ends(&self, timer: &PauseTimer, now: Instant) -> Option<Instant> {
        let Delay { id, ms } = self.pause.as_ref()?;
        let length = Duration::from_millis(*ms) + self.connection_age().unwrap_or_default();
        Some(now + timer.remaining(id, length, now))
    }

    /// See [`Lineage::connection_age`].
    pub fn connection_age(&self) -> Option<Duration> {
        self.lineage.connection_age(Duration::from_millis(self.promised_ms))
    }

    /// When the marker next needs an update because one of its delays ends.
    pub fn next_change(&self, timer: &PauseTimer, now: Instant) -> Option<Instant> {
        let lowered = self.lowering.as_ref().map(|delay| delay.ends(timer, now));
        self.pause_ends(timer, now).into_iter().chain(lowered).min()
    }

    /// Whether `server` has had every write since this marker was made.
    pub fn belongs_to(&self, server: &ServerInfo) -> bool {
        // A new replication id alone does not mean a failover: the id also changes when a first
        // replica attaches, or long after the last one has left. Only a promotion leaves a former
        // id. That reveals a fail-back to this same server, whose run id has not changed.
        self.run_id == server.run_id
            && (self.replication_id == server.replication_id
                || server.former_replication_id.is_none())
    }
}

impl Delay {
    fn ends(&self, timer: &PauseTimer, now: Instant) -> Instant {
        now + timer.remaining(&self.id, Duration::from_millis(self.ms), now)
    }
}

#[cfg(test)]
mod tests;
