//! What the operator serves over HTTPS.

pub mod webhook;
