//! What `dlock status` has found. Scripts read these fields.

use jiff::Timestamp;
use serde::Serialize;

use crate::lock::Mode;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub locks: Vec<Lock>,
    pub backends: Vec<Backend>,
    /// What is left out, and how to see it.
    pub notes: Vec<String>,
    /// What could not be read.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lock {
    /// Set for a DistributedLock.
    pub namespace: Option<String>,
    pub name: String,
    pub tag: Option<String>,
    pub key: Option<String>,
    pub backend: String,
    /// Why a DistributedLock is not `Ready`.
    pub not_ready: Option<String>,
    pub holders: Vec<Claim>,
    pub waiters: usize,
    /// The waiters, the next one first. Empty if only their number is known.
    pub queue: Vec<Claim>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub name: String,
    pub mode: Mode,
    pub priority: Option<i32>,
    pub fencing_token: Option<u64>,
    pub since: Option<Timestamp>,
    pub renewed_at: Option<Timestamp>,
    pub cluster: Option<String>,
    pub pod: Option<String>,
    /// Its last renewal is more than a lease ago, by the wall clock.
    pub overdue: bool,
    /// The reason that was given.
    pub revoked: Option<String>,
    pub kept_until: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    pub name: String,
    pub not_ready: Option<String>,
    pub server_version: Option<String>,
    pub paused_until: Option<Timestamp>,
    pub warnings: Vec<String>,
}

impl Report {
    /// The same without what changes by time alone, to tell whether there is news.
    pub fn without_renewals(&self) -> Self {
        let mut report = self.clone();
        for lock in &mut report.locks {
            lock.holders
                .iter_mut()
                .chain(&mut lock.queue)
                .for_each(|claim| claim.renewed_at = None);
        }
        for until in report.backends.iter_mut().filter_map(|backend| backend.paused_until.as_mut())
        {
            *until = Timestamp::UNIX_EPOCH;
        }
        report
    }
}
