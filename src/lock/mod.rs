//! What a lock is: an ordered queue of expiring claims, and the rules that say who holds it.
//!
//! Nothing here does I/O or reads a clock. Time comes in as an argument.

mod claim;
mod codec;
mod deadline;
mod error;
pub mod format1;
mod grant;
mod key;
mod record;
mod text;
mod time;

#[cfg(test)]
mod tests;

pub use claim::{
    Claim, ClaimMode, Ending, HeartbeatRef, Holding, MAX_CLAIMS, MAX_HOLDER_BYTES, MAX_ID_BYTES,
    MIN_LEASE, Request, Ticket, Token, detail,
};
pub use codec::{StoredClaim, seal, unseal};
pub use deadline::{Deadline, Grant};
pub use error::{Error, Message, Result, with_causes};
pub use grant::{Rank, admitted, in_the_way, out_of_turn};
pub use key::{Key, MAX_NAME_BYTES, MAX_TAG_BYTES};
pub use record::{ClaimStatus, HolderInfo, QueueStatus, Record, Version};
pub use text::{is_unsafe_to_print, printable};
pub use time::{Instant, WallTime};
