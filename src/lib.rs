//! Locks and leader election.

pub mod host;
pub mod lock;
pub mod store;

#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod cli;
