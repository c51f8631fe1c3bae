//! Signals for a process and everything below it.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Stops the tree from the top down, so that none of it forks unseen. Returns its members.
pub fn freeze(root: Pid) -> Vec<Pid> {
    send(root, Signal::SIGSTOP);
    let mut members = vec![root];
    members.extend(children(root).into_iter().flat_map(freeze));
    members
}

pub fn thaw(root: Pid) {
    children(root).into_iter().for_each(thaw);
    send(root, Signal::SIGCONT);
}

/// Whether the process exists and is no zombie.
pub fn is_alive(pid: Pid) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state != 'Z')
}

pub fn send(pid: Pid, signal: Signal) {
    // It may have exited since it was listed.
    let _ = kill(pid, signal);
}

pub fn children(parent: Pid) -> Vec<Pid> {
    fs::read_dir("/proc")
        .expect("list /proc")
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .filter(|&pid| state_and_parent(pid).is_some_and(|(_, its_parent)| its_parent == parent))
        .collect()
}

fn state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (_, after_name) = stat.rsplit_once(") ")?;
    let mut fields = after_name.split(' ');
    let state = fields.next()?.parse().ok()?;
    Some((state, Pid::from_raw(fields.next()?.parse().ok()?)))
}
