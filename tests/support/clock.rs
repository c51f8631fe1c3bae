//! A wall clock for other processes, through libfaketime. Their monotonic clocks stay true.
//!
//! It has no effect on Go programs, which do not ask the C library for the time.

use std::fs;
use std::time::Duration;

use nix::unistd::Pid;
use tempfile::TempDir;

use super::{Process, env};

pub struct Clock {
    directory: TempDir,
}

impl Clock {
    /// How long a process may take to notice a step.
    pub const LAG: Duration = Duration::from_secs(2);

    pub fn new() -> Self {
        let clock = Self { directory: TempDir::with_prefix("dlock-clock-").expect("a directory") };
        clock.set_offset(0);
        clock
    }

    /// Steps the clock to this many seconds from the true time.
    pub fn set_offset(&self, seconds: i64) {
        let path = |name| self.directory.path().join(name);
        fs::write(path("next"), format!("{seconds:+}\n")).expect("write the offset");
        fs::rename(path("next"), path("offset")).expect("replace the offset");
    }

    pub fn reaches(process: &Process) -> bool {
        let maps = fs::read_to_string(format!("/proc/{}/maps", process.pid()));
        maps.expect("read a process's mappings").contains("libfaketime")
    }

    /// The environment of a process that goes by this clock.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let file = self.directory.path().join("offset");
        preload("FAKETIME_TIMESTAMP_FILE", &file.to_string_lossy())
    }

    /// The environment of a process whose clock is always off by `offset`, such as `+5m`.
    pub fn fixed_offset(offset: &str) -> Vec<(&'static str, String)> {
        preload("FAKETIME", offset)
    }
}

fn preload(name: &'static str, value: &str) -> Vec<(&'static str, String)> {
    vec![
        (name, value.into()),
        ("LD_PRELOAD", env::libfaketime()),
        ("FAKETIME_CACHE_DURATION", "1".into()),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        // With that fix, timed waits on the monotonic clock return at once, and threads spin.
        ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
    ]
}

/// libfaketime removes these only when its process exits by itself.
pub(super) fn clear_remains(pid: Pid) {
    for name in ["faketime_shm", "sem.faketime_sem"] {
        let _ = fs::remove_file(format!("/dev/shm/{name}_{pid}"));
    }
}
