//! `dlock crds`.

use std::process::ExitCode;

use super::output::print;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  dlock crds | kubectl apply --server-side -f -")]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        for crd in crate::api::crds() {
            print(&format!("---\n{}", serde_saphyr::to_string(&crd)?))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
