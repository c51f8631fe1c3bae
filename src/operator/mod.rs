//! The operator: its process, and what it reconciles.

mod cause;
mod events;
mod history;
mod leadership;
mod measures;
mod monitoring;
mod nodes;
mod plan;
mod pods;
#[cfg(target_os = "linux")]
pub mod process;
mod reconciler;
mod revoke;
mod spec;
mod status;
mod topics;
mod upgrade;

pub(crate) use pods::{Pod, WirePod};
pub use reconciler::run as reconcile;
pub(crate) use spec::Handover;
