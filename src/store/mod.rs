//! The traits that a backend's code implements, and one module for each backend.
//!
//! Most are a [`RecordStore`], which knows nothing of locks; the engine makes a [`Backend`] of it.
//! ZooKeeper has a recipe of its own, and is a [`Backend`] directly.

mod backend;
mod compatibility;
mod config;
mod foreign;
mod pause;
mod record;
#[cfg(any(feature = "redis", feature = "zookeeper"))]
mod tls;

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

pub(crate) use backend::kept_by;
pub use backend::{Backend, Claims, Following, Health, Heartbeat, Listener, Pace, Pulse, Wait};
pub use compatibility::Compatibility;
pub use config::{BackendKind, BackendUrl, Config, DEFAULT_MAX_LEASE, Tls, install_crypto};
pub use foreign::{Attempt, ForeignLocks, Occupant};
pub use pause::PauseTimer;
pub use record::{
    Change, ChangeSink, Feed, Outcome, RecordStore, Shape, Step, Stored, Write, Written,
};
