//! What the operator remembers of grants: a log line for each, and a history for each key.
//!
//! The claim API and the reconciler each see some of a key's grants, on different replicas. Each
//! adds what it sees to its replica's [`Backlog`], and the replica later merges that into the
//! stored [`History`]. A grant that several of them report becomes one [`Row`].

mod backlog;
mod gap;
mod key_history;
pub mod lease;
mod log;
mod row;

pub use self::backlog::{Backlog, Unwritten};
pub use self::gap::{Gap, GapCause};
pub use self::key_history::{History, HistoryId, HolderCheck, MOST_BYTES, MOST_ROWS};
#[cfg(feature = "internals")]
pub use self::log::LeftOut;
pub use self::log::{GrantEvent, GrantLog};
pub use self::row::{End, Moment, Row, cause};
