//! What other systems have in place of each command that needs Linux.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::lock::Error;

const REASON: &str = "this command needs Linux: run it in a Linux container or virtual machine";

// Any arguments are accepted, so that the user gets the real reason and not an unknown flag.
#[derive(clap::Args)]
#[command(after_help = format!("Note: {REASON}."))]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        Err(Error::Invalid(REASON.into()).into())
    }
}
