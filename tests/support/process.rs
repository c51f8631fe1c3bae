use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::{Poller, clock, process_tree};

const LINES_SHOWN_ON_PANIC: usize = 60;

/// A child in its own process group. Its output is captured, and shown if the test panics.
///
/// Dropping it kills all that it started. The child also dies with the test process.
pub struct Process {
    name: String,
    /// Reaped only on drop, so that its pid never comes to mean another process.
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(name: &str, command: Command) -> Self {
        Self::spawn_with(name, command, Stdio::null(), None)
    }

    /// Like `spawn`, with this standard input. Standard output that goes to `output` is not captured.
    pub fn spawn_with(
        name: &str,
        mut command: Command,
        input: Stdio,
        output: Option<Stdio>,
    ) -> Self {
        let (stdout, stderr) = (output_file(), output_file());
        command
            .stdin(input)
            .stdout(output.unwrap_or_else(|| stdout.reopen().expect("open the output file").into()))
            .stderr(stderr.reopen().expect("open the output file"))
            .process_group(0);
        // SAFETY: these calls are async-signal-safe, and the closure allocates nothing.
        unsafe {
            command.pre_exec(|| {
                // A background job or `nohup` ignores these, and children would inherit that.
                for ignored in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTSTP] {
                    signal(ignored, SigHandler::SigDfl)?;
                }
                Ok(set_pdeathsig(Signal::SIGKILL)?)
            })
        };
        let child = spawn_from_lasting_thread(command)
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name: name.to_owned(), child, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn children(&self) -> Vec<Pid> {
        process_tree::children(self.pid())
    }

    pub fn stdout(&self) -> String {
        read_output(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_output(&self.stderr)
    }

    /// Signals the child alone, as `freeze`, `thaw` and `kill` do.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).expect("signal a child");
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Returns once the child is dead.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.observe_exit(WaitPidFlag::empty());
    }

    /// Freezes the child and its descendants, as if their host had paused.
    pub fn freeze_tree(&self) {
        process_tree::freeze(self.pid());
    }

    pub fn thaw_tree(&self) {
        process_tree::thaw(self.pid());
    }

    /// Kills the child and its descendants before any can react, as if their host had died.
    pub fn kill_tree(&self) {
        let members = process_tree::freeze(self.pid());
        for &pid in members.iter().rev() {
            process_tree::send(pid, Signal::SIGKILL);
        }
        self.observe_exit(WaitPidFlag::empty());
        while members.iter().copied().any(process_tree::is_alive) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.observe_exit(WaitPidFlag::WNOHANG)
    }

    pub async fn wait(&self, timeout: Duration) -> ExitStatus {
        let mut patience = Poller::new(format!("{} to exit", self.name), timeout);
        loop {
            match self.exit_status() {
                Some(status) => return status,
                None => patience.pause().await,
            }
        }
    }

    /// Waits until `text` appears on standard output or standard error.
    pub async fn wait_for_output(&self, text: &str, timeout: Duration) {
        let mut patience = Poller::new(format!("{} to print {text:?}", self.name), timeout);
        while !self.stdout().contains(text) && !self.stderr().contains(text) {
            patience.pause().await;
        }
    }

    fn observe_exit(&self, flags: WaitPidFlag) -> Option<ExitStatus> {
        let flags = flags | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.pid()), flags).expect("wait for a child") {
            WaitStatus::Exited(_, code) => Some(ExitStatus::from_raw(code << 8)),
            WaitStatus::Signaled(_, signal, _) => Some(ExitStatus::from_raw(signal as i32)),
            _ => None,
        }
    }

    fn show_output(&self) {
        for (stream, output) in [("stdout", self.stdout()), ("stderr", self.stderr())] {
            let lines: Vec<_> = output.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_PANIC)..];
            if !tail.is_empty() {
                eprintln!("---- {} {stream} ----\n{}", self.name, tail.join("\n"));
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_tree();
        // Orphans have left the tree, but not the group.
        let _ = killpg(self.pid(), Signal::SIGKILL);
        clock::clear_remains(self.pid());
        let _ = self.child.wait();
        if thread::panicking() {
            self.show_output();
        }
    }
}

/// The parent-death signal fires when the spawning *thread* ends, so one thread that never
/// ends spawns every child.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).expect("the spawner runs");
    child.recv().expect("the spawner answers")
}

fn output_file() -> NamedTempFile {
    NamedTempFile::with_prefix("dlock-output-").expect("create an output file")
}

fn read_output(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).expect("read the output file")).into_owned()
}
