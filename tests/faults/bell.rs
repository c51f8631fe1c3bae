//! Paces the workers whose grants cost a process or several writes to the API server.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::programs::some_ms;

const LONGEST_REST: Duration = Duration::from_secs(8);

/// It rings when their work matters most: as faults begin, and when they have ended.
#[derive(Default)]
pub struct Bell(watch::Sender<()>);

pub struct Listener(watch::Receiver<()>);

impl Bell {
    pub fn ring(&self) {
        self.0.send_replace(());
    }

    pub fn listen(&self) -> Listener {
        Listener(self.0.subscribe())
    }
}

impl Listener {
    /// Until a moment after the bell, which may have rung since the last rest.
    pub async fn rest(&mut self) {
        let _ = timeout(LONGEST_REST, self.0.changed()).await;
        sleep(some_ms(0..1000)).await;
    }
}
