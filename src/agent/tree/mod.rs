//! The command and all that it starts, and the watchdog that ends them in time.
//!
//! ```text
//! dlock            renews; kills the tree if the watchdog dies
//! └─ watchdog      in its own session; kills the tree at the deadline, or if dlock dies
//!    └─ command    forked ahead of the grant, so that only `exec` is left to do
//! ```
//!
//! Both are subreapers, so no descendant can leave the tree, and having no children proves that
//! all of it is dead.

mod channel;
mod command;
mod leftovers;
mod namespace;
mod sweep;
mod tracker;
mod tripwire;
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
use self::channel::{Channel, Order, Report};
use self::command::Command;
use self::sweep::{Reach, has_forbidden_descendant};
use self::tripwire::{Tripwire, Victim};
use super::reentry::Held;
use super::signals::{Blocked, Received, Signals};
use super::{procfs, say};
use crate::client::Tenure;
use crate::host;
use crate::lock::{Deadline, Instant};

/// From `linux/capability.h`.
const CAP_KILL: u64 = 1 << 5;
const CAP_SETUID: u64 = 1 << 7;

/// A command that is ready to start. It never does if this is dropped first.
pub struct Tree {
    command: Command,
    watchdog: Pid,
    channel: Channel,
    reach: Reach,
    has_own_namespace: bool,
    /// Set when the command shares a shell's job that `dlock` leads. In any other shared group,
    /// it would kill the caller too.
    job: Option<Tripwire>,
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
        let reach = Reach::of_this_process();
        ensure!(
            reach == Reach::Namespace || procfs::is_ours(),
            "/proc is not mounted for this PID namespace, so the command could not be stopped"
        );
        let command = Command::new(words, Blocked::new()?, linger);
        prctl::set_child_subreaper(true).context("cannot become a subreaper")?;
        let leads_job = command.has_terminal && getpgrp() == Pid::this();
        let job = leads_job.then(Tripwire::new).transpose()?;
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
                reach,
                has_own_namespace: pid_namespace,
                job,
            }),
            ForkResult::Child => {
                drop(channel);
                let reach = if pid_namespace { Reach::Namespace } else { reach };
                watchdog::main(&other_end, &command, reach, job.as_ref())
            }
        }
    }

    /// Fails if the command could become a user whom nothing here can stop.
    pub(super) fn check_stoppable(&self) -> anyhow::Result<()> {
        let ends_with_namespace = self.reach == Reach::Namespace || self.has_own_namespace;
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

    /// Becomes the command, under a lock and a watchdog that an ancestor has. It returns only
    /// if that fails, with the exit status.
    pub(super) fn reenter(self, held: &Held) -> u8 {
        self.dismiss().exec(held, None)
    }

    /// Ends the watchdog, once the command is dead or if it never started.
    pub(super) fn dismiss(self) -> Command {
        self.job.as_ref().inspect(|job| job.disarm());
        drop(self.channel);
        let _ = waitpid(self.watchdog, Some(WaitPidFlag::WUNTRACED));
        self.command
    }

    pub(super) fn start(&self, held: Held, tenure: &Tenure) {
        if let Some(job) = &self.job {
            let _ = job.arm(Victim::Group(Pid::this()));
        }
        self.extend(tenure);
        self.order(&Order::Start(held));
    }

    pub(super) fn extend(&self, tenure: &Tenure) {
        let Deadline { warn_at, stop_by, .. } = tenure.deadline;
        // Killing takes time, so it starts before the work must have stopped.
        let kill_at = stop_by - (stop_by - warn_at) / 4;
        let warn_at = if tenure.lost.is_some() { warn_at.min(host::now()) } else { warn_at };
        self.order(&Order::Deadline { warn_at: warn_at.0, kill_at: kill_at.0 });
    }

    pub(super) fn signal(&self, signal: Received) {
        self.order(&Order::Signal(signal));
    }

    fn order(&self, order: &Order) {
        // A watchdog that misses a later deadline only acts sooner, and `ended` sees a dead one.
        let _ = self.channel.send(order);
    }

    /// When `dlock` stops waiting for the watchdog's report, and acts itself.
    pub(super) fn report_due(&self, Deadline { warn_at, stop_by, .. }: Deadline) -> Instant {
        match self.reach {
            // Ending the container takes time too.
            Reach::Namespace => stop_by - (stop_by - warn_at) / 8,
            Reach::Descendants => stop_by,
        }
    }

    /// Waits for the watchdog's last report, which also says whether any process survived.
    /// None if the watchdog died.
    pub(super) async fn ended(&self) -> Option<(Ended, bool)> {
        // SAFETY: the descriptor is borrowed, and so stays open.
        let fd = unsafe { AsyncFd::register_with_interest(self.channel.fd(), Interest::READABLE) }
            .ok()?;
        loop {
            match fd.async_io(Interest::READABLE, |_| self.channel.try_receive()).await.ok()?? {
                Report::Notice(notice) => say(notice),
                Report::Ended { ended, survivors } => return Some((ended, survivors)),
            }
        }
    }

    /// Kills the whole tree without the watchdog's help. Renewals go on meanwhile.
    ///
    /// As PID 1 it gives false if the tree cannot be killed, or is not dead by `limit`. The caller
    /// must then call [`end_container`]. Otherwise it takes as long as it must.
    pub(super) async fn kill(&self, limit: Instant) -> bool {
        let reach = self.reach;
        // At once, in case the tree has left no room for another thread.
        reach.kill_once();
        let in_time = move || host::now() < limit;
        let keep_trying = move || {
            reach == Reach::Descendants || (!has_forbidden_descendant(in_time) && in_time())
        };
        tokio::task::spawn_blocking(move || reach.kill_all(keep_trying))
            .await
            .expect("killing does not panic")
    }

    /// Collects the orphans that PID 1 is given, and wakes a watchdog that somebody stopped.
    pub(super) fn reap(&self) {
        // Other threads wait for their own children: probes, and a kubeconfig's plugin.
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
/// Nothing is dropped: a release would let the next holder start before they are dead.
pub(super) fn end_container(status: u8, last_words: impl std::fmt::Display) -> ! {
    let stderr = io::stderr();
    let has_room = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO);
    if has_room == Ok(1) {
        say(last_words);
    }
    watchdog::exit(status)
}
