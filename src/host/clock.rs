//! Each system's monotonic clock that keeps running while the machine is suspended.
//!
//! A lease runs out while its holder's laptop sleeps. On Linux and macOS the standard library's
//! clock stops meanwhile, so a holder that woke would believe that it still had the lock.

use std::time::Duration;

#[cfg(target_os = "linux")]
pub fn since_boot() -> Duration {
    nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has a boot clock").into()
}

/// On macOS, unlike on Linux, `CLOCK_MONOTONIC_RAW` counts sleep: it is `mach_continuous_time`.
#[cfg(target_os = "macos")]
pub fn since_boot() -> Duration {
    let clock = nix::time::ClockId::from_raw(nix::libc::CLOCK_MONOTONIC_RAW);
    clock.now().expect("macOS has a raw monotonic clock").into()
}

/// Interrupt time counts sleep and hibernation. Only the "unbiased" kind leaves them out.
#[cfg(windows)]
pub fn since_boot() -> Duration {
    use windows_sys::Win32::System::WindowsProgramming::QueryInterruptTimePrecise;
    const NANOS_PER_TICK: u64 = 100;
    let mut ticks = 0;
    // SAFETY: the pointer is valid, and the call does not keep it.
    unsafe { QueryInterruptTimePrecise(&raw mut ticks) };
    Duration::from_nanos(ticks * NANOS_PER_TICK)
}
