//! A key in full, with its tags: what `dlock status` reads from a backend, or from the operator.

#[cfg(feature = "operator")]
mod read;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[cfg(feature = "operator")]
pub(crate) use self::read::Reader;
use super::mode::Mode;

/// A lock's key, with each of its tags that is in use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub struct Overview {
    /// The key, as the backend has it.
    pub key: String,
    /// The LockBackend's name, or `kubernetes` for the built-in backend.
    pub backend: String,
    /// The DistributedLocks in the namespace that have this backend and key.
    pub objects: Vec<String>,
    /// The claims without a tag, if there are any, and then those of each tag.
    pub records: Vec<RecordDetails>,
    /// Whether more tags are in use than `records` lists.
    pub truncated: bool,
    /// Whether the backend has paused its grants, because it may have forgotten a holder.
    pub paused: bool,
}

/// The claims on a key, or on one of its tags.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
pub struct RecordDetails {
    /// The tag, if there is one.
    pub tag: Option<String>,
    /// The holders.
    pub holders: Vec<ClaimDetails>,
    /// The waiters, the next one first.
    pub waiters: Vec<ClaimDetails>,
    /// Why the claims could not be read. The lock may be held although `holders` is empty.
    pub error: Option<String>,
}

/// A holder or a waiter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ClaimDetails {
    /// The name that it gave.
    pub name: String,
    /// Exclusive or shared.
    pub mode: Mode,
    /// Higher goes first.
    pub priority: Option<i32>,
    /// A waiter's place in the queue, from 1.
    pub position: Option<usize>,
    /// A holder's fencing token; 0 for a program that locks another way.
    pub fencing_token: Option<u64>,
    /// A holder's number, on a lock with several permits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<u32>,
    /// When it was granted.
    #[cfg_attr(feature = "operator", schema(value_type = Option<String>, format = DateTime))]
    pub since: Option<Timestamp>,
    /// When it was last renewed.
    #[cfg_attr(feature = "operator", schema(value_type = Option<String>, format = DateTime))]
    pub renewed_at: Option<Timestamp>,
    /// The cluster whose operator made the claim.
    pub cluster: Option<String>,
    /// The namespace and name of the pod that the claim is for.
    pub pod: Option<String>,
    /// The DistributedLock that the claim was made through, if that is one of those listed.
    pub object: Option<String>,
    /// Whether its last renewal is more than a lease ago, by the wall clock.
    pub overdue: bool,
    /// The reason that was given, if it has been revoked.
    pub revoked: Option<String>,
    /// Set when it has finished, and the lock stays taken until this time.
    #[cfg_attr(feature = "operator", schema(value_type = Option<String>, format = DateTime))]
    pub kept_until: Option<Timestamp>,
    /// Set when it took the lock with `dlock acquire`, and holds it until this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "operator", schema(value_type = Option<String>, format = DateTime))]
    pub held_until: Option<Timestamp>,
}
