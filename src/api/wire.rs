//! The claim API's requests and answers, as JSON has them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use super::mode::Mode;
use super::overview::Overview;
use crate::lock::{self, Grant, Record, Token};

/// The `User-Agent` of dlock's own client.
pub const USER_AGENT: &str = "dlock";

/// The audience of the ServiceAccount tokens that callers show.
pub const AUDIENCE: &str = "dlock";
/// The longest `wait` of one request.
pub const MAX_WAIT: Duration = Duration::from_secs(300);
/// The largest request body.
pub const MAX_BODY_BYTES: usize = 16 * 1024;

/// What a claim asks for. Holder, mode and priority are fixed when it joins.
// Unknown fields are refused, because a misspelt token would turn a renewal into a new claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClaimRequest {
    /// The name that people see. By default the pod's, or else the ServiceAccount's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "operator", schema(min_length = 1, max_length = 253))]
    pub holder: Option<String>,
    /// By default `Exclusive`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Higher goes first. By default 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// Only renew the grant with this token, and never join the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "operator", schema(value_type = Option<u64>))]
    pub fencing_token: Option<Token>,
    /// False keeps the pod unmarked until a renewal says otherwise. By default true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<bool>,
}

/// Where a claim stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(tag = "state")]
pub enum ClaimAnswer {
    /// It holds the lock: status 200.
    Held(Held),
    /// It is in the queue: status 202.
    Waiting(Queue),
}

/// A grant or its renewal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Held {
    /// Below 2^53, and for an exclusive holder above that of every earlier holder.
    pub fencing_token: u64,
    /// On a lock with several permits, a number from 0 that no other holder has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<u32>,
    /// The holder may work until this long after it sent the request.
    pub valid_for_ms: u64,
    /// How much time each renewal buys.
    pub lease_ms: u64,
}

/// What stands between a claim and the lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    /// The claim's place among the waiters, from 1.
    pub position: usize,
    /// Who holds the lock.
    pub holders: Vec<Holder>,
    /// A waiter that does not ask again within this time is dropped.
    pub lease_ms: u64,
    /// How much longer grants are paused, after the backend may have lost writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_for_ms: Option<u64>,
    /// A holder looks dead, and waiting this long would prove it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worth_watching_ms: Option<u64>,
}

/// A holder, as others see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// The name that it gave.
    pub name: String,
    /// Its fencing token; 0 for a program that locks another way.
    pub fencing_token: u64,
    /// Its number, on a lock with several permits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<u32>,
    /// Exclusive or shared.
    pub mode: Mode,
    /// When it was granted.
    #[cfg_attr(feature = "operator", schema(value_type = String, format = DateTime))]
    pub since: jiff::Timestamp,
    /// The cluster whose operator made the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Set when it has finished, and the lock stays taken until this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "operator", schema(value_type = Option<String>, format = DateTime))]
    pub kept_until: Option<jiff::Timestamp>,
}

/// A waiter, as others see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub struct Waiter {
    /// The name that it gave.
    pub name: String,
    /// Exclusive or shared.
    pub mode: Mode,
    /// Higher goes first.
    pub priority: i32,
}

/// Who holds a lock and who waits for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub struct LockState {
    /// Changes when holders or waiters do. Pass it as `after`; it has no order.
    pub version: String,
    /// The lock's key, as the backend has it. Whoever takes several locks takes them in the order of their keys, and then of their backends.
    #[serde(default)]
    pub key: String,
    /// The LockBackend's name, or `kubernetes` for the built-in backend.
    #[serde(default)]
    pub backend: String,
    /// The holders.
    pub holders: Vec<Holder>,
    /// The waiters, the next one first.
    pub waiters: Vec<Waiter>,
    /// With `full=true`: the key with all its tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overview: Option<Overview>,
}

impl LockState {
    /// The `version` of a record.
    pub fn version_of(record: &Record) -> String {
        record.fingerprint().to_string()
    }
}

impl From<&Record> for LockState {
    fn from(record: &Record) -> Self {
        let waiter = |claim: &lock::Claim| Waiter {
            name: claim.request.holder.to_string(),
            mode: claim.request.mode.into(),
            priority: claim.request.priority,
        };
        Self {
            version: Self::version_of(record),
            key: String::new(),
            backend: String::new(),
            holders: record.holders().iter().map(|c| lock::HolderInfo::from(c).into()).collect(),
            waiters: record.waiters().iter().map(waiter).collect(),
            overview: None,
        }
    }
}

/// Rounds down, so that a client is never told that it has more time than it does.
fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl From<Mode> for lock::ClaimMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Exclusive => Self::Exclusive,
            Mode::Shared => Self::Shared,
        }
    }
}

impl From<Grant> for Held {
    fn from(grant: Grant) -> Self {
        Self {
            fencing_token: grant.token,
            slot: grant.slot,
            valid_for_ms: millis(grant.valid_for),
            lease_ms: millis(grant.lease),
        }
    }
}

impl From<Held> for Grant {
    fn from(held: Held) -> Self {
        Self {
            token: held.fencing_token,
            slot: held.slot,
            valid_for: Duration::from_millis(held.valid_for_ms),
            lease: Duration::from_millis(held.lease_ms),
        }
    }
}

impl From<lock::QueueStatus> for Queue {
    fn from(queue: lock::QueueStatus) -> Self {
        Self {
            position: queue.position,
            holders: queue.holders.into_iter().map(Holder::from).collect(),
            lease_ms: millis(queue.lease),
            paused_for_ms: queue.paused_for.map(millis),
            worth_watching_ms: queue.worth_watching.map(millis),
        }
    }
}

impl From<Queue> for lock::QueueStatus {
    fn from(queue: Queue) -> Self {
        Self {
            position: queue.position,
            holders: queue.holders.into_iter().map(lock::HolderInfo::from).collect(),
            lease: Duration::from_millis(queue.lease_ms),
            paused_for: queue.paused_for_ms.map(Duration::from_millis),
            worth_watching: queue.worth_watching_ms.map(Duration::from_millis),
        }
    }
}

impl From<lock::HolderInfo> for Holder {
    fn from(holder: lock::HolderInfo) -> Self {
        Self {
            name: holder.name,
            fencing_token: holder.token,
            slot: holder.slot,
            mode: holder.mode.into(),
            since: holder.since.timestamp(),
            cluster: holder.cluster,
            kept_until: holder.kept_until.map(lock::WallTime::timestamp),
        }
    }
}

impl From<Holder> for lock::HolderInfo {
    fn from(holder: Holder) -> Self {
        Self {
            name: holder.name,
            token: holder.fencing_token,
            slot: holder.slot,
            mode: holder.mode.into(),
            since: holder.since.into(),
            cluster: holder.cluster,
            kept_until: holder.kept_until.map(Into::into),
        }
    }
}
