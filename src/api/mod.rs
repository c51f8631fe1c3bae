//! The Kubernetes resources, and the wire types of the claim API.

#[cfg(feature = "operator")]
mod backend;
#[cfg(feature = "operator")]
pub mod condition;
#[cfg(feature = "operator")]
mod crds;
pub mod duration;
#[cfg(feature = "operator")]
pub mod injection;
#[cfg(feature = "operator")]
mod lock;
mod mode;
pub mod overview;
pub mod problem;
#[cfg(feature = "operator")]
pub mod revocation;
#[cfg(feature = "operator")]
mod rules;
pub mod token;
pub mod wire;

#[cfg(feature = "operator")]
pub use self::{backend::*, crds::crds, lock::*};
