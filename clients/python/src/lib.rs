//! `dlock._native`, the part of the Python package that calls the Rust library.
//!
//! The library runs on a thread of its own, which never calls into Python. So a busy interpreter
//! cannot delay a renewal, and one that is shutting down is never entered.

mod blocking;
mod blocks;
mod claim;
mod client;
mod connection;
mod errors;
mod mailbox;
mod process;
mod request;
mod shards;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    process::register_hooks(module.py())?;
    module.add_class::<blocks::Blocks>()?;
    module.add_class::<claim::Claim>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<mailbox::Mailbox>()?;
    module.add_class::<shards::Shards>()
}
