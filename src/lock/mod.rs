//! What a lock is: an ordered queue of expiring claims, and the rules that say who holds it.
//!
//! Nothing here does I/O or reads a clock. Time comes in as an argument.

mod back_off;
mod claim;
mod codec;
mod deadline;
mod error;
pub mod format1;
mod grant;
mod input;
mod key;
mod mode;
mod record;
pub mod shards;
mod status;
mod text;
mod time;
mod token;

#[cfg(test)]
mod tests;

pub(crate) use back_off::BackOff;
pub use claim::{
    Claim, Ending, HeartbeatRef, Holding, MAX_CLAIMS, MAX_HOLDER_BYTES, MAX_ID_BYTES, MIN_LEASE,
    Request, Ticket, detail,
};
pub use codec::{StoredClaim, seal, unseal};
pub use deadline::{Deadline, Grant};
pub use error::{Error, Message, Result, with_causes};
pub use grant::{Rank, admitted, free_slot, in_the_way, out_of_turn, preempted};
#[cfg(feature = "conformance")]
pub use key::MAX_TAG_BYTES;
pub use key::{Key, MAX_NAME_BYTES};
pub use mode::ClaimMode;
pub use record::{ClaimStatus, Record};
pub use status::{HolderInfo, QueueStatus};
pub use text::{is_unsafe_to_print, printable};
pub use time::{Instant, WallTime};
pub use token::{Slot, Token, Version};
