//! Whether a claim shares the lock.

use serde::{Deserialize, Serialize};

/// Which other holders a claim may hold the lock together with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ClaimMode {
    /// Takes one of the lock's permits, and never holds beside a shared holder.
    #[default]
    Exclusive,
    /// Holds the lock together with other shared holders.
    Shared,
}
