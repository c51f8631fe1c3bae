//! A nested `dlock run` of a lock that an outer one holds.
//!
//! The variable `DLOCK_HELD` lists the held locks, each with its watchdog. The variable alone
//! proves nothing, since it can be saved or passed elsewhere. So the nested process must also
//! descend from that watchdog, which kills all its descendants before the lock moves on.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use itertools::Itertools;

use super::procfs::{self, Stat};
use crate::lock::{ClaimMode, Slot, Token};

pub(super) const VARIABLE: &str = "DLOCK_HELD";

/// A lock that a command runs under.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HeldLock {
    /// From [`identity`].
    pub identity: String,
    pub mode: ClaimMode,
    pub token: Token,
    pub slot: Slot,
    pub name: String,
    pub tag: Option<String>,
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

    /// The lock's name in `DLOCK_FENCING_TOKENS`.
    pub(super) fn name_with_tag(&self) -> String {
        self.tag.as_ref().map_or_else(|| self.name.clone(), |tag| format!("{}/{tag}", self.name))
    }

    /// The value of [`VARIABLE`] for a command that runs under `watchdog` with these locks.
    pub(super) fn listing(locks: &[Self], watchdog: Stat) -> String {
        let entry = |held| {
            let entry = postcard::to_stdvec(&(watchdog.pid.as_raw(), watchdog.started, held));
            URL_SAFE_NO_PAD.encode(entry.expect("plain data can be encoded"))
        };
        let entry = locks.iter().map(entry).join(",");
        match std::env::var(VARIABLE) {
            Ok(outer) => format!("{entry},{outer}"),
            Err(_) => entry,
        }
    }
}
