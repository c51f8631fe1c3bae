//! The wall clock, by which tokens and certificates expire.

/// Seconds since 1970.
pub(super) fn wall_clock() -> u64 {
    jiff::Timestamp::now().as_second().try_into().unwrap_or(0)
}
