//! What a lock is: an ordered queue of expiring claims, and the rules that change it.
//!
//! Nothing here does I/O or reads a clock. Time comes in as an argument.

mod claim;
mod codec;
mod deadline;
mod decide;
mod error;
mod grant;
mod key;
mod record;
mod sightings;
mod text;
mod time;

#[cfg(test)]
mod tests;

pub use claim::{
    Beat, Claim, Ending, HeartbeatRef, Holding, MAX_HOLDER_BYTES, MAX_ID_BYTES, MIN_LEASE, Mode,
    Request, Ticket, Token, detail,
};
pub use deadline::{Deadline, Grant};
pub use decide::{Context, Decision, MAX_CLAIMS, Op, decide};
pub use error::{Error, Result};
pub use grant::Occupancy;
pub use key::{Key, MAX_NAME_BYTES, MAX_TAG_BYTES};
pub use record::{Holder, Queue, Record, Standing, Version};
pub use sightings::Sightings;
pub use text::{printable, steers};
pub use time::{Instant, WallTime};
