//! `dlock status`: gathers one report, and then shows it. The command changes nothing in the
//! cluster or the backend.

mod direct;
mod objects;
mod operator;
mod report;
mod resources;
mod standbys;
mod table;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstream::{AutoStream, ColorChoice};
use anyhow::Context;

use self::report::StatusReport;
use super::backend::BackendArgs;
use super::cluster::ClusterArgs;
use super::exit;
use super::output::print;
use super::render::{Format, escape_controls, pretty_json, yaml};
use super::runtime::{block_on, in_time};
use super::server::ServerArgs;
use crate::lock::{Error, with_causes};

const REFRESH: Duration = Duration::from_secs(1);
/// How long to wait for the API server before falling back to the operator.
const BEFORE_ASKING_OPERATOR: Duration = Duration::from_secs(8);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// A DistributedLock's name or key; with --backend, a key [default: all]
    lock: Option<String>,
    /// Show the locks of every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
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
    #[command(flatten)]
    server: ServerArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        block_on(async {
            let lock = self.lock.as_deref();
            if self.server.is_typed() {
                return self.show_from_operator().await;
            }
            let Some(direct) = self.backend.connect_to_read(&self.cluster.kubeconfig).await? else {
                return self.show_from_cluster().await;
            };
            let namespace = direct.namespace(self.cluster.namespace.as_deref());
            let namespace = namespace.as_deref().filter(|_| !self.all_namespaces);
            self.show(async || direct::gather(&direct, namespace, lock).await).await
        })
    }

    async fn show_from_operator(&self) -> anyhow::Result<ExitCode> {
        let invalid = |fault: &str| Error::Invalid(fault.into());
        if self.backend.is_typed() {
            return Err(invalid("give --backend or --server, not both").into());
        }
        if self.all_namespaces {
            return Err(
                invalid("the operator shows only the token's namespace: leave out -A").into()
            );
        }
        self.backend.refuse_compat()?;
        let operator = operator::OperatorSource::new(&self.server, &self.cluster)?;
        let operator = operator.ok_or_else(|| invalid("the operator's URL is empty"))?;
        self.show(async || operator.gather(self.lock.as_deref()).await).await
    }

    /// Reads the resources from the API server. Most pods have no permission for that, so this
    /// falls back to the operator in `DLOCK_SERVER`.
    async fn show_from_cluster(&self) -> anyhow::Result<ExitCode> {
        let lock = self.lock.as_deref();
        let source = self.cluster.config().await.map_err(anyhow::Error::from);
        let source =
            source.and_then(|config| resources::ResourceSource::new(config, self.all_namespaces));
        let may_ask = !self.all_namespaces && !self.cluster.kubeconfig.is_typed();
        let operator = match operator::OperatorSource::new(&self.server, &self.cluster) {
            Err(error) if may_ask && source.is_err() => return Err(error.into()),
            operator => operator.ok().flatten().filter(|_| may_ask),
        };
        match (source, operator) {
            (Err(error), None) => Err(error),
            (Err(_), Some(operator)) => self.show(async || operator.gather(lock).await).await,
            (Ok(source), None) => self.show(async || source.gather(lock, None).await).await,
            (Ok(source), Some(operator)) => {
                self.show(async || from_either(&source, &operator, lock).await).await
            }
        }
    }

    async fn show(
        &self,
        gather: impl AsyncFn() -> anyhow::Result<StatusReport>,
    ) -> anyhow::Result<ExitCode> {
        let stdout = std::io::stdout();
        // Without colour no escape sequence is printed, not even the one that clears the screen.
        let can_clear = stdout.is_terminal() && AutoStream::choice(&stdout) != ColorChoice::Never;
        let redraws = self.watch && self.output.is_none() && can_clear;
        let mut shown = None;
        loop {
            let started = Instant::now();
            let report = match in_time(gather()).await {
                // Once `--watch` has shown a report, an error is displayed and the watch goes on.
                Err(error) if shown.is_some() => {
                    StatusReport { problems: vec![with_causes(&*error)], ..StatusReport::default() }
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

    fn render(&self, report: &StatusReport) -> anyhow::Result<String> {
        let now = jiff::Timestamp::now();
        Ok(match (self.output, self.watch) {
            (None, false) => table::render(report, now),
            (None, true) => table::render(report, now) + "\n",
            (Some(Format::Json), false) => pretty_json(report)?,
            (Some(Format::Json), true) => escape_controls(&serde_json::to_string(report)?) + "\n",
            (Some(Format::Yaml), false) => yaml(report)?,
            (Some(Format::Yaml), true) => format!("---\n{}", yaml(report)?),
        })
    }
}

async fn from_either(
    source: &resources::ResourceSource,
    operator: &operator::OperatorSource,
    lock: Option<&str>,
) -> anyhow::Result<StatusReport> {
    let gathering = source.gather(lock, Some(operator));
    let cause = match tokio::time::timeout(BEFORE_ASKING_OPERATOR, gathering).await {
        Ok(Ok(report)) => return Ok(report),
        Ok(Err(error)) => with_causes(&*error),
        Err(_) => format!("no answer came within {BEFORE_ASKING_OPERATOR:?}"),
    };
    let report = operator.gather(lock).await;
    let mut report = report.with_context(|| format!("{cause}; and through the operator"))?;
    report.notes.push(format!(
        "the operator shows one lock, without standbys. It was asked since: {cause}"
    ));
    Ok(report)
}
