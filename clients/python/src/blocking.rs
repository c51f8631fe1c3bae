//! Blocking a Python thread in a way that Ctrl-C can end.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How often a blocked thread lets Python run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Calls `wait` without the interpreter's lock until it has a result, `limit` has passed or a
/// signal handler raises. `wait` is told how long it may block.
pub fn wait_for<T: Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let started = Instant::now();
    loop {
        let left = limit.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        let result = py.detach(|| wait(left.min(SIGNAL_INTERVAL)));
        if result.is_some() || left <= SIGNAL_INTERVAL {
            return Ok(result);
        }
        py.check_signals()?;
    }
}
