use std::process::Command;

use tempfile::TempDir;

use crate::support::Process;
use crate::support::env::repository_path;
use crate::{DLOCK, TIMEOUT};

#[tokio::test]
async fn the_demo_fails_over_twice_and_leaves_nothing() {
    let temporary = TempDir::new().unwrap();
    let mut command = Command::new(repository_path("scripts/demo"));
    command.arg(DLOCK).env("TMPDIR", temporary.path());
    let demo = Process::spawn("demo", command);
    assert!(demo.wait(3 * TIMEOUT).await.success());
    assert_eq!(demo.stdout().matches("the fencing token rose").count(), 2);
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}
