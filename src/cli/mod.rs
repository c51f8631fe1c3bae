//! The command line: one file for each command.
//!
//! A command is an `Args` with `fn run(self) -> anyhow::Result<ExitCode>`. It starts the Tokio
//! runtime that suits it, if any.

mod backend;
mod cluster;
mod completions;
mod crds;
mod exit;
mod handover;
mod init;
mod interruption;
mod revoke;
mod server;
mod setting;
mod status;

#[cfg(target_os = "linux")]
mod claim;
#[cfg(target_os = "linux")]
mod install;
#[cfg(target_os = "linux")]
mod operator;
#[cfg(target_os = "linux")]
mod probe;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod sidecar;

#[cfg(not(target_os = "linux"))]
mod needs_linux;

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser};

#[cfg(not(target_os = "linux"))]
use self::{
    needs_linux as install, needs_linux as operator, needs_linux as probe, needs_linux as run,
    needs_linux as sidecar,
};
use crate::api::duration;
use crate::lock::Error;

/// Locks and leader election, on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper
#[derive(Parser)]
#[command(name = "dlock", version, max_term_width = 100)]
enum Command {
    /// Run the operator
    Operator(Box<operator::Args>),
    /// Run a command only while it holds a lock
    Run(run::Args),
    /// Campaign beside an application, and tell it over HTTP who leads
    Sidecar(sidecar::Args),
    /// Show holders, queues and the health of backends
    Status(status::Args),
    /// Break a stuck lock safely: refuse its holder's renewals
    Revoke(revoke::Args),
    /// Prepare a backend, declaring that nobody holds a lock in it
    Init(init::Args),
    /// Move an elected lock to another pod
    Handover(handover::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print shell completions
    Completions(completions::Args),
    /// Copy this binary into a directory
    #[command(hide = true)]
    Install(install::Args),
    /// Answer one of the kubelet's probes
    #[command(hide = true)]
    Probe(probe::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Operator(args) => args.run(),
            Self::Run(args) => args.run(),
            Self::Sidecar(args) => args.run(),
            Self::Status(args) => args.run(),
            Self::Revoke(args) => args.run(),
            Self::Init(args) => args.run(),
            Self::Install(args) => args.run(),
            Self::Probe(args) => args.run(),
            Self::Handover(args) => args.run(),
            Self::Crds(args) => args.run(),
            Self::Completions(args) => args.run(),
        }
    }
}

/// Every command and flag, for completions and the generated reference.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let mut definition = command();
    if is_kubectl_plugin() {
        definition = definition.bin_name("kubectl dlock");
    }
    let command = Command::from_arg_matches_mut(&mut definition.get_matches())
        .unwrap_or_else(|error| error.exit());
    crate::store::install_crypto();
    command.run().unwrap_or_else(|error| exit::report(&error))
}

fn is_kubectl_plugin() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|arg| std::path::Path::new(&arg).file_stem() == Some("kubectl-dlock".as_ref()))
}

/// Runs a command's work on this thread, and does not wait for tasks that it leaves behind.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Runs `work` with a time limit, so that a server that does not answer cannot hang the command.
async fn in_time<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<T> {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let silence = |_| Error::unreachable(format!("no answer came within {TIMEOUT:?}"));
    tokio::time::timeout(TIMEOUT, work).await.map_err(silence)?.map_err(Into::into)
}

/// Writes to standard output, in colour only on a terminal. If the reader has closed the pipe, the
/// process exits with status 0.
fn print(text: &str) -> anyhow::Result<()> {
    use std::io::{ErrorKind, Write};
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        result => Ok(result?),
    }
}
