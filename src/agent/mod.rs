//! `dlock run` and `dlock sidecar`: holding a lock on behalf of another program.

pub mod once;
pub mod probes;
pub mod reentry;
pub mod run;
pub mod sidecar;
pub mod target;
pub mod tree;

mod procfs;
mod signals;

use crate::stderr::say;
