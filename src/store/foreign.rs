//! Another program's locks, in that program's own format.

use std::time::Duration;

use async_trait::async_trait;

use crate::lock::{Result, WallTime};

const OWNER_VALUE_PREFIX: &str = "dlock-";

/// One format of foreign lock. An `owner_value` is what dlock writes into the lock to
/// show which claim has it.
///
/// Every call is safe to repeat, and none changes a live lock that has another owner value.
#[async_trait]
pub trait ForeignLocks: Send + Sync + 'static {
    /// The owner value of the claim with this digest.
    fn owner_value(&self, digest: u128) -> String {
        ForeignHolder::owner_value_of(digest)
    }

    /// Takes the lock for at least `ttl`, if it is free or already has this owner value.
    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome>;

    /// Makes the lock last at least `ttl` more, if it has this owner value. It never takes a lock.
    async fn extend(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome>;

    /// Frees the lock once the time `after` has passed, if it has this owner value.
    async fn release(&self, name: &str, owner_value: &str, after: Duration) -> Result<()>;

    /// Reads who has the lock, and writes nothing.
    async fn read_holder(&self, name: &str) -> Result<Option<ForeignHolder>>;

    /// Fails if the way in which the foreign locks are set up does not let dlock share them.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Closes idle connections.
    async fn flush(&self) {}
}

/// The result of taking or extending a foreign lock.
#[derive(Clone, Debug)]
pub enum ForeignOutcome {
    /// The lock has our owner value, for the time that was asked.
    Ours,
    /// The lock does not have our owner value. This is its holder, if it has one.
    Missed(Option<ForeignHolder>),
}

/// The holder of a foreign lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignHolder {
    /// The owner value that the holder wrote into the lock.
    pub owner_value: String,
    /// Whether dlock wrote that owner value.
    pub is_dlock: bool,
    /// When the holder took the lock, if the format records that.
    pub since: Option<WallTime>,
    /// Set when the holder looks dead by the wall clock. Waiting this long would prove whether its
    /// lock has expired.
    pub worth_watching: Option<Duration>,
}

impl ForeignHolder {
    /// The default owner value of the claim with this digest.
    pub fn owner_value_of(digest: u128) -> String {
        format!("{OWNER_VALUE_PREFIX}{digest:032x}")
    }

    /// The holder of a lock in a format that uses the default owner values.
    pub fn new(owner_value: &str, since: Option<WallTime>) -> Self {
        let is_dlock = owner_value.strip_prefix(OWNER_VALUE_PREFIX).is_some_and(|rest| {
            rest.len() == 32 && rest.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        Self { owner_value: owner_value.to_owned(), is_dlock, since, worth_watching: None }
    }
}
