//! Servers, processes and faults for integration tests. Nothing here uses dlock's own code.
#![allow(dead_code, unused_imports, reason = "each test binary uses only a part of this module")]

pub mod env;
mod eventually;
mod kubernetes;
mod names;
mod operator;
mod ports;
mod process;
mod process_tree;
mod proxy;
mod server;
mod tls;

pub use eventually::{Patience, eventually};
pub use kubernetes::{Cluster, Namespace, pods};
pub use names::unique;
pub use operator::{Operator, Replica, Store, install_crds};
pub use ports::free_port;
pub use process::Process;
pub use proxy::{Direction, Proxy};
pub use server::{Kind, Server};
pub use tls::{Identity, TestCa, install_crypto_provider};
