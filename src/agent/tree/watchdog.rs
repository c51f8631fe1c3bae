//! The watchdog: a separate process that kills the tree on time, even if `dlock` hangs or dies.
//!
//! It does no network I/O, and waits only for its timer, requests from `dlock` and its children.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp, getppid, getsid, setpgid, setsid};

use super::channel::{Channel, Ended, WatchdogReport, WatchdogRequest};
use super::command::ChildCommand;
use super::kill_switch::{KillSwitch, KillTarget};
use super::leftovers::Leftovers;
use super::sweep::{KillScope, has_forbidden_descendant};
use super::tracker::Tracker;
use super::waker::Waker;
use crate::agent::signals::ReceivedSignal;
use crate::agent::{procfs, say};
use crate::host::now;
use crate::lock::Instant;

pub fn main(
    dlock: &Channel,
    command: &ChildCommand,
    scope: KillScope,
    job: Option<&KillSwitch>,
) -> ! {
    // `watch` drops the kill switches when it returns, which kills the known process groups before
    // `kill_all` starts to search for the rest.
    let ended = Watchdog::start(dlock, command, scope).and_then(Watchdog::watch);
    let is_init = KillScope::of_this_process() == KillScope::Namespace;
    // When PID 1 of a namespace exits, the kernel kills every other process in it, whichever user
    // owns it. So in a namespace the watchdog need not keep trying: it exits if it is PID 1, and
    // otherwise leaves any process that it may not signal to `dlock`.
    let survivors = !scope.kill_all(|| match scope {
        KillScope::Namespace => !is_init && !has_forbidden_descendant(|| true),
        KillScope::Descendants => true,
    });
    if survivors && !is_init {
        // `dlock` is PID 1 and must exit to kill the survivors, so continue it in case it is
        // stopped.
        let _ = kill(getppid(), Signal::SIGCONT);
    }
    job.inspect(|job| job.disarm());
    match ended {
        Ok(ended) => drop(dlock.send(&WatchdogReport::Ended { ended, survivors })),
        Err(error) => say(format_args!("the watchdog failed: {error}")),
    }
    exit(0)
}

/// Exits a forked process without running the exit handlers that it inherited from its parent.
pub fn exit(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

struct Watchdog<'a> {
    dlock: &'a Channel,
    scope: KillScope,
    command: Pid,
    /// Tells the command's process to start.
    gate: Channel,
    /// The process group of `dlock`.
    first_group: Pid,
    /// Kills the command's process group. Set only when the command has a group of its own.
    kill_switch: Option<KillSwitch>,
    /// The session of `dlock`.
    first_session: Pid,
    /// Set once the command has started, unless the end of the namespace would kill the tree.
    tracker: Option<Tracker>,
    countdown: Countdown,
    waker: Waker,
    linger: Duration,
    was_asked_to_stop: bool,
    /// Set once the command has ended.
    leftovers: Option<Leftovers>,
}

impl<'a> Watchdog<'a> {
    fn start(dlock: &'a Channel, command: &ChildCommand, scope: KillScope) -> io::Result<Self> {
        SigSet::all().thread_block()?;
        rename()?;
        prctl::set_child_subreaper(true)?;
        let (first_group, first_session) = (getpgrp(), getsid(None)?);
        let (gate, other_end) = Channel::pair()?;
        // SAFETY: this process has one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            drop(gate);
            // SAFETY: this process never returns to the code that owns the descriptor. It must be
            // closed because, while a copy is open here, `dlock` cannot see the watchdog die.
            unsafe { libc::close(dlock.fd().as_raw_fd()) };
            exit(command.await_start(&other_end))
        };
        let mut kill_switch = None;
        // With a terminal, the command stays in the shell's job, so that input, Ctrl-C and Ctrl-Z
        // work.
        if !command.has_terminal {
            setpgid(child, child)?;
            kill_switch.insert(KillSwitch::new()?).arm(KillTarget::Group(child))?;
        }
        setsid()?;
        Ok(Self {
            dlock,
            scope,
            command: child,
            gate,
            first_group,
            kill_switch,
            first_session,
            tracker: None,
            countdown: Countdown::default(),
            waker: Waker::new()?,
            linger: command.linger,
            was_asked_to_stop: false,
            leftovers: None,
        })
    }

    /// The watchdog's main loop. Returns when the tree has ended, or what is left of it must be
    /// killed.
    fn watch(mut self) -> io::Result<Ended> {
        let flags = SfdFlags::SFD_NONBLOCK;
        let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?;
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::empty())?;
        loop {
            children.read_signal()?;
            let has_children = self.reap();
            if let Some(Leftovers { status, .. }) = self.leftovers.filter(|_| !has_children) {
                let warned = self.countdown.warned;
                return Ok(if warned { Ended::Stopped } else { Ended::Exited(status) });
            }
            if !self.handle_requests()? {
                return Ok(Ended::Stopped);
            }
            let deadline = match self.countdown.step(now()) {
                CountdownStep::Kill => return Ok(Ended::Stopped),
                CountdownStep::Warn { kill_at } => {
                    self.scope.terminate_all(|| now() < kill_at);
                    continue;
                }
                CountdownStep::SleepUntil(time) => Some(time),
                CountdownStep::Sleep => None,
            };
            if let Some(ended) = self.signal_leftovers() {
                return Ok(ended);
            }
            if let Some(tracker) = &mut self.tracker {
                tracker.update(|| !self.countdown.is_due(now()));
            }
            let search_at = self.tracker.as_ref().map(|tracker| tracker.next_search);
            let signal_at = self.leftovers.map(|leftovers| leftovers.signal_at);
            timer.unset()?;
            if let Some(time) = [deadline, search_at, signal_at].into_iter().flatten().min() {
                let expiry = Expiration::OneShot(time.0.into());
                timer.set(expiry, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
            }
            let sources = [self.dlock.fd(), children.as_fd(), timer.as_fd()];
            match poll(&mut sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), PollTimeout::NONE)
            {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Reaps dead children, and notes when the command has ended. Returns false once no child is
    /// left.
    fn reap(&mut self) -> bool {
        // Stop at the deadline, or a tree that keeps making orphans could hold the watchdog in this
        // loop.
        while !self.countdown.is_due(now()) {
            let mut status = 0;
            // SAFETY: `status` is valid. The wrapper in nix fails on real-time signals.
            match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) } {
                ..0 => return false,
                0 => return true,
                pid if pid == self.command.as_raw() && self.leftovers.is_none() => {
                    self.note_end(status);
                }
                _ => {}
            }
        }
        true
    }

    fn note_end(&mut self, wait_status: i32) {
        let was_killed = libc::WIFSIGNALED(wait_status);
        let status = match was_killed {
            true => 128 + libc::WTERMSIG(wait_status) as u8,
            false => libc::WEXITSTATUS(wait_status) as u8,
        };
        // Leftover processes get time to finish only if the command exited of its own accord.
        let was_stopped = was_killed || self.was_asked_to_stop || self.countdown.warned;
        let linger = if was_stopped { Duration::ZERO } else { self.linger };
        self.leftovers = Some(Leftovers::new(status, now(), linger));
    }

    /// Sends SIGTERM to what the command left running, if that is due. Returns how the tree ended
    /// once it is time for SIGKILL, which `main` sends.
    fn signal_leftovers(&mut self) -> Option<Ended> {
        let leftovers = self.leftovers.as_mut().filter(|left| now() >= left.signal_at)?;
        // The lock is being lost, and the whole tree has already been sent SIGTERM.
        if self.countdown.warned {
            return Some(Ended::Stopped);
        }
        let in_time = || !self.countdown.is_due(now());
        let is_last = leftovers.terminated || self.linger.is_zero();
        let notice = Leftovers::describe(if is_last { "SIGKILL" } else { "SIGTERM" }, in_time);
        let _ = self.dlock.send(&WatchdogReport::Notice(notice));
        if is_last {
            return Some(Ended::Exited(leftovers.status));
        }
        self.scope.terminate_all(in_time);
        (leftovers.terminated, leftovers.signal_at) = (true, now() + self.linger);
        None
    }

    /// Handles the pending requests from `dlock`. Returns false if the tree must be killed at once.
    fn handle_requests(&mut self) -> io::Result<bool> {
        loop {
            match self.dlock.try_receive() {
                Ok(Some(WatchdogRequest::Deadline { warn_at, kill_at })) => {
                    let (warn_at, kill_at) = self.countdown.set(Instant(warn_at), Instant(kill_at));
                    self.waker.set(warn_at, kill_at)?;
                }
                // `dlock` was frozen between the grant and this request, so the lease is nearly
                // over and the command must not start.
                Ok(Some(WatchdogRequest::Start(_))) if self.countdown.is_due(now()) => {
                    return Ok(false);
                }
                Ok(Some(WatchdogRequest::Start(held))) => {
                    let _ = self.gate.send(&held);
                    if self.scope == KillScope::Descendants {
                        self.tracker = Some(Tracker::new(self.first_session));
                    }
                }
                Ok(Some(WatchdogRequest::Signal(signal))) => self.pass_on(signal),
                Ok(None) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                Err(error) => return Err(error),
            }
        }
    }

    fn pass_on(&mut self, signal: ReceivedSignal) {
        if let Some(leftovers) = &mut self.leftovers {
            if signal.asks_to_stop() {
                // The signal cuts short work that still had time to finish, so the run must not
                // count as a success.
                if leftovers.status == 0 && !leftovers.terminated && now() < leftovers.signal_at {
                    leftovers.status = 128 + signal.number as u8;
                }
                leftovers.signal_at = now();
            }
            return;
        }
        self.was_asked_to_stop |= signal.asks_to_stop();
        if signal.from_terminal && getpgid(Some(self.command)) == Ok(self.first_group) {
            return;
        }
        // A shell acts on SIGINT only after the program that it waits for has ended, so SIGINT goes
        // to the whole group. In a container, though, SIGINT is the stop signal, which is meant for
        // the main process alone.
        let to_group = signal.number == libc::SIGINT
            && self.kill_switch.is_some()
            && self.scope == KillScope::Descendants;
        let pid = self.command.as_raw();
        // SAFETY: `kill` has no preconditions. The pid is not reused until `reap` collects it.
        unsafe { libc::kill(if to_group { -pid } else { pid }, signal.number) };
    }
}

/// Renames the watchdog so that `pkill dlock` and `pkill -f dlock` do not match it. It must survive
/// `dlock` to kill the tree.
fn rename() -> io::Result<()> {
    const NAME: &CStr = c"lock-watchdog";
    if let Some(arguments) = procfs::own_arguments() {
        // SAFETY: the kernel says that the arguments are there, and nothing reads them again.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(arguments.start as *mut u8, arguments.len()) };
        bytes.fill(0);
        bytes.iter_mut().zip(NAME.to_bytes()).for_each(|(byte, letter)| *byte = *letter);
    }
    Ok(prctl::set_name(NAME)?)
}

/// The deadline, and whether the tree has been told to stop.
#[derive(Default)]
struct Countdown {
    /// When to warn and when to kill; none until the grant.
    times: Option<(Instant, Instant)>,
    warned: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum CountdownStep {
    Sleep,
    SleepUntil(Instant),
    Warn { kill_at: Instant },
    Kill,
}

impl Countdown {
    /// Sets the times to warn and to kill, and returns those that are then in force.
    fn set(&mut self, warn_at: Instant, kill_at: Instant) -> (Instant, Instant) {
        let times = match self.times {
            // Once the tree has been sent SIGTERM, a late renewal cannot postpone the kill.
            Some((warned_at, earlier)) if self.warned => (warned_at, earlier.min(kill_at)),
            _ => (warn_at, kill_at),
        };
        *self.times.insert(times)
    }

    fn next(&self) -> Option<Instant> {
        self.times.map(|(warn_at, kill_at)| if self.warned { kill_at } else { warn_at })
    }

    fn is_due(&self, now: Instant) -> bool {
        self.next().is_some_and(|time| now >= time)
    }

    fn step(&mut self, now: Instant) -> CountdownStep {
        match self.times {
            Some((_, kill_at)) if now >= kill_at => CountdownStep::Kill,
            Some((_, kill_at)) if self.is_due(now) => {
                self.warned = true;
                CountdownStep::Warn { kill_at }
            }
            _ => self.next().map_or(CountdownStep::Sleep, CountdownStep::SleepUntil),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Instant {
        Instant(std::time::Duration::from_secs(seconds))
    }

    #[test]
    fn a_renewal_puts_off_the_end_only_until_the_warning() {
        let mut countdown = Countdown::default();
        assert_eq!(countdown.step(at(1)), CountdownStep::Sleep);
        countdown.set(at(10), at(11));
        countdown.set(at(20), at(21));
        assert_eq!(countdown.step(at(12)), CountdownStep::SleepUntil(at(20)));
        assert_eq!(countdown.step(at(20)), CountdownStep::Warn { kill_at: at(21) });
        countdown.set(at(30), at(31));
        assert_eq!(countdown.step(at(20)), CountdownStep::SleepUntil(at(21)));
        assert_eq!(countdown.step(at(21)), CountdownStep::Kill);
    }
}
