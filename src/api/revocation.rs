//! How `dlock revoke` asks the operator, which alone can reach every backend: by an annotation on
//! the `DistributedLock`, so that whoever may edit a lock may revoke it.

use serde::{Deserialize, Serialize};

/// Starts the name of each such annotation. The rest is used once.
pub const PREFIX: &str = "revoke.dlock.dev/";

/// The annotation's value, in JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    /// Whose grant to revoke.
    pub holder: String,
    /// The tag of the lock, if it has one.
    pub tag: Option<String>,
    /// What the holder is told.
    pub reason: String,
    /// How far it has come.
    #[serde(default)]
    pub stage: Stage,
}

/// How far a [`Revocation`] has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// No operator has seen it.
    #[default]
    Requested,
    /// One replica carries it out. No other does, lest a later grant to the same name be revoked.
    Started,
    /// The holder's renewals are refused.
    Done,
    /// It cannot be done as asked, for this cause.
    Invalid(String),
    /// The backend did not confirm it, for this cause.
    Failed(String),
}
