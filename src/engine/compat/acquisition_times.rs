//! When this process took each foreign lock, which not every format records.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::lock::{Instant, Token};

/// The times, by owner value.
#[derive(Default)]
pub struct AcquisitionTimes(Mutex<HashMap<String, AcquisitionTime>>);

struct AcquisitionTime {
    token: Token,
    at: Instant,
    forget_at: Instant,
}

impl AcquisitionTimes {
    pub fn taken_at(&self, owner_value: &str, token: Token) -> Option<Instant> {
        self.0.lock().get(owner_value).filter(|found| found.token == token).map(|found| found.at)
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
        if acquisition_times.get(owner_value).is_some_and(|later| later.token > token) {
            return;
        }
        acquisition_times.insert(
            owner_value.to_owned(),
            AcquisitionTime { token, at: now, forget_at: now + lease * 2 },
        );
    }

    pub fn keep(&self, owner_value: &str, token: Token, now: Instant, lease: Duration) {
        if let Some(found) = self.0.lock().get_mut(owner_value).filter(|found| found.token == token)
        {
            found.forget_at = now + lease * 2;
        }
    }

    pub fn forget(&self, owner_value: &str, token: Token) {
        let mut acquisition_times = self.0.lock();
        if acquisition_times.get(owner_value).is_some_and(|found| found.token == token) {
            acquisition_times.remove(owner_value);
        }
    }
}
