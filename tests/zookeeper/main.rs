//! What is particular to ZooKeeper. `tests/conformance` has what every backend does.

#[path = "../support/mod.rs"]
mod support;

mod curator;
mod ensemble;
mod entries;
mod fixture;
mod nodes;
mod security;
mod sessions;
mod upgrade;
