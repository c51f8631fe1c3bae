//! A file in which commands record their work, to show who worked when.

use std::fs;
use std::process::Command;

use itertools::Itertools;
use tempfile::TempDir;

use crate::PATIENCE;
use crate::support::eventually;

const WORK: &str = r#"
    write() { echo "$DLOCK_HOLDER $DLOCK_FENCING_TOKEN" >> "$0/lines"; }
    until write; sleep 0.1; [ -e "$0/finished-$DLOCK_HOLDER" ]; do :; done
    write"#;

pub struct Journal(TempDir);

impl Journal {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("dlock-journal-").unwrap())
    }

    /// Completes a `dlock run` with a command that keeps writing until `holder` is told to finish.
    pub fn work(&self, mut run: Command, lock: &str, holder: &str) -> Command {
        run.args(["--holder", holder, lock, "--", "sh", "-c", WORK]).arg(self.0.path());
        run
    }

    pub fn finish(&self, holder: &str) {
        fs::write(self.0.path().join(format!("finished-{holder}")), "").unwrap();
    }

    /// Each holder and its token, in order. It panics if two overlapped, or a token fell.
    pub fn grants(&self) -> Vec<(String, u64)> {
        let text = fs::read_to_string(self.0.path().join("lines")).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let parse = |line: &str| {
            let (holder, token) = line.split_once(' ').unwrap();
            (holder.to_owned(), token.parse().unwrap())
        };
        let grants: Vec<(String, u64)> = whole.dedup().map(parse).collect();
        assert!(grants.is_sorted_by(|a, b| a.1 < b.1), "an overlap, or a lower token: {grants:?}");
        grants
    }

    pub fn holders(&self) -> Vec<String> {
        self.grants().into_iter().map(|(holder, _)| holder).collect()
    }

    /// Waits until `holder` has worked, and returns its token.
    pub async fn token_of(&self, holder: &str) -> u64 {
        let token = async || self.grants().into_iter().find(|grant| grant.0 == holder);
        eventually(&format!("{holder} to work"), PATIENCE, token).await.1
    }
}
