//! Replaces the current process with the user's command.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::Signal;

use super::channel::Channel;
use crate::agent::reentry::{self, HeldLock};
use crate::agent::signals::BlockedSignals;
use crate::agent::{procfs, say};

const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct ChildCommand {
    /// The program and its arguments. The list is never empty.
    words: Vec<OsString>,
    pub(super) blocked: BlockedSignals,
    pub(super) has_terminal: bool,
    /// How long the processes that the command leaves running get before SIGTERM, and again before
    /// SIGKILL.
    pub(super) linger: Duration,
}

impl ChildCommand {
    pub(super) fn new(words: Vec<OsString>, blocked: BlockedSignals, linger: Duration) -> Self {
        Self { words, blocked, linger, has_terminal: std::fs::File::open("/dev/tty").is_ok() }
    }

    /// Runs in the watchdog's child: waits for the grant, and then executes the command. Returns
    /// only if the command did not start, with the status to exit with.
    pub(super) fn await_start(&self, gate: &Channel) -> u8 {
        let _ = prctl::set_pdeathsig(Signal::SIGKILL);
        let watchdog = procfs::ancestors().next();
        match gate.receive::<Vec<HeldLock>>() {
            Ok(Some(locks)) => {
                self.exec(&locks, watchdog.map(|stat| HeldLock::listing(&locks, stat)))
            }
            _ => NOT_EXECUTABLE,
        }
    }

    /// Executes the command. Returns only on failure, with the status that a shell would give.
    pub(super) fn exec(&self, locks: &[HeldLock], listing: Option<String>) -> u8 {
        let (program, held) = (&self.words[0], &locks[0]);
        let tokens = locks.iter().map(|held| (held.name_with_tag(), held.token.into()));
        let tokens = serde_json::Value::Object(tokens.collect());
        self.blocked.restore();
        // dlock's allocator turned huge pages off, and the command would inherit that.
        let _ = prctl::set_thp_disable(false);
        let error = std::process::Command::new(program)
            .args(&self.words[1..])
            .env("DLOCK_FENCING_TOKEN", held.token.to_string())
            .env("DLOCK_FENCING_TOKENS", tokens.to_string())
            .env("DLOCK_SLOT", held.slot.to_string())
            .env("DLOCK_LOCK", &held.name)
            .env("DLOCK_HOLDER", &held.holder)
            .envs(listing.map(|listing| (reentry::VARIABLE, listing)))
            .exec();
        say(format_args!("cannot run {}: {error}", program.display()));
        if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }
    }
}
