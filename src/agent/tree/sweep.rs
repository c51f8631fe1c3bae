//! Finds and signals all the descendants of this process.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::agent::procfs::{self, Stat};
use crate::agent::say;

/// How many listed processes are handled between two checks of the most recently created pid.
const STRIDE: usize = 8;
/// How many rounds of killing run in quick succession. After that some process evidently cannot die
/// yet, and the rounds slow down.
const EAGER_ROUNDS: u32 = 1000;
const CANNOT_KILL: &str =
    "waiting for a process that cannot be killed: it is another user's, or stuck in the kernel";

/// How the processes of the tree are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillScope {
    /// The PID namespace ends with `dlock`, so one call can signal all of it.
    Namespace,
    /// The processes are found by following parent links in `/proc`.
    Descendants,
}

impl KillScope {
    pub fn of_this_process() -> Self {
        if Pid::this().as_raw() == 1 { Self::Namespace } else { Self::Descendants }
    }

    /// Sends SIGTERM to each process, once. It gives up when `in_time` turns false.
    pub fn terminate_all(self, in_time: impl Fn() -> bool) {
        if self == Self::Namespace {
            let _ = kill(Pid::from_raw(-1), Signal::SIGTERM);
            return;
        }
        // Parents are signalled first. If a shell's child died before the shell got its own signal,
        // the shell could exit without running its trap.
        for stat in descendants(in_time) {
            let _ = kill(stat.pid, Signal::SIGTERM);
        }
    }

    /// Sends SIGKILL to each process that one search finds.
    pub fn kill_once(self) {
        match self {
            Self::Namespace => drop(kill(Pid::from_raw(-1), Signal::SIGKILL)),
            Self::Descendants => DescendantSet::new().kill(),
        }
    }

    /// Kills until this process has no descendant left, and then returns true. Returns false if
    /// `keep_trying` turns false while some remain.
    pub fn kill_all(self, keep_trying: impl Fn() -> bool) -> bool {
        let mut rounds = 0u32;
        while reap() {
            self.kill_once();
            if !keep_trying() {
                return !reap();
            }
            rounds = rounds.saturating_add(1);
            if rounds == EAGER_ROUNDS {
                // Another thread prints, because a write to a full pipe would stop the killing.
                let _ = std::thread::Builder::new().spawn(|| say(CANNOT_KILL));
            }
            if reap() {
                let pause = if rounds < EAGER_ROUNDS { 500 } else { 50_000 };
                std::thread::sleep(Duration::from_micros(pause));
            }
        }
        true
    }
}

/// The processes below this one, as far as one search finds them before `in_time` turns false.
pub fn descendants(in_time: impl Fn() -> bool) -> Vec<Stat> {
    if !procfs::is_ours() {
        return Vec::new();
    }
    let Some(mut unvisited) = procfs::children(Pid::this()) else {
        let mut descendant_set = DescendantSet::new();
        let pids = procfs::pids().into_iter().take_while(|_| in_time());
        return pids.filter_map(|pid| descendant_set.member(pid)).collect();
    };
    let mut found = Vec::new();
    while let Some(pid) = unvisited.pop().filter(|_| in_time()) {
        found.extend(Stat::of(pid));
        unvisited.extend(procfs::children(pid).into_iter().flatten());
    }
    found
}

/// Whether some descendant runs as a user that this process has no permission to signal.
pub fn has_forbidden_descendant(in_time: impl Fn() -> bool) -> bool {
    descendants(in_time).iter().any(|stat| kill(stat.pid, None) == Err(nix::Error::EPERM))
}

/// Reaps dead children. Returns whether any child may be left.
fn reap() -> bool {
    // The loop is bounded, so that a tree which keeps making orphans cannot delay being killed.
    for _ in 0..4096 {
        match waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::__WALL)) {
            Err(nix::Error::ECHILD) => return false,
            Ok(WaitStatus::StillAlive) => break,
            _ => {}
        }
    }
    true
}

/// A cache of which processes descend from this one, built during one pass over `/proc`.
struct DescendantSet {
    this: Pid,
    /// When this process started. Any process that started earlier cannot be its descendant.
    started: u64,
    known: HashMap<Pid, Option<Stat>>,
    killed_groups: HashSet<Pid>,
}

impl DescendantSet {
    fn new() -> Self {
        let started = Stat::of("self").map_or(0, |stat| stat.started);
        Self { this: Pid::this(), started, known: HashMap::new(), killed_groups: HashSet::new() }
    }

    fn member(&mut self, pid: Pid) -> Option<Stat> {
        let mut line = Vec::new();
        let mut next = pid;
        let is_member = loop {
            if next == self.this {
                break true;
            }
            if let Some(known) = self.known.get(&next) {
                break known.is_some();
            }
            // If a parent has just gone, the next pass finds the child under its new one.
            let stat = Stat::of(next)?;
            self.known.insert(next, None);
            if stat.started < self.started {
                break false;
            }
            line.push(stat);
            next = stat.parent;
        };
        if is_member {
            self.known.extend(line.into_iter().map(|stat| (stat.pid, Some(stat))));
        }
        self.known.get(&pid).copied().flatten()
    }

    fn kill(&mut self) {
        for stride in procfs::pids().rchunks(STRIDE) {
            // A process that keeps forking and exiting has a new pid before its listed one is
            // reached. Checking the newest pid catches it.
            if let Some(newest) = procfs::newest() {
                self.kill_member(newest);
            }
            stride.iter().for_each(|&pid| self.kill_member(pid));
        }
    }

    fn kill_member(&mut self, pid: Pid) {
        let Some(stat) = self.member(pid) else { return };
        let _ = kill(pid, Signal::SIGKILL);
        // A signal to a group also reaches children that are being forked. But the group that
        // `dlock` started in may include the caller, so a group is killed only if a descendant
        // leads it or its session.
        let is_ours = self.member(stat.group).is_some() || self.member(stat.session).is_some();
        if is_ours && self.killed_groups.insert(stat.group) {
            let _ = killpg(stat.group, Signal::SIGKILL);
        }
    }
}
