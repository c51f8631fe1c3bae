//! The metrics of a backend.

use std::sync::LazyLock;
use std::time::Instant;

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec};

use crate::lock::{Error, Result};
use crate::metrics;

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "How long a backend took over a request. Claims that may wait are left out.";
    let labels = ["backend", "operation"];
    metrics::histogram("dlock_backend_request_seconds", help, &labels, metrics::LATENCY)
});

static ERRORS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Requests that failed because of the backend.";
    metrics::counter("dlock_backend_errors_total", help, &["backend", "kind"])
});

static READY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("dlock_backend_up", "1 while a LockBackend is ready.", &["backend"])
});

static PAUSED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("dlock_backend_paused", "1 while a LockBackend makes no grants.", &["backend"])
});

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Claim,
    Renew,
    Release,
    Inspect,
    Revoke,
    Adopt,
    Health,
}

/// In the order of [`Operation`].
const OPERATIONS: [&str; 7] = ["claim", "renew", "release", "inspect", "revoke", "adopt", "health"];
const ERROR_KINDS: [&str; 3] = ["unreachable", "refused", "corrupt"];

pub(super) fn show_state(backend: &str, ready: bool, paused: bool) {
    READY.with_label_values(&[backend]).set(ready.into());
    PAUSED.with_label_values(&[backend]).set(paused.into());
}

/// Removes the series of a backend that was deleted. Some may never have existed.
pub(super) fn forget(backend: &str) {
    let _ = READY.remove_label_values(&[backend]);
    let _ = PAUSED.remove_label_values(&[backend]);
    // A `LockBackend` that has the built-in backend's name shares these series with it, so they
    // must stay.
    if backend != super::BUILT_IN {
        let _ = OPERATIONS.map(|operation| LATENCY.remove_label_values(&[backend, operation]));
        let _ = ERROR_KINDS.map(|kind| ERRORS.remove_label_values(&[backend, kind]));
    }
}

/// Times a backend's calls, and counts its failures.
#[derive(Clone)]
pub(super) struct BackendMetrics {
    latency: [Histogram; OPERATIONS.len()],
    errors: [IntCounter; ERROR_KINDS.len()],
}

impl BackendMetrics {
    pub fn new(name: &str) -> Self {
        Self {
            latency: OPERATIONS.map(|operation| LATENCY.with_label_values(&[name, operation])),
            errors: ERROR_KINDS.map(|kind| ERRORS.with_label_values(&[name, kind])),
        }
    }

    pub async fn timed<T>(
        &self,
        of: Operation,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        let result = call.await;
        self.latency[of as usize].observe(start.elapsed().as_secs_f64());
        self.counted(result)
    }

    pub fn counted<T>(&self, result: Result<T>) -> Result<T> {
        let [unreachable, refused, corrupt] = &self.errors;
        match result {
            Err(Error::Unreachable(_)) => unreachable.inc(),
            Err(Error::Refused(_)) => refused.inc(),
            Err(Error::Corrupt(_)) => corrupt.inc(),
            _ => {}
        }
        result
    }
}
