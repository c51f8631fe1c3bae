//! How much memory a process takes.

use nix::unistd::Pid;
use serde_json::Value;

use crate::support::env;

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

/// In MB, rounded down.
pub fn memory_limit_of_chart() -> f64 {
    let values = std::fs::read_to_string(env::repository_path("charts/dlock/values.yaml")).unwrap();
    let values: Value = serde_saphyr::from_str(&values).unwrap();
    let limit = values["resources"]["limits"]["memory"].as_str().unwrap();
    let mebibytes: f64 = limit.strip_suffix("Mi").expect("a limit in Mi").parse().unwrap();
    (mebibytes * 1024.0 * 1024.0 / 1e6).floor()
}
