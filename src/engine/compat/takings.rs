//! When this process took each foreign lock, which not every format records.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::lock::{Instant, Token};

#[derive(Default)]
pub struct Takings(Mutex<HashMap<(String, Token), Taking>>);

struct Taking {
    at: Instant,
    forget_at: Instant,
}

impl Takings {
    pub fn taken_at(&self, mark: &str, token: Token) -> Option<Instant> {
        self.0.lock().get(&(mark.to_owned(), token)).map(|taking| taking.at)
    }

    pub fn note(&self, mark: &str, token: Token, now: Instant, lease: Duration) {
        let mut takings = self.0.lock();
        if takings.len() == takings.capacity() {
            takings.retain(|_, taking| now < taking.forget_at);
            // So that the next sweep is as many insertions away as it has entries to look at.
            let kept = takings.len();
            takings.reserve(kept);
        }
        takings.insert((mark.to_owned(), token), Taking { at: now, forget_at: now + lease * 2 });
    }

    pub fn keep(&self, mark: &str, token: Token, now: Instant, lease: Duration) {
        if let Some(taking) = self.0.lock().get_mut(&(mark.to_owned(), token)) {
            taking.forget_at = now + lease * 2;
        }
    }
}
