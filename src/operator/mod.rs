//! The operator: its process, and what it reconciles.

mod monitoring;
pub mod process;
