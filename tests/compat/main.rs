//! Sharing locks with programs that lock another way. Curator and kazoo are in `tests/zookeeper`.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code, reason = "these tests use only a part of it")]
#[path = "../sql/database.rs"]
mod database;

mod client_go;
mod set_nx;
mod site;
mod tables;
