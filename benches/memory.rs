//! How much memory a process takes.

use nix::unistd::Pid;

/// A field of `/proc/PID/status`: `VmRSS` is all that is resident, and `RssAnon` the private part.
pub fn megabytes(pid: Pid, field: &str) -> f64 {
    f64::from(status(pid, field)) * 1024.0 / 1e6
}

pub fn parent(pid: Pid) -> Pid {
    Pid::from_raw(status(pid, "PPid"))
}

fn status(pid: Pid, field: &str) -> i32 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
