//! The command line: one file for each command.
//!
//! A command is an `Args` with `fn run(self) -> anyhow::Result<ExitCode>`. It starts the Tokio
//! runtime that suits it, if any.

mod acquire;
mod backend;
mod cluster;
mod completions;
mod crds;
mod exit;
mod handover;
mod history;
mod init;
mod interruption;
mod named;
mod output;
mod release;
mod render;
mod revoke;
mod runtime;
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

use clap::{CommandFactory, FromArgMatches, Parser};

#[cfg(not(target_os = "linux"))]
use self::{
    needs_linux as install, needs_linux as operator, needs_linux as probe, needs_linux as run,
    needs_linux as sidecar,
};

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
    /// Take a lock that outlives this command, for a pipeline of separate steps
    Acquire(acquire::Args),
    /// Release a lock that dlock acquire took
    Release(release::Args),
    /// Show holders, queues and the health of backends
    Status(status::Args),
    /// Show who held a lock, from when to when, and why it moved
    History(history::Args),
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
            #[cfg(target_os = "linux")]
            Self::Operator(args) => args.run(check_usage),
            #[cfg(not(target_os = "linux"))]
            Self::Operator(args) => args.run(),
            Self::Run(args) => args.run(),
            Self::Sidecar(args) => args.run(),
            Self::Acquire(args) => args.run(),
            Self::Release(args) => args.run(),
            Self::Status(args) => args.run(),
            Self::History(args) => args.run(),
            Self::Revoke(args) => args.run(),
            Self::Init(args) => args.run(),
            Self::Install(args) => args.run(),
            Self::Probe(args) => args.run(),
            Self::Handover(args) => args.run(),
            Self::Crds(args) => args.run(),
            Self::Completions(args) => args.run(command()),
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

#[cfg(target_os = "linux")]
fn check_usage(arguments: &[String]) -> Result<String, String> {
    let parsed = command().no_binary_name(true).try_get_matches_from(arguments);
    let parsed = parsed.map_err(|error| {
        let message = error.to_string();
        let cause = message.lines().next().and_then(|line| line.strip_prefix("error: "));
        cause.unwrap_or("with these flags dlock would run nothing").to_owned()
    })?;
    let checked = match Command::from_arg_matches(&parsed) {
        Ok(Command::Run(args)) => args.check_flags(),
        Ok(Command::Sidecar(args)) => args.check_flags(),
        _ => Ok(()),
    };
    checked.map_err(|error| error.to_string())?;
    let lock = parsed.subcommand().and_then(|(_, flags)| flags.get_one::<String>("lock"));
    Ok(lock.cloned().unwrap_or_default())
}
