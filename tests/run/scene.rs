//! One test's lock and working directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Cluster, Operator, Process, Proxy, Replica, env, eventually, unique};

pub const DLOCK: &str = env!("CARGO_BIN_EXE_dlock");
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs until the test makes the file `finish`, or removes its directory.
pub const HOLD: &str = "echo $$ >started; while [ -e started -a ! -e finish ]; do sleep 0.02; done";

/// Ignores SIGTERM, and keeps writing from an orphan in another session.
pub const STUBBORN: &str = r#"
    trap '' TERM
    echo $PPID >watchdog
    (setsid sh -c 'echo $$ >started; while echo old >>log; do sleep 0.01; done' &)
    while [ -e watchdog -a ! -e finish ]; do sleep 0.02; done"#;

pub struct Scene {
    pub url: String,
    pub lock: String,
    pub variables: Vec<(&'static str, String)>,
    directory: TempDir,
}

impl Scene {
    /// For what is the same on every backend.
    pub fn new() -> Self {
        Self::on(&env::redis_url())
    }

    pub fn on(url: &str) -> Self {
        let directory = TempDir::with_prefix("dlock-run-").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        Self { url: url.to_owned(), lock: unique("run"), variables: Vec::new(), directory }
    }

    /// A DistributedLock with this lease and a running operator, with the webhook's variables.
    pub async fn through_operator(lease: &str) -> (Self, Operator, Replica) {
        let operator = Operator::install(&Cluster::shared().await).await;
        let mut scene = Self::on("");
        operator.apply_lock(&scene.lock, json!({"leaseDuration": lease})).await;
        let (replica, namespace) = (operator.start().await, operator.namespace());
        namespace.create_service_account("app").await;
        scene.write("token", &namespace.token("app", Some("dlock"), None).await);
        scene.write("ca.crt", &operator.ca().await);
        scene.variables = vec![
            ("DLOCK_SERVER", replica.url()),
            ("DLOCK_TOKEN_FILE", "token".into()),
            ("DLOCK_CA_FILE", "ca.crt".into()),
            ("DLOCK_NAMESPACE", namespace.name().into()),
        ];
        (scene, operator, replica)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Waits for a whole line in the file, and gives what it holds.
    pub async fn await_file(&self, name: &str) -> String {
        let check = async || self.read(name).strip_suffix('\n').map(str::to_owned);
        eventually(&format!("the file {name}"), PATIENCE, check).await
    }

    pub async fn pid_in(&self, name: &str) -> Pid {
        Pid::from_raw(self.await_file(name).await.parse().unwrap())
    }

    /// A program in this directory, with `$DLOCK`, `$DLOCK_BACKEND` and `$LOCK`.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).env("KUBECONFIG", env::kubeconfig());
        command.env("DLOCK", DLOCK).env("DLOCK_BACKEND", &self.url).env("LOCK", &self.lock);
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn dlock(&self, args: &[&str]) -> Command {
        let mut command = self.program(DLOCK);
        command.args(args);
        command
    }

    pub fn shell(&self, script: &str) -> Process {
        let mut command = self.program("sh");
        command.args(["-c", script]);
        start(command)
    }

    pub fn run_command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.dlock(&["run"]);
        command.args(flags).args([&self.lock, "--", "sh", "-c", script]);
        command
    }

    pub fn run(&self, flags: &[&str], script: &str) -> Process {
        start(self.run_command(flags, script))
    }

    /// Returns once the script has written the file `started`.
    pub async fn holder(&self, flags: &[&str], script: &str) -> Process {
        let holder = self.run(flags, script);
        self.await_file("started").await;
        holder
    }

    /// Returns once it is in the queue.
    pub async fn waiter(&self, flags: &[&str], script: &str) -> Process {
        let waiter = self.run(flags, script);
        waiter.wait_for_output("held by", PATIENCE).await;
        waiter
    }

    /// Waits for the lock, and then gives the old holder time to write after it.
    pub async fn successor(&self) -> Process {
        self.waiter(&[], "echo new >>log; sleep 0.3").await
    }

    /// Checks that a `successor` ran, and that the `STUBBORN` script was dead by then.
    pub async fn assert_took_over(&self, successor: &Process) {
        assert_eq!(code(successor).await, 0);
        let log = self.read("log");
        assert!(log.starts_with("old\n") && log.ends_with("new\n"), "{log}");
        assert!(is_gone(self.pid_in("started").await));
    }

    /// What `dlock status` says of the lock.
    pub async fn status(&self) -> Value {
        let status = start(self.dlock(&["status", &self.lock, "-o", "json"]));
        assert_eq!(code(&status).await, 0);
        serde_json::from_str::<Value>(&status.stdout()).unwrap()["locks"][0].take()
    }

    /// Sends the command's traffic through a proxy of its own.
    pub fn through_proxy(&self, mut command: Command) -> (Proxy, Process) {
        if self.url != "kubernetes" {
            let (proxy, url) = Proxy::for_url(&self.url);
            command.env("DLOCK_BACKEND", url);
            return (proxy, start(command));
        }
        let mut config = kube::config::Kubeconfig::read_from(env::kubeconfig()).unwrap();
        let server = &mut config.clusters[0].cluster.as_mut().unwrap().server;
        let (proxy, url) = Proxy::for_url(server.as_ref().unwrap());
        *server = Some(url);
        let name = unique("kubeconfig");
        self.write(&name, &serde_json::to_string(&config).unwrap());
        command.env("KUBECONFIG", self.path(&name));
        (proxy, start(command))
    }
}

pub fn start(command: Command) -> Process {
    Process::spawn("dlock", command)
}

pub async fn code(process: &Process) -> i32 {
    let status = process.wait(PATIENCE).await;
    status.code().unwrap_or_else(|| panic!("it ended with {status}"))
}

/// A zombie counts: whoever inherits an orphan may never collect it.
pub fn is_gone(pid: Pid) -> bool {
    kill(pid, None).is_err()
        || fs::read_to_string(format!("/proc/{pid}/stat"))
            .map_or(true, |stat| stat.contains(") Z "))
}

/// Makes one test on each backend out of each `async fn $case(Scene)`.
macro_rules! on_each_backend {
    ($($case:ident),+ $(,)?) => {
        on_each_backend!(@one kubernetes, String::from("kubernetes"), $($case),+);
        on_each_backend!(@one postgres, $crate::support::env::postgres_url(), $($case),+);
        on_each_backend!(@one mysql, $crate::support::env::mysql_url(), $($case),+);
        on_each_backend!(@one redis, $crate::support::env::redis_url(), $($case),+);
        on_each_backend!(@one zookeeper, $crate::support::env::zookeeper_url(), $($case),+);
    };
    (@one $backend:ident, $url:expr, $($case:ident),+) => {
        mod $backend {
            $(#[tokio::test]
            async fn $case() {
                super::$case($crate::scene::Scene::on(&$url)).await;
            })+
        }
    };
}
pub(crate) use on_each_backend;
