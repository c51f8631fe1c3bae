//! Real API servers, and what the missing controllers and kubelets would do on them.

mod cluster;
mod kubectl;
mod namespace;
pub mod pods;

pub use cluster::Cluster;
pub use namespace::Namespace;
