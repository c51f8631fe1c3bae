//! How a history is stored: as JSON in an annotation of a Lease, in the lock's namespace.
//!
//! The operator may write Leases in every namespace already, whichever backend a lock uses. These
//! Leases lack the label of the Kubernetes store, so no replica watches them or keeps them in memory.

use aws_lc_rs::digest::{SHA256, digest};
use itertools::Itertools;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::key_history::{History, HistoryId};
use crate::lock::{Error, Result, WallTime};

const ANNOTATION: &str = "dlock.dev/history";
/// Its value is the digest of the key, by which the history of a deleted lock can be found.
const KEY_LABEL: &str = "dlock.dev/history-of";
/// Its value is the time of the last write, in seconds since 1970.
const WRITTEN_LABEL: &str = "dlock.dev/history-written";

/// What the annotation holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredHistory {
    /// Whose history this is.
    pub id: HistoryId,
    /// When it was first written.
    pub began: WallTime,
    /// When it was last written.
    pub written: WallTime,
    /// The grants and gaps.
    pub history: History,
}

/// The name of the Lease that holds this history.
pub fn name(backend: &str, key: &str) -> String {
    format!("dlock-history-{}", short_digest(&format!("{backend}/{key}")))
}

/// Selects the histories of any of these keys, on every backend.
pub fn selector_for(keys: &[&str]) -> String {
    format!("{KEY_LABEL} in ({})", keys.iter().map(|key| short_digest(key)).join(","))
}

/// Selects the histories that were last written before `time`.
pub fn selector_before(time: WallTime) -> String {
    format!("{WRITTEN_LABEL}<{}", time.0 / 1000)
}

fn short_digest(text: &str) -> String {
    let digest = digest(&SHA256, text.as_bytes());
    digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).join("")
}

impl StoredHistory {
    /// Reads the history in `lease`.
    pub fn read(lease: &Lease) -> Result<Self> {
        let json = lease.annotations().get(ANNOTATION).map_or("", String::as_str);
        serde_json::from_str(json).map_err(|_| {
            Error::Corrupt(format!(
                "the history in the Lease {} is damaged; the operator begins it again at the \
                 lock's next grant",
                lease.name_any()
            ))
        })
    }

    /// Puts the history into `lease`, which is a new one or the one that it was read from.
    pub fn write(&self, lease: &mut Lease) {
        let key = self.id.key.name();
        lease.metadata.name = Some(name(&self.id.backend, key));
        lease.labels_mut().extend([
            (KEY_LABEL.to_owned(), short_digest(key)),
            (WRITTEN_LABEL.to_owned(), (self.written.0 / 1000).to_string()),
        ]);
        let json = serde_json::to_string(self).expect("a history has only strings and numbers");
        lease.annotations_mut().insert(ANNOTATION.to_owned(), json);
    }
}
