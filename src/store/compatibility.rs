//! The other ways of locking that dlock can share a lock with.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::lock::{Error, Result, printable};

/// Another program's way of locking. Its name for a lock is the key followed directly by the tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "operator", derive(schemars::JsonSchema))]
#[allow(missing_docs, reason = "a structural schema cannot describe each value")]
#[non_exhaustive]
pub enum Compatibility {
    #[cfg_attr(doc, doc = "A table with a row for each held lock, on PostgreSQL or MySQL.")]
    LockTable,
    #[cfg_attr(doc, doc = "ShedLock's table, on PostgreSQL or MySQL.")]
    ShedLock,
    #[cfg_attr(doc, doc = "A key that is set with `SET NX`, on Redis.")]
    SetNX,
    #[cfg_attr(doc, doc = "Curator's mutex, on ZooKeeper.")]
    Curator,
    #[cfg_attr(doc, doc = "client-go's leader election, on Kubernetes.")]
    ClientGo,
}

impl Compatibility {
    /// Every supported format.
    pub const ALL: [Self; 5] =
        [Self::LockTable, Self::ShedLock, Self::SetNX, Self::Curator, Self::ClientGo];
}

impl fmt::Display for Compatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for Compatibility {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let named = |known: &Self| known.to_string().eq_ignore_ascii_case(typed.trim());
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            let (typed, known) = (printable(typed), Self::ALL.iter().join(", "));
            Error::Invalid(format!("the compatibility \"{typed}\" is not one of {known}"))
        })
    }
}
