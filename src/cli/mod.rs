//! The command line: one file for each command.
//!
//! A command is an `Args` with `fn run(self) -> anyhow::Result<ExitCode>`. It starts the Tokio
//! runtime that suits it, if any.

mod completions;
mod crds;
mod exit;
mod operator;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::api::duration;

/// Locks and leader election, on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper
#[derive(Parser)]
#[command(name = "dlock", version, max_term_width = 100)]
enum Command {
    /// Run the operator
    Operator(Box<operator::Args>),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print shell completions
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Operator(args) => args.run(),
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
        .is_some_and(|arg| std::path::Path::new(&arg).ends_with("kubectl-dlock"))
}

/// Runs a command's work on this thread, and does not wait for tasks that it leaves behind.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Writes to standard output, in colour only on a terminal. A reader that has left is no error.
fn print(text: &str) -> anyhow::Result<()> {
    use std::io::{ErrorKind, Write};
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        result => Ok(result?),
    }
}
