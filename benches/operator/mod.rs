//! The operator, through its resources and its claim API.

pub mod access;
mod audit;
pub mod claim_api;
pub mod failover;
pub mod idle;
mod load;
mod locks;
pub mod scale;
pub mod shards;
pub mod tenants;
pub mod webhook;
