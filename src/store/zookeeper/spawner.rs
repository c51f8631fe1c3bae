//! Telling the ZooKeeper client how to start its session's task.
//!
//! The client would otherwise find Tokio through a table that the linker assembles. In a MinGW
//! build that table is empty, and the client panics.

use std::future::poll_fn;
use std::pin::pin;

use spawns_core::{Spawn, Task};

struct Tokio;

impl Spawn for Tokio {
    fn spawn(&self, task: Task) {
        tokio::spawn(Box::into_pin(task.future));
    }
}

/// Runs `connecting`, and starts the tasks that it spawns on the current Tokio runtime.
pub async fn on_tokio<T>(connecting: impl Future<Output = T>) -> T {
    let mut connecting = pin!(connecting);
    poll_fn(|context| {
        let _scope = spawns_core::enter(&Tokio);
        connecting.as_mut().poll(context)
    })
    .await
}
