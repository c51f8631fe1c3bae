//! The traits that a backend's code implements, and one module for each backend.
//!
//! Each backend has a [`Store`], which knows nothing of locks. The engine builds a [`Backend`] on
//! top of the store.

#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod all_hosts;
mod backend;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod batcher;
mod compatibility;
mod config;
mod conninfo;
mod credentials;
mod entry;
mod exchange;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod failover;
mod foreign;
mod moves;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
mod password;
mod pause;
pub(crate) mod tls;
mod token_offsets;
#[allow(dead_code, reason = "each store uses a part")]
mod url;

#[cfg(feature = "kubernetes")]
pub mod kubernetes;

#[cfg(feature = "mysql")]
pub mod mysql;

#[cfg(feature = "postgres")]
pub mod postgres;

#[cfg(feature = "redis")]
pub mod redis;

#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(crate) mod sql;

#[cfg(feature = "zookeeper")]
pub mod zookeeper;

pub(crate) use backend::heartbeat_with_task;
pub use backend::{
    Backend, Claims, FollowHandle, Health, Heartbeat, HeartbeatRenewal, Location, Pace,
    RecordListener, Wait,
};
pub use compatibility::Compatibility;
pub use config::{BackendKind, BackendUrl, Config, DEFAULT_MAX_LEASE, Tls, needs_upgrade};
pub use credentials::Credentials;
pub use entry::{Content, Entry, EntryId, Lifetime, Value};
pub use exchange::{
    Action, Capabilities, Change, ChangeFeed, ChangeSink, Epoch, ExchangeResult, Interest, Notify,
    Outcome, Read, Step, Store,
};
pub use foreign::{ForeignHolder, ForeignLocks, ForeignOutcome};
pub use moves::{Move, moved_away};
pub use pause::PauseTimer;
pub use tls::install_crypto;
pub use token_offsets::TokenOffsets;
