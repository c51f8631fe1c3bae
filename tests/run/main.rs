//! The `dlock` binary as people use it: real processes, terminals and servers.

#[path = "../support/mod.rs"]
mod support;

mod acquire;
mod backends;
mod commands;
mod flags;
mod kubeconfigs;
mod names;
mod once;
mod operator;
mod preemption;
mod probes;
mod processes;
mod scene;
mod several;
mod sidecar;
mod slots;
mod status;
mod terminal;
mod tree;
mod waits;
