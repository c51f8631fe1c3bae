//! The error with which the webhook refuses a pod.

/// Why a pod cannot be protected, and what to change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);
