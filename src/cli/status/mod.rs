//! `dlock status`: gather one report, then show it. It writes nothing.

mod direct;
mod report;
mod resources;
mod table;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstream::{AutoStream, ColorChoice};

use self::report::Report;
use super::backend::BackendArgs;
use super::cluster::ClusterArgs;
use super::{exit, in_time, print};
use crate::lock::{Key, steers};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// A DistributedLock's name, or with --backend a key [default: all]
    lock: Option<String>,
    /// Show the locks of every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["namespace", "lock"])]
    all_namespaces: bool,
    /// Keep showing changes
    #[arg(short, long)]
    watch: bool,
    /// Print for scripts
    #[arg(short, long, value_name = "FORMAT", ignore_case = true)]
    output: Option<Format>,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        super::block_on(async {
            let lock = self.lock.as_deref();
            if let Some(direct) = self.backend.connect(&self.cluster.kubeconfig).await? {
                let namespace = direct.namespace(self.cluster.namespace.as_deref());
                let namespace = namespace.as_deref().filter(|_| !self.all_namespaces);
                let key = lock.map(|lock| Key::new(namespace, lock, None)).transpose()?;
                return self
                    .show(async || direct::gather(&direct, namespace, key.as_ref()).await)
                    .await;
            }
            let source = resources::Source::new(self.cluster.config().await?, self.all_namespaces)?;
            self.show(async || source.gather(lock).await).await
        })
    }

    async fn show(
        &self,
        gather: impl AsyncFn() -> anyhow::Result<Report>,
    ) -> anyhow::Result<ExitCode> {
        let stdout = std::io::stdout();
        // Without colour no escape sequence is printed, not even the one that clears the screen.
        let can_clear = stdout.is_terminal() && AutoStream::choice(&stdout) != ColorChoice::Never;
        let redraws = self.watch && self.output.is_none() && can_clear;
        let mut shown = None;
        loop {
            let started = Instant::now();
            let report = match in_time(gather()).await {
                // A watch that has begun outlasts an outage.
                Err(error) if shown.is_some() => {
                    Report { problems: vec![format!("{error:#}")], ..Report::default() }
                }
                result => result?,
            };
            let essence = Some(report.without_renewals());
            if redraws {
                print(&[CLEAR_SCREEN, &self.render(&report)?].concat())?;
            } else if shown != essence {
                print(&self.render(&report)?)?;
            }
            if !self.watch {
                return Ok(if report.problems.is_empty() { 0 } else { exit::UNUSABLE }.into());
            }
            shown = essence;
            // A long listing is repeated less often, to spare the server.
            tokio::time::sleep(REFRESH.max(started.elapsed().min(REFRESH * 3) * 4)).await;
        }
    }

    fn render(&self, report: &Report) -> anyhow::Result<String> {
        let now = jiff::Timestamp::now();
        Ok(match (self.output, self.watch) {
            (None, false) => table::render(report, now),
            (None, true) => table::render(report, now) + "\n",
            (Some(Format::Json), false) => pretty_json(report)?,
            (Some(Format::Json), true) => harmless(&serde_json::to_string(report)?) + "\n",
            (Some(Format::Yaml), false) => yaml(report)?,
            (Some(Format::Yaml), true) => format!("---\n{}", yaml(report)?),
        })
    }
}

fn pretty_json(report: &Report) -> anyhow::Result<String> {
    Ok(harmless(&serde_json::to_string_pretty(report)?) + "\n")
}

/// The YAML encoder leaves controls of writing direction raw. JSON is YAML too, and can escape them.
fn yaml(report: &Report) -> anyhow::Result<String> {
    let yaml = serde_saphyr::to_string(report)?;
    if yaml.chars().any(|c| c != '\n' && steers(c)) {
        return pretty_json(report);
    }
    Ok(yaml)
}

/// The same JSON with more escapes: its encoder leaves all controls above ASCII's first 32 raw.
fn harmless(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && steers(c) {
            shown += &format!("\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}
