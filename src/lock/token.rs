//! The numbers that a store gives out.

/// A fencing token: below 2^53, and for an exclusive holder above every earlier one of its key.
pub type Token = u64;

/// A store's number for one write to an entry.
pub type Version = u64;

/// The number of one of a semaphore's holders, from 0 to one less than its permits.
pub type Slot = u32;
