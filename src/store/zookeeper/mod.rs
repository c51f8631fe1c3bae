//! Entries in ZooKeeper: a sequential node for each, below a parent for each key.
//!
//! `docs/backends/zookeeper.md` describes the nodes.

mod address;
mod edits;
mod exchange;
mod fault;
mod first_use;
mod format;
mod keys;
mod layout;
mod link;
mod load;
mod neighbours;
mod node;
mod probe;
mod queue;
mod reader;
mod session;
mod settings;
mod spawner;
mod store;
mod watcher;
mod writer;

pub use store::open;
