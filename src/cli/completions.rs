//! `dlock completions`.

use std::process::ExitCode;

use super::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Args {
    pub fn run(self, mut command: clap::Command) -> anyhow::Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "dlock", &mut script);
        print(&String::from_utf8(script)?)?;
        Ok(ExitCode::SUCCESS)
    }
}
