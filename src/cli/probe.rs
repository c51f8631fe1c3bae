//! `dlock probe`: what the kubelet runs in place of a container's probes.

use std::path::PathBuf;
use std::process::ExitCode;

use super::runtime::block_on;
use crate::agent::probes::{self, ProbeKind};

#[derive(clap::Args)]
pub struct Args {
    /// Ask the `dlock run` or `dlock sidecar` that listens here
    #[arg(long, requires = "kind", required_unless_present = "tcp")]
    socket: Option<PathBuf>,
    /// Which of its probes
    #[arg(requires = "socket")]
    kind: Option<ProbeKind>,
    /// Pass if this address takes a connection
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "socket")]
    tcp: Option<String>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if let Some((socket, kind)) = self.socket.zip(self.kind) {
            probes::socket::ask(&socket, kind)?.map_err(anyhow::Error::msg)?;
        }
        if let Some(address) = self.tcp {
            block_on(probes::tcp(&address))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
