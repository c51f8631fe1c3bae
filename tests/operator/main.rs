//! The reconciler, run as real replicas against real servers.

#[path = "../support/mod.rs"]
mod support;

mod api_claims;
mod clusters;
mod elections;
mod failback;
mod faults;
mod history;
mod history_bounds;
mod holders;
mod limits;
mod nodes;
mod outages;
mod replicas;
mod shards;
mod site;
mod slots;
mod stores;
mod witness;
