//! Moving a `LockBackend` to other storage: what is recorded in the old storage and in the new.

use std::time::Duration;

use crate::lock::{Error, Token};

/// What one of the two storages records about a move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// The locks have left this storage, which must refuse renewals and grants from now on.
    Away,
    /// The locks come to this storage.
    Here {
        /// Every later token must be above this one.
        floor: Token,
        /// New grants wait this long, so that the leases on the old storage can run out. The
        /// Kubernetes store cannot pause.
        pause: Option<Duration>,
        /// The namespaces that may use the locks, for a store that counts tokens per namespace.
        namespaces: Vec<String>,
    },
}

/// The error from storage whose locks have moved away.
pub fn moved_away() -> Error {
    Error::Refused(
        "a LockBackend has moved its locks from this storage; use its new one once it is Ready; \
         only if nobody holds them there, run `dlock init --backend URL --reopen` on this one"
            .into(),
    )
}
