//! When this process took each foreign lock, which not every format records.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::lock::{Instant, Token};

#[derive(Default)]
pub struct AcquisitionTimes(Mutex<HashMap<(String, Token), AcquisitionTime>>);

struct AcquisitionTime {
    at: Instant,
    forget_at: Instant,
}

impl AcquisitionTimes {
    pub fn taken_at(&self, owner_value: &str, token: Token) -> Option<Instant> {
        self.0.lock().get(&(owner_value.to_owned(), token)).map(|acquisition| acquisition.at)
    }

    pub fn note(&self, owner_value: &str, token: Token, now: Instant, lease: Duration) {
        let mut acquisition_times = self.0.lock();
        if acquisition_times.len() == acquisition_times.capacity() {
            acquisition_times.retain(|_, acquisition| now < acquisition.forget_at);
            // With this much spare room, the cost of each clean-up is spread over as many
            // insertions as it has entries to check.
            let kept = acquisition_times.len();
            acquisition_times.reserve(kept);
        }
        acquisition_times.insert(
            (owner_value.to_owned(), token),
            AcquisitionTime { at: now, forget_at: now + lease * 2 },
        );
    }

    pub fn keep(&self, owner_value: &str, token: Token, now: Instant, lease: Duration) {
        if let Some(acquisition) = self.0.lock().get_mut(&(owner_value.to_owned(), token)) {
            acquisition.forget_at = now + lease * 2;
        }
    }
}
