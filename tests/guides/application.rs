//! The program that a guide protects, and the journal that shows who ran it when.

use std::fs;
use std::os::unix::fs::symlink;

use itertools::Itertools;
use tempfile::TempDir;

use crate::TIMEOUT;
use crate::support::env::repository_path;
use crate::support::eventually;

pub struct Application {
    directory: TempDir,
}

/// One start of the program.
#[derive(Debug)]
pub struct Run {
    pub token: u64,
    pub holder: String,
}

impl Application {
    pub fn new() -> Self {
        let application = Self { directory: TempDir::with_prefix("dlock-application-").unwrap() };
        symlink(repository_path("tests/guides/application.sh"), application.path()).unwrap();
        fs::write(application.directory.path().join("journal"), "").unwrap();
        application
    }

    pub fn path(&self) -> String {
        self.directory.path().join("application").display().to_string()
    }

    /// Panics if two runs overlapped, or if a token did not rise.
    pub fn runs(&self) -> Vec<Run> {
        let journal = fs::read_to_string(self.directory.path().join("journal")).unwrap();
        let whole_lines = journal.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let runs = whole_lines.dedup().map(|line| {
            let (token, holder) = line.split_once(' ').unwrap();
            Run { token: token.parse().expect("a run under a lock"), holder: holder.to_owned() }
        });
        let runs = runs.collect_vec();
        assert!(runs.is_sorted_by(|a, b| a.token < b.token), "the runs overlapped: {runs:?}");
        runs
    }

    /// `number` counts from 1.
    pub async fn wait_for_run(&self, number: usize) -> Run {
        let started = async || self.runs().into_iter().nth(number - 1);
        eventually(&format!("run {number} of the application"), TIMEOUT, started).await
    }

    pub fn end(&self, run: &Run, status: i32) {
        let file = self.directory.path().join(format!("exit-{}", run.token));
        fs::write(file, status.to_string()).unwrap();
    }
}
