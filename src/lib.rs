//! Locks and leader election on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper.
//!
//! ```no_run
//! # async fn report(_token: u64) {}
//! # async fn example() -> dlock::Result<()> {
//! let client = dlock::Client::connect("postgres://db/app").await?;
//! let guard = client.lock("nightly").acquire().await?;
//! tokio::select! {
//!     () = report(guard.token()) => guard.release().await,
//!     cause = guard.lost() => Err(cause),
//! }
//! # }
//! ```

pub mod api;
pub mod client;
pub mod engine;
pub mod host;
pub mod lock;
pub mod store;

#[cfg(test)]
mod fuzz;

#[cfg(all(feature = "operator", target_os = "linux"))]
#[doc(hidden)]
pub mod agent;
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
pub mod operator;
#[cfg(feature = "operator")]
#[doc(hidden)]
pub mod server;
#[cfg(feature = "operator")]
mod stderr;

#[cfg(feature = "remote")]
pub use client::RemoteConfig;
pub use client::{Client, ClientBuilder, DEFAULT_LEASE, Guard, Lock, Progress};
pub use lock::{ClaimMode, Error, HolderInfo, Key, QueueStatus, Result, Token, WallTime};
pub use store::Compatibility;
