//! Whole processes that hand a lock over: `dlock run`, `etcdctl lock` and client-go.

use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::client_go;
use crate::memory::{megabytes, parent};
use crate::operator::access::Access;
use crate::report::{Better, Report, Row, Samples, Target};
use crate::support::{Cluster, Store, env, unique};

const HANDOVERS: usize = 15;
const STARTS: usize = 30;
/// Time for a new process to join the queue, and settle as a long-lived one does.
const QUEUEING: Duration = Duration::from_millis(400);
const SHORT_LEASE_SECONDS: u64 = 3;
const WORK: [&str; 3] = ["sh", "-c", "echo $$; exec sleep 60"];

enum Tool {
    Dlock {
        store: Store,
        namespace: String,
    },
    /// `dlock run` through the operator. Its key is a tag of one of two locks, by its lease.
    Operator {
        access: Box<Access>,
        locks: [String; 2],
    },
    Etcdctl,
}

#[derive(Clone, Copy)]
enum End {
    /// `dlock` gets SIGTERM.
    Stops,
    /// The command gets SIGKILL.
    Crashes,
    /// Both get SIGKILL, as when a host is lost.
    Vanishes,
}

impl Tool {
    fn label(&self) -> &'static str {
        match self {
            Self::Dlock { store, .. } => crate::label(*store),
            Self::Operator { .. } => "Redis, through the operator",
            Self::Etcdctl => "etcdctl",
        }
    }

    fn command(&self, key: &str, lease_seconds: u64, work: &[&str]) -> Command {
        let mut command;
        match self {
            Self::Dlock { store, namespace } => {
                command = Command::new(env::dlock_binary());
                command.args(["run", "--backend", &store.url(), "-N", namespace]);
                command.arg(format!("--lease={lease_seconds}s"));
            }
            Self::Operator { access, locks } => {
                command = Command::new(env::dlock_binary());
                let lock = &locks[usize::from(lease_seconds == SHORT_LEASE_SECONDS)];
                command.envs(access.variables()).args(["run", lock, "--tag"]);
            }
            Self::Etcdctl => {
                command = Command::new("etcdctl");
                command.args(["--endpoints", &std::env::var("ETCD_URL").unwrap(), "lock"]);
                command.arg(format!("--ttl={lease_seconds}"));
            }
        }
        command
            .args([key, "--"])
            .args(work)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// The milliseconds from a holder's end to its successor's first output.
    async fn handover(&self, end: End, lease_seconds: u64) -> f64 {
        let key = unique("handover");
        let start = || self.command(&key, lease_seconds, &WORK).spawn().unwrap();
        let mut holder = start();
        let work = started(&mut holder).await;
        let mut successor = start();
        sleep(QUEUEING + Duration::from_millis(rand::random_range(0..25))).await;
        let ended = Instant::now();
        match end {
            End::Stops => kill(pid(&holder), Signal::SIGTERM).unwrap(),
            End::Crashes => kill(work, Signal::SIGKILL).unwrap(),
            End::Vanishes => {
                kill(pid(&holder), Signal::SIGKILL).unwrap();
                let _ = kill(work, Signal::SIGKILL);
            }
        }
        let next_work = started(&mut successor).await;
        let millis = ended.elapsed().as_secs_f64() * 1000.0;
        kill(next_work, Signal::SIGKILL).unwrap();
        tokio::try_join!(holder.wait(), successor.wait()).unwrap();
        millis
    }

    async fn start_to_exit(&self) -> f64 {
        let started = Instant::now();
        assert!(self.command("true", 15, &["true"]).status().await.unwrap().success());
        started.elapsed().as_secs_f64() * 1000.0
    }
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id().unwrap().try_into().unwrap())
}

/// Waits until the command runs, and gives its pid.
async fn started(tool: &mut Child) -> Pid {
    let mut line = String::new();
    BufReader::new(tool.stdout.take().unwrap()).read_line(&mut line).await.unwrap();
    Pid::from_raw(line.trim().parse().expect("the command did not start"))
}

/// Measures each tool in turn, `times` times over.
async fn alternate(
    tools: &[Tool],
    times: usize,
    measure: impl AsyncFn(&Tool) -> f64,
) -> Vec<Samples> {
    let mut samples = vec![Samples::default(); tools.len()];
    for _ in 0..times {
        for (tool, samples) in tools.iter().zip(&mut samples) {
            samples.0.push(measure(tool).await);
        }
    }
    samples
}

pub async fn run(report: &mut Report) {
    let cluster = Cluster::shared().await;
    let namespace = cluster.namespace("bench").await.name().to_owned();
    let dlock = Store::ALL.map(|store| Tool::Dlock { store, namespace: namespace.clone() });
    let access = Box::new(Access::start(&[]).await);
    let short_lease = format!("{SHORT_LEASE_SECONDS}s");
    let locks =
        [access.lock(Store::Redis, "15s").await, access.lock(Store::Redis, &short_lease).await];
    let others = [Tool::Operator { access, locks }, Tool::Etcdctl];
    let tools: Vec<_> = dlock.into_iter().chain(others).collect();
    let etcdctl = tools.len() - 1;
    let dlock = &tools[..etcdctl];
    let row = |measure: &str, index: usize, samples: &[Samples]| {
        Row::new(measure, tools[index].label(), Better::Lower, samples[index].clone())
    };

    let starts = alternate(&tools, STARTS, Tool::start_to_exit).await;
    let stops = alternate(dlock, HANDOVERS, async |tool| tool.handover(End::Stops, 15).await).await;
    let crashes =
        alternate(&tools, HANDOVERS, async |tool| tool.handover(End::Crashes, 15).await).await;
    let losses =
        alternate(&tools, 3, async |tool| tool.handover(End::Vanishes, SHORT_LEASE_SECONDS).await)
            .await;
    let client_go_crashes = [(); 3].map(|()| client_go::crash(&cluster, &namespace));
    let client_go_crashes = Samples(join_all(client_go_crashes).await);

    for (index, tool) in dlock.iter().enumerate() {
        let measure = "`dlock run … -- true`, start to exit, in ms";
        report.add(
            row(measure, index, &starts)
                .against("etcdctl", starts[etcdctl].clone())
                .aiming_at(Target::TimesPeer(2.0)),
        );
        let measure = "From SIGTERM to the successor running, in ms";
        report.add(row(measure, index, &stops).aiming_at(Target::Figure(10.0)));
        let measure = "From a crash to the successor running, in ms";
        let is_mysql = matches!(tool, Tool::Dlock { store: Store::MySql, .. });
        report.add(
            row(measure, index, &crashes)
                .against("etcdctl", crashes[etcdctl].clone())
                .aiming_at(Target::TimesPeer(if is_mysql { 0.5 } else { 1.0 })),
        );
        report.add(
            row(measure, index, &crashes)
                .against("client-go", client_go_crashes.clone())
                .aiming_at(Target::TimesPeer(100.0)),
        );
        let measure = "From the loss of a host to the successor running, on a lease of 3 s, in ms";
        let limit = Target::Figure((SHORT_LEASE_SECONDS * 1000 + 250) as f64);
        report.add(
            row(measure, index, &losses)
                .against("etcdctl", losses[etcdctl].clone())
                .aiming_at(limit),
        );

        let mut holder =
            tool.command(&unique("memory"), SHORT_LEASE_SECONDS, &WORK).spawn().unwrap();
        let work = started(&mut holder).await;
        sleep(Duration::from_secs(SHORT_LEASE_SECONDS + 1)).await;
        let (dlock, watchdog) = (pid(&holder), parent(work));
        let private = megabytes(dlock, "RssAnon") + megabytes(watchdog, "RssAnon");
        let measure = "Private memory of `dlock run` plus its watchdog after some renewals, in MB";
        let memory = Row::new(measure, tool.label(), Better::Lower, Samples(vec![private]));
        report.add(memory.aiming_at(Target::Figure(3.0)));
        kill(work, Signal::SIGKILL).unwrap();
        holder.wait().await.unwrap();
    }
}
