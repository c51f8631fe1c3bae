//! Locks in ZooKeeper: a sequential node for each claim, which watches the one in its way.
//!
//! `line` holds the rules, `slot` keeps a line up to date, `edits` changes it, and `tender`
//! does what no caller is waiting for. `docs/backends/zookeeper.md` describes the nodes.

mod address;
mod backend;
mod claims;
mod edits;
mod fault;
mod heartbeat;
mod history;
mod keys;
mod layout;
mod line;
mod load;
mod node;
mod probe;
mod reader;
mod session;
mod settings;
mod slot;
mod survey;
mod tender;
mod writer;

use std::sync::Arc;

use super::{Backend, Config};
use crate::lock::Result;

/// The backend for a `zk://` URL. It connects when it is first used.
///
/// # Panics
/// Outside a Tokio runtime.
pub fn open(config: &Config) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(backend::ZooKeeper::new(config)?))
}
