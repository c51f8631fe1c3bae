//! What is particular to the Lease store, on a real API server.

#[path = "../support/mod.rs"]
mod support;

mod connections;
mod leases;
mod site;
mod upgrade;
mod watches;
