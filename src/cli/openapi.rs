//! `dlock openapi`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        super::print(&crate::server::openapi())?;
        Ok(ExitCode::SUCCESS)
    }
}
