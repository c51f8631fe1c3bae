//! The Kubernetes resources, and the wire types of the claim API.

#[cfg(feature = "operator")]
mod backend;
#[cfg(feature = "operator")]
pub mod condition;
#[cfg(feature = "operator")]
mod crds;
#[cfg(feature = "operator")]
mod lock;
#[cfg(feature = "operator")]
mod rules;

#[cfg(feature = "operator")]
pub use self::{backend::*, crds::crds, lock::*};
