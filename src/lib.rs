//! Locks and leader election.

pub mod api;
pub mod host;
pub mod lock;
pub mod store;

#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod catalog;
#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod metrics;
#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod server;
