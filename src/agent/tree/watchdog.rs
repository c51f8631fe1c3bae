//! The process that ends the tree on time, whatever has become of `dlock`.
//!
//! It does no network I/O, and waits for nothing but its deadline, its orders and its children.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp, setpgid, setsid};

use super::channel::{Channel, Ended, Order};
use super::command::Command;
use super::sweep::Reach;
use super::tripwire::Tripwire;
use crate::agent::signals::Received;
use crate::agent::{footprint, procfs, say};
use crate::host::now;
use crate::lock::Instant;

pub fn main(dlock: &Channel, command: &Command, reach: Reach, job: Option<&Tripwire>) -> ! {
    // The tripwire goes with the watchdog, so the command's group is killed before the search starts.
    let ended = Watchdog::start(dlock, command, reach).and_then(Watchdog::watch);
    reach.kill_all();
    job.inspect(|job| job.disarm());
    match ended {
        Ok(ended) => drop(dlock.send(&ended)),
        Err(error) => say(format_args!("the watchdog failed: {error}")),
    }
    exit(0)
}

/// Ends a forked process without running what its parent registered.
pub fn exit(status: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

struct Watchdog<'a> {
    dlock: &'a Channel,
    reach: Reach,
    command: Pid,
    /// Tells the command's process to start.
    gate: Channel,
    /// The process group of `dlock`.
    first_group: Pid,
    /// Set when the command has a group of its own.
    tripwire: Option<Tripwire>,
    countdown: Countdown,
}

impl<'a> Watchdog<'a> {
    fn start(dlock: &'a Channel, command: &Command, reach: Reach) -> io::Result<Self> {
        SigSet::all().thread_block()?;
        rename()?;
        prctl::set_child_subreaper(true)?;
        let first_group = getpgrp();
        let (gate, other_end) = Channel::pair()?;
        // SAFETY: this process has one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            drop(gate);
            // SAFETY: this process never returns to the owner. While the descriptor is open here,
            // `dlock` cannot see the watchdog die.
            unsafe { libc::close(dlock.fd().as_raw_fd()) };
            exit(command.await_start(&other_end))
        };
        let mut tripwire = None;
        // With a terminal it stays in the shell's job, so that input, Ctrl-C and Ctrl-Z work.
        if !command.has_terminal {
            setpgid(child, child)?;
            tripwire.insert(Tripwire::new()?).arm(child)?;
        }
        setsid()?;
        let countdown = Countdown::default();
        Ok(Self { dlock, reach, command: child, gate, first_group, tripwire, countdown })
    }

    /// Returns when what is left of the tree must be killed.
    fn watch(mut self) -> io::Result<Ended> {
        let flags = SfdFlags::SFD_NONBLOCK;
        let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?;
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::empty())?;
        let mut start_up = PollTimeout::try_from(footprint::START_UP).map_err(io::Error::other)?;
        loop {
            children.read_signal()?;
            if let Some(status) = self.reap() {
                return Ok(if self.countdown.warned {
                    Ended::Stopped
                } else {
                    Ended::Exited(status)
                });
            }
            if !self.obey()? {
                return Ok(Ended::Stopped);
            }
            match self.countdown.step(now()) {
                Step::Kill => return Ok(Ended::Stopped),
                Step::Warn { kill_at } => {
                    self.reach.terminate_all(|| now() < kill_at);
                    continue;
                }
                Step::SleepUntil(time) => {
                    let expiry = Expiration::OneShot(time.0.into());
                    timer.set(expiry, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
                }
                Step::Sleep => {}
            }
            let sources = [self.dlock.fd(), children.as_fd(), timer.as_fd()];
            match poll(&mut sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), start_up) {
                Ok(0) => {
                    footprint::shed_code();
                    start_up = PollTimeout::NONE;
                }
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Collects dead children, and gives the command's status once it is among them.
    fn reap(&self) -> Option<u8> {
        // A tree that keeps making orphans must not keep the deadline from being looked at.
        while !self.countdown.is_due(now()) {
            let mut status = 0;
            // SAFETY: `status` is valid. The wrapper in nix fails on real-time signals.
            match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) } {
                ..=0 => break,
                pid if pid != self.command.as_raw() => {}
                _ if libc::WIFSIGNALED(status) => return Some(128 + libc::WTERMSIG(status) as u8),
                _ => return Some(libc::WEXITSTATUS(status) as u8),
            }
        }
        None
    }

    /// Carries out the orders that have come. False if the tree must end at once.
    fn obey(&mut self) -> io::Result<bool> {
        loop {
            match self.dlock.try_receive() {
                Ok(Some(Order::Deadline { warn_at, kill_at })) => {
                    self.countdown.set(Instant(warn_at), Instant(kill_at));
                }
                // `dlock` was frozen between the grant and this order.
                Ok(Some(Order::Start(_))) if self.countdown.is_due(now()) => return Ok(false),
                Ok(Some(Order::Start(held))) => drop(self.gate.send(&held)),
                Ok(Some(Order::Signal(signal))) => self.pass_on(signal),
                Ok(None) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                Err(error) => return Err(error),
            }
        }
    }

    fn pass_on(&self, signal: Received) {
        if signal.from_terminal && getpgid(Some(self.command)) == Ok(self.first_group) {
            return;
        }
        // A shell heeds SIGINT only once the program that it waits for has. In a container,
        // though, it is the stop signal, which is for the main process alone.
        let to_group = signal.number == libc::SIGINT
            && self.tripwire.is_some()
            && self.reach == Reach::Descendants;
        let pid = self.command.as_raw();
        // SAFETY: it has no preconditions. The pid is not reused before `reap` has reported it.
        unsafe { libc::kill(if to_group { -pid } else { pid }, signal.number) };
    }
}

/// Takes a name that `pkill dlock` and `pkill -f dlock` do not match: they must not kill both.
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
enum Step {
    Sleep,
    SleepUntil(Instant),
    Warn { kill_at: Instant },
    Kill,
}

impl Countdown {
    fn set(&mut self, warn_at: Instant, kill_at: Instant) {
        self.times = match self.times {
            // A renewal that comes after the warning cannot take it back.
            Some((warned_at, earlier)) if self.warned => Some((warned_at, earlier.min(kill_at))),
            _ => Some((warn_at, kill_at)),
        };
    }

    fn next(&self) -> Option<Instant> {
        self.times.map(|(warn_at, kill_at)| if self.warned { kill_at } else { warn_at })
    }

    fn is_due(&self, now: Instant) -> bool {
        self.next().is_some_and(|time| now >= time)
    }

    fn step(&mut self, now: Instant) -> Step {
        match self.times {
            Some((_, kill_at)) if now >= kill_at => Step::Kill,
            Some((_, kill_at)) if self.is_due(now) => {
                self.warned = true;
                Step::Warn { kill_at }
            }
            _ => self.next().map_or(Step::Sleep, Step::SleepUntil),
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
        assert_eq!(countdown.step(at(1)), Step::Sleep);
        countdown.set(at(10), at(11));
        countdown.set(at(20), at(21));
        assert_eq!(countdown.step(at(12)), Step::SleepUntil(at(20)));
        assert_eq!(countdown.step(at(20)), Step::Warn { kill_at: at(21) });
        countdown.set(at(30), at(31));
        assert_eq!(countdown.step(at(20)), Step::SleepUntil(at(21)));
        assert_eq!(countdown.step(at(21)), Step::Kill);
    }
}
