//! A nested `dlock run` of a lock that an outer one holds.
//!
//! The variable `DLOCK_HELD` lists the held locks, each with its watchdog. The variable alone
//! proves nothing, since it can be saved or passed elsewhere. So the nested process must also
//! descend from that watchdog, which kills all its descendants before the lock moves on.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::procfs::{self, Stat};
use crate::lock::{ClaimMode, Token};

pub(super) const VARIABLE: &str = "DLOCK_HELD";

/// A lock that a command runs under.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HeldLock {
    /// From [`identity`].
    pub identity: String,
    pub mode: ClaimMode,
    pub token: Token,
    pub name: String,
    pub holder: String,
}

/// A hash that identifies a lock without revealing `place`, a URL that may contain a password.
pub fn identity(place: &str, key: &str) -> String {
    URL_SAFE_NO_PAD.encode(digest(&SHA256, [place, key].join("\0").as_bytes()))
}

impl HeldLock {
    /// The grant of this lock that this process runs under, if any.
    pub fn find(identity: &str) -> Option<Self> {
        let listed = std::env::var(VARIABLE).ok()?;
        listed.split(',').find_map(|entry| {
            let bytes = URL_SAFE_NO_PAD.decode(entry).ok()?;
            let (pid, started, held): (i32, u64, Self) = postcard::from_bytes(&bytes).ok()?;
            let is_watchdog = |stat: Stat| stat.pid.as_raw() == pid && stat.started == started;
            (held.identity == identity && procfs::ancestors().any(is_watchdog)).then_some(held)
        })
    }

    /// The value of [`VARIABLE`] for a command under `watchdog`.
    pub(super) fn listing(&self, watchdog: Stat) -> String {
        let entry = postcard::to_stdvec(&(watchdog.pid.as_raw(), watchdog.started, self));
        let entry = URL_SAFE_NO_PAD.encode(entry.expect("plain data can be encoded"));
        match std::env::var(VARIABLE) {
            Ok(outer) => format!("{entry},{outer}"),
            Err(_) => entry,
        }
    }
}
