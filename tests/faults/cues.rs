//! What the run tells the holders, through files in its directory.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Cues(PathBuf);

impl Cues {
    pub fn new(directory: &Path) -> Self {
        Self(directory.into())
    }

    /// Makes the worker's job last, so that a fault finds it holding its lock.
    pub fn start_long_job(&self, worker: &str) {
        fs::write(self.long_job(worker), "").expect("write a cue");
    }

    pub fn end_long_job(&self, worker: &str) {
        fs::remove_file(self.long_job(worker)).expect("remove a cue");
    }

    pub fn has_long_job(&self, worker: &str) -> bool {
        self.long_job(worker).exists()
    }

    /// Has the libraries take their tagged keys without a rest.
    pub fn set_hurry(&self, hurry: bool) {
        self.set("hurry", hurry);
    }

    pub fn must_hurry(&self) -> bool {
        self.0.join("hurry").exists()
    }

    /// Has the libraries crowd one key.
    pub fn set_crowd(&self, crowd: bool) {
        self.set("crowd", crowd);
    }

    pub fn must_crowd(&self) -> bool {
        self.0.join("crowd").exists()
    }

    /// Moves the tagged mutex to a new key, of which a lagging replica knows nothing.
    pub fn set_tag(&self, tag: u32) {
        fs::write(self.0.join("next-tag"), tag.to_string()).expect("write a cue");
        fs::rename(self.0.join("next-tag"), self.0.join("tag")).expect("replace a cue");
    }

    pub fn tag(&self) -> u32 {
        fs::read_to_string(self.0.join("tag")).expect("read a cue").parse().expect("a number")
    }

    fn set(&self, cue: &str, on: bool) {
        let file = self.0.join(cue);
        match (on, file.exists()) {
            (true, false) => fs::write(file, "").expect("write a cue"),
            (false, true) => fs::remove_file(file).expect("remove a cue"),
            _ => {}
        }
    }

    fn long_job(&self, worker: &str) -> PathBuf {
        self.0.join(format!("{worker}.long-job"))
    }
}
