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
//!
//! [`Client`] is the place to start. To keep locks in another backend, see [`custom_store`].

#![warn(missing_docs)]
#![cfg_attr(
    not(all(feature = "default", target_os = "linux")),
    allow(dead_code, unused_imports, reason = "only a full build on Linux uses every item")
)]

#[cfg(feature = "remote")]
pub use client::RemoteConfig;
pub use client::{Client, ClientBuilder, DEFAULT_LEASE, Guard, Lock, Progress, Shards};
pub use lock::{
    ClaimMode, Error, HolderInfo, Key, Message, QueueStatus, Result, Slot, Token, WallTime,
};
pub use store::Compatibility;

#[cfg(feature = "conformance")]
pub mod conformance;
pub mod custom_store;

// A second path to the client's types, as in `dlock::client::RemoteConfig`.
#[doc(hidden)]
pub mod client;

// For `src/main.rs`, which is a crate of its own.
#[cfg(feature = "operator")]
#[doc(hidden)]
pub use cli::main;

#[cfg(feature = "operator")]
mod by_address;
#[cfg(test)]
mod fuzz;
#[cfg(feature = "operator")]
mod metrics;
#[cfg(feature = "operator")]
mod plain_http;
#[cfg(feature = "operator")]
mod progress;
#[cfg(feature = "operator")]
mod stderr;

// Each module below is declared twice: private here, and public under the feature `internals`.
#[cfg(all(feature = "operator", target_os = "linux"))]
#[cfg(not(feature = "internals"))]
mod agent;
#[cfg(not(feature = "internals"))]
mod api;
#[cfg(feature = "operator")]
#[cfg(not(feature = "internals"))]
mod catalog;
#[cfg(feature = "operator")]
#[cfg(not(feature = "internals"))]
mod cli;
#[cfg(not(feature = "internals"))]
mod engine;
#[cfg(feature = "operator")]
#[cfg(not(feature = "internals"))]
mod history;
#[cfg(not(feature = "internals"))]
mod host;
#[cfg(not(feature = "internals"))]
mod lock;
#[cfg(feature = "operator")]
#[cfg(not(feature = "internals"))]
mod operator;
#[cfg(feature = "operator")]
#[cfg(not(feature = "internals"))]
mod server;
#[cfg(not(feature = "internals"))]
mod store;

// Only dlock's own tests and benchmarks turn `internals` on. These modules may change at any time.
#[cfg(all(feature = "operator", target_os = "linux"))]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod agent;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod api;
#[cfg(feature = "operator")]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod catalog;
#[cfg(feature = "operator")]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod engine;
#[cfg(feature = "operator")]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod history;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod host;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod lock;
#[cfg(feature = "operator")]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod operator;
#[cfg(feature = "operator")]
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod server;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod store;

#[cfg(all(doctest, feature = "remote"))]
#[doc = include_str!("../docs/library.md")]
struct LibraryPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/adding-a-store.md")]
struct AddingAStorePage;
