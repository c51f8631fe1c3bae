//! The chart, the image, the webhook and the manual, as a platform team meets them.

#[path = "../support/mod.rs"]
mod support;

mod argocd;
mod demo;
mod image;
mod inject;
mod lifecycle;
mod manual;
mod monitoring;
mod release;
mod render;
mod sandbox;
mod tools;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);
const DLOCK: &str = env!("CARGO_BIN_EXE_dlock");
