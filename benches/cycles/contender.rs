//! Worker processes that take turns under the same load.
//!
//! A worker reads `CLIENTS KEY one|own MILLISECONDS` lines. For each it starts cycles for that
//! long, and lets the last ones finish, so that a client that starved is counted too. It then
//! prints one line, in microseconds: the time taken, and how long each cycle waited.

use std::ffi::OsString;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::report::Samples;
use crate::support::{env, unique};

const ROUNDS: usize = 5;
const ROUND_MILLIS: u64 = 400;
const WARM_UP_MILLIS: u64 = 300;

#[derive(Clone, Copy)]
pub struct Load {
    pub processes: usize,
    /// In each process.
    pub clients: usize,
    pub one_key: bool,
}

pub struct Contender {
    pub name: String,
    command: Vec<OsString>,
    /// More variables for its workers.
    pub variables: Vec<(String, OsString)>,
    /// How long it runs unmeasured before a race for which it starts new workers.
    warm_up_millis: u64,
    workers: Vec<(Child, ChildStdin, BufReader<ChildStdout>)>,
}

impl Contender {
    fn new(name: &str, command: Vec<OsString>, warm_up_millis: u64) -> Self {
        Self {
            name: name.into(),
            command,
            variables: Vec::new(),
            warm_up_millis,
            workers: Vec::new(),
        }
    }

    pub fn rust(name: &str, recipe: &str, url: &str) -> Self {
        let this = std::env::current_exe().unwrap();
        Self::new(
            name,
            vec![this.into(), "worker".into(), recipe.into(), url.into()],
            WARM_UP_MILLIS,
        )
    }

    pub fn python(name: &str, script: &str, arguments: &[&str]) -> Self {
        let script = env::repository_path("benches/peers").join(script);
        let mut command = vec!["test-python".into(), "-B".into(), script.into()];
        command.extend(arguments.iter().map(OsString::from));
        Self::new(name, command, WARM_UP_MILLIS)
    }

    /// etcd's own mutex, on the etcd under the API server.
    pub fn etcd(name: &str) -> Self {
        // `make bench` puts the program there.
        let program = env::repository_path("target/peers/etcd-mutex");
        Self::new(name, vec![program.into(), std::env::var_os("ETCD_URL").unwrap()], WARM_UP_MILLIS)
    }

    pub fn java(name: &str, library: &str, url: &str) -> Self {
        let source = env::repository_path("benches/peers/JavaWorker.java");
        // `make bench` puts dlock's jar there.
        let jars = env::repository_path("target/peers/java/*");
        let command = [
            "java".into(),
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn".into(),
            "-cp".into(),
            format!("{}:{}", env::curator_classpath(), jars.display()).into(),
            source.into(),
            library.into(),
            url.into(),
        ];
        Self::new(name, command.into(), 5000)
    }

    async fn round(&mut self, load: Load, prefix: &str, millis: u64) -> Round {
        while self.workers.len() < load.processes {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]).envs(self.variables.iter().cloned());
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
                .unwrap();
            let (input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
            self.workers.push((child, input, BufReader::new(output)));
        }
        let common = unique("key");
        for (_, input, _) in &mut self.workers[..load.processes] {
            let (key, keys) =
                if load.one_key { (common.clone(), "one") } else { (unique("key"), "own") };
            let order = format!("{} {prefix}/{key} {keys} {millis}\n", load.clients);
            input.write_all(order.as_bytes()).await.unwrap();
        }
        let mut round = Round::default();
        for (_, _, output) in &mut self.workers[..load.processes] {
            let mut line = String::new();
            assert!(output.read_line(&mut line).await.unwrap() > 0, "{} stopped", self.name);
            let mut micros = line.split_whitespace().map(|time| time.parse::<f64>().unwrap());
            round.micros = round.micros.max(micros.next().unwrap());
            round.waits.0.extend(micros);
        }
        round
    }
}

#[derive(Default)]
struct Round {
    micros: f64,
    waits: Samples,
}

#[derive(Default)]
pub struct Rounds(Vec<Round>);

impl Rounds {
    pub fn rate(&self) -> Samples {
        Samples(
            self.0.iter().map(|round| round.waits.0.len() as f64 * 1e6 / round.micros).collect(),
        )
    }

    pub fn cycle_micros(&self) -> Samples {
        Samples(self.rate().0.iter().map(|rate| 1e6 / rate).collect())
    }

    pub fn wait_millis(&self, quantile: f64) -> Samples {
        Samples(self.0.iter().map(|round| round.waits.quantile(quantile) / 1000.0).collect())
    }
}

/// Warms each contender up, and then gives them rounds in turn.
pub async fn race(contenders: &mut [Contender], load: Load, prefix: &str) -> Vec<Rounds> {
    let mut results = Vec::new();
    for contender in contenders.iter_mut() {
        let is_cold = contender.workers.len() < load.processes;
        let millis = if is_cold { contender.warm_up_millis } else { WARM_UP_MILLIS };
        contender.round(load, prefix, millis).await;
        results.push(Rounds::default());
    }
    for _ in 0..ROUNDS {
        for (contender, rounds) in contenders.iter_mut().zip(&mut results) {
            rounds.0.push(contender.round(load, prefix, ROUND_MILLIS).await);
        }
    }
    results
}
