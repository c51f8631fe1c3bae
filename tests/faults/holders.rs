//! The processes that take locks, each started again when it ends.

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::time::sleep;

use crate::bell::Listener;
use crate::clients::{self, Stop};
use crate::cues::Cues;
use crate::driver::Driver;
use crate::journal::{Journal, now};
use crate::locks::{Claim, LEADER, LockUse, MUTEX, ROTA, lease_text, permits};
use crate::network::Network;
use crate::programs;
use crate::support::{Process, env, free_port};
use crate::trial::Failure;

const POLL: Duration = Duration::from_millis(150);
pub const LOCK_LOST: i32 = 76;

pub struct Holder {
    pub name: String,
    pub way: LockUse,
    /// To the backend, or else to the operator's replicas.
    pub network: Network,
    pub is_direct: bool,
    pub namespace: String,
    pub variables: Vec<(&'static str, String)>,
    pub directory: PathBuf,
    pub process: RefCell<Option<Rc<Process>>>,
    /// The first ending that no fault explains. It fails the run, which still goes on.
    pub surprise: OnceCell<Failure>,
}

impl Holder {
    /// The latest, which may have ended.
    pub fn process(&self) -> Rc<Process> {
        self.process.borrow().clone().expect("it has been started")
    }

    pub async fn keep_running(&self, mut bell: Listener) {
        let sidecar_address = format!("127.0.0.1:{}", free_port());
        loop {
            let (process, driver) = self.start(&sidecar_address);
            self.process.replace(Some(process.clone()));
            let ending = async {
                loop {
                    match process.exit_status() {
                        Some(status) => break status,
                        None => sleep(POLL).await,
                    }
                }
            };
            let status = tokio::select! {
                status = ending => status,
                () = self.use_sidecar(&process, &sidecar_address), if self.way == LockUse::Sidecar => {
                    unreachable!()
                }
                () = self.use_driver(driver) => unreachable!(),
            };
            keep_output(&self.directory, &self.name, &process);
            let was_killed = status.signal() == Some(Signal::SIGKILL as i32);
            let was_stopped =
                status.code() == Some(LOCK_LOST) || process.stderr().contains("the watchdog died");
            if !(status.success() || was_killed || was_stopped) {
                let message = format!("{} ended with {status}: {}", self.name, process.stderr());
                self.surprise.get_or_init(|| Failure { message, time: now() });
                bell.rest().await;
            }
            if matches!(self.way, LockUse::RunOnBackend | LockUse::RunThroughOperator) {
                bell.rest().await;
            }
        }
    }

    fn start(&self, sidecar_address: &str) -> (Rc<Process>, Option<Driver>) {
        if let Some(language) = self.way.language() {
            let mut command = self.program(&language.driver());
            command.env("DLOCK_NAMESPACE", &self.namespace);
            let driver = Driver::spawn(&self.name, command);
            return (driver.process.clone(), Some(driver));
        }
        let command = match self.way {
            LockUse::Library | LockUse::ClaimApi => self.library(),
            LockUse::Sidecar => self.sidecar(sidecar_address),
            _ => self.run(),
        };
        (Rc::new(Process::spawn(&self.name, command)), None)
    }

    /// It never returns, since the end of the process is noticed by its exit status.
    async fn use_driver(&self, driver: Option<Driver>) {
        if let Some(mut driver) = driver {
            let Err(stop) = clients::work(self, &mut driver).await;
            if let Stop::Unexpected(answer) = stop {
                let message = format!("{} answered {answer:?}", self.name);
                self.surprise.get_or_init(|| Failure { message, time: now() });
                driver.process.kill();
            }
        }
        std::future::pending().await
    }

    fn program(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).env_clear().envs(self.variables.iter().cloned());
        command
    }

    fn library(&self) -> Command {
        let mut command = self.program(&this_executable());
        command.args([programs::LIBRARY, &self.name, &self.namespace]);
        command
    }

    pub fn dlock(&self, subcommand: &str, lock: &str) -> Command {
        let mut command = self.program(&env::dlock_binary());
        command.args([subcommand, "-N", &self.namespace, "--holder", &self.name]);
        if self.is_direct {
            command.args(["--lease", &lease_text(), "--permits", &permits(lock).to_string()]);
        }
        command
    }

    fn run(&self) -> Command {
        let is_long = Cues::new(&self.directory).has_long_job(&self.name);
        let lock = if is_long { MUTEX } else { ROTA[rand::random_range(..ROTA.len())] };
        let claim = Claim::new(&self.name, self.way, lock);
        let mut command = self.dlock("run", lock);
        command.args(claim.shared.then_some("--shared")).args([lock, "--"]);
        command.arg(this_executable()).args([programs::COMMAND, &claim.to_string()]);
        command
    }

    fn sidecar(&self, address: &str) -> Command {
        let mut command = self.dlock("sidecar", LEADER);
        command.args(["--listen", address, LEADER]);
        command
    }

    /// Plays the application, which asks before each piece of work, and in time shuts down.
    async fn use_sidecar(&self, sidecar: &Process, address: &str) {
        let (journal, cues) = (Journal::open(&self.directory), Cues::new(&self.directory));
        let claim = Claim::new(&self.name, self.way, LEADER);
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let ask = async || {
            let answer = http.get(format!("http://{address}/leader")).send().await.ok()?;
            answer.error_for_status().ok()?.json::<Value>().await.ok()?["fencingToken"].as_u64()
        };
        let (mut token_before, mut work_left) = (None, rand::random_range(6..16));
        while work_left > 0 || cues.has_long_job(&self.name) {
            let (time, token) = (now(), ask().await);
            // An answer on each side shows that it led at that very time.
            if let Some(token) = token.filter(|_| token == token_before) {
                journal.write(&claim, token, time);
                work_left -= 1;
            }
            token_before = token;
            sleep(if token.is_some() { POLL } else { POLL * 2 }).await;
        }
        sidecar.signal(Signal::SIGTERM);
        std::future::pending().await
    }
}

/// Adds what a process printed to the file of that name.
pub fn keep_output(directory: &Path, name: &str, process: &Process) {
    let file =
        File::options().create(true).append(true).open(directory.join(format!("{name}.log")));
    let heading = format!("--- {:.3?}, {:?}", now(), process.exit_status());
    write!(file.expect("open a log"), "{heading}\n{}", process.stderr()).expect("write a log");
}

pub fn this_executable() -> PathBuf {
    std::env::current_exe().expect("this executable's path")
}
