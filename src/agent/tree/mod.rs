//! The process tree, which is the command and all its descendants, and the watchdog that kills the
//! tree before the lease ends.
//!
//! ```text
//! dlock            renews; kills the tree if the watchdog dies
//! └─ watchdog      in its own session; kills the tree at the deadline, or if dlock dies
//!    └─ command    forked ahead of the grant, so that only `exec` is left to do
//! ```
//!
//! `dlock` and the watchdog are both subreapers, so orphans are reparented to them and cannot leave
//! the tree. When either has no children left, the whole tree is therefore dead.

mod channel;
mod command;
mod kill_switch;
mod leftovers;
mod namespace;
mod sweep;
mod tracker;
mod waker;
mod watchdog;

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpgrp};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::channel::Ended;
use self::channel::{Channel, WatchdogReport, WatchdogRequest};
use self::command::ChildCommand;
use self::kill_switch::{KillSwitch, KillTarget};
use self::sweep::{KillScope, has_forbidden_descendant};
use super::reentry::HeldLock;
use super::signals::{BlockedSignals, ReceivedSignal, Signals};
use super::{procfs, say};
use crate::client::LeaseState;
use crate::host;
use crate::lock::{Deadline, Instant};

/// From `linux/capability.h`.
const CAP_KILL: u64 = 1 << 5;
const CAP_SETUID: u64 = 1 << 7;

/// A forked command that waits to be started. Dropping this before `start` means that it never
/// runs.
pub struct Tree {
    command: ChildCommand,
    watchdog: Pid,
    channel: Channel,
    scope: KillScope,
    has_own_namespace: bool,
    /// Kills the shell job's process group if `dlock` and the watchdog both die. Set only when the
    /// command shares a group that `dlock` leads: any other shared group may contain the caller.
    job: Option<KillSwitch>,
}

impl Tree {
    /// Forks the watchdog and the command's process.
    ///
    /// # Safety
    /// The process must have only one thread.
    pub unsafe fn prepare(
        words: Vec<OsString>,
        pid_namespace: bool,
        linger: Duration,
    ) -> anyhow::Result<Self> {
        let scope = KillScope::of_this_process();
        ensure!(
            scope == KillScope::Namespace || procfs::is_ours(),
            "/proc is not mounted for this PID namespace, so the command could not be stopped"
        );
        let command = ChildCommand::new(words, BlockedSignals::new()?, linger);
        prctl::set_child_subreaper(true).context("cannot become a subreaper")?;
        let leads_job = command.has_terminal && getpgrp() == Pid::this();
        let job = leads_job.then(KillSwitch::new).transpose()?;
        let (channel, other_end) = Channel::pair()?;
        // SAFETY: the caller has one thread.
        let forked = match pid_namespace {
            true => unsafe { namespace::fork() }.context("cannot make a PID namespace")?,
            false => unsafe { fork() }.context("cannot start the watchdog")?,
        };
        match forked {
            ForkResult::Parent { child } => Ok(Self {
                command,
                watchdog: child,
                channel,
                scope,
                has_own_namespace: pid_namespace,
                job,
            }),
            ForkResult::Child => {
                drop(channel);
                let scope = if pid_namespace { KillScope::Namespace } else { scope };
                watchdog::main(&other_end, &command, scope, job.as_ref())
            }
        }
    }

    /// Fails if the command could switch to a user that `dlock` has no permission to kill.
    pub(super) fn check_stoppable(&self) -> anyhow::Result<()> {
        let ends_with_namespace = self.scope == KillScope::Namespace || self.has_own_namespace;
        let capabilities = procfs::capabilities().unwrap_or(0);
        ensure!(
            ends_with_namespace || capabilities & (CAP_KILL | CAP_SETUID) != CAP_SETUID,
            "the command could change its user, and could then not be stopped: add the capability \
             KILL, drop SETUID, or make dlock the container's first process"
        );
        Ok(())
    }

    pub(super) fn signals(&self) -> io::Result<Signals> {
        self.command.blocked.stream()
    }

    /// Replaces this process with the command, for a nested `dlock run` whose ancestor already
    /// holds the lock and has a watchdog. Returns only if `exec` fails, with the exit status.
    pub(super) fn reenter(self, held: &[HeldLock]) -> u8 {
        self.stop_watchdog().exec(held, None)
    }

    /// Ends the watchdog. Call this only when the command is dead or was never started.
    pub(super) fn stop_watchdog(self) -> ChildCommand {
        self.job.as_ref().inspect(|job| job.disarm());
        drop(self.channel);
        let _ = waitpid(self.watchdog, Some(WaitPidFlag::WUNTRACED));
        self.command
    }

    pub(super) fn start(&self, held: Vec<HeldLock>, lease_state: &LeaseState) {
        if let Some(job) = &self.job {
            let _ = job.arm(KillTarget::Group(Pid::this()));
        }
        self.extend(lease_state);
        self.request(&WatchdogRequest::Start(held));
    }

    pub(super) fn extend(&self, lease_state: &LeaseState) {
        let Deadline { warn_at, stop_by, .. } = lease_state.deadline;
        // Killing takes time, so it starts before the work must have stopped.
        let kill_at = stop_by - (stop_by - warn_at) / 4;
        let warn_at = if lease_state.lost.is_some() { warn_at.min(host::now()) } else { warn_at };
        self.request(&WatchdogRequest::Deadline { warn_at: warn_at.0, kill_at: kill_at.0 });
    }

    pub(super) fn signal(&self, signal: ReceivedSignal) {
        self.request(&WatchdogRequest::Signal(signal));
    }

    fn request(&self, request: &WatchdogRequest) {
        // A failed send is safe to ignore. A watchdog that misses a later deadline only acts
        // sooner, and `ended` notices a watchdog that has died.
        let _ = self.channel.send(request);
    }

    /// When `dlock` stops waiting for the watchdog's report, and acts itself.
    pub(super) fn report_due(&self, Deadline { warn_at, stop_by, .. }: Deadline) -> Instant {
        match self.scope {
            // Ending the container takes time too, so as PID 1 `dlock` acts before `stop_by`.
            KillScope::Namespace => stop_by - (stop_by - warn_at) / 8,
            KillScope::Descendants => stop_by,
        }
    }

    /// Waits for the watchdog's last report: why the tree ended, and whether any process survived.
    /// Returns `None` if the watchdog died.
    pub(super) async fn ended(&self) -> Option<(Ended, bool)> {
        // SAFETY: the descriptor is borrowed, and so stays open.
        let fd = unsafe { AsyncFd::register_with_interest(self.channel.fd(), Interest::READABLE) }
            .ok()?;
        loop {
            match fd.async_io(Interest::READABLE, |_| self.channel.try_receive()).await.ok()?? {
                WatchdogReport::Notice(notice) => say(notice),
                WatchdogReport::Ended { ended, survivors } => return Some((ended, survivors)),
            }
        }
    }

    /// Kills the whole tree without the watchdog's help. Renewals go on meanwhile.
    ///
    /// As PID 1, this returns false if the tree cannot be killed or is not dead by `limit`, and the
    /// caller must then call [`end_container`]. Otherwise it keeps trying until the tree is dead.
    pub(super) async fn kill(&self, limit: Instant) -> bool {
        let scope = self.scope;
        // Kill once on this thread first, in case the tree has used up the process limit and the
        // blocking thread cannot start.
        scope.kill_once();
        let in_time = move || host::now() < limit;
        let keep_trying = move || {
            scope == KillScope::Descendants || (!has_forbidden_descendant(in_time) && in_time())
        };
        tokio::task::spawn_blocking(move || scope.kill_all(keep_trying))
            .await
            .expect("killing does not panic")
    }

    /// Reaps the orphans that `dlock` inherits as PID 1, and continues the watchdog if somebody has
    /// stopped it.
    pub(super) fn reap(&self) {
        // `__WNOTHREAD` leaves alone the children that other threads wait for themselves: exec
        // probes, and a kubeconfig's credential plugin.
        let flags = WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED | WaitPidFlag::__WNOTHREAD;
        loop {
            match waitpid(None, Some(flags)) {
                Ok(WaitStatus::Stopped(pid, _)) if pid == self.watchdog => {
                    let _ = kill(pid, Signal::SIGCONT);
                }
                Ok(WaitStatus::StillAlive) | Err(nix::Error::ECHILD) => return,
                _ => {}
            }
        }
    }
}

/// Exits as PID 1, so that the kernel kills every process that `dlock` could not.
///
/// No destructor runs, because releasing the lock would let the next holder start before those
/// processes are dead.
pub(super) fn end_container(status: u8, last_words: impl std::fmt::Display) -> ! {
    let stderr = io::stderr();
    let has_room = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO);
    if has_room == Ok(1) {
        say(last_words);
    }
    watchdog::exit(status)
}
