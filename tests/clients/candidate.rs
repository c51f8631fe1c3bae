//! Building and watching the Go program in `candidate/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::support::{Process, env, eventually};

/// What a candidate prints just before it joins the election.
pub const STANDS: &str = "stands";

pub fn build(directory: &Path) -> PathBuf {
    let program = directory.join("candidate");
    let mut command = Command::new(env::repository_path("clients/go/with-client-go"));
    command.current_dir(env::repository_path("tests/clients/candidate"));
    let output = command.args(["build", "-o"]).arg(&program).output().expect("run go");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    program
}

/// Waits until the candidate leads, and gives the time at which it first did.
pub async fn began_to_lead(candidate: &Process, patience: Duration) -> SystemTime {
    let nanos = eventually("the candidate to lead", patience, async || {
        candidate.stdout().lines().find_map(|line| line.strip_prefix("leads at ")?.parse().ok())
    });
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos.await)
}
