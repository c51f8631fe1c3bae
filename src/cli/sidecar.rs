//! `dlock sidecar`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use tokio::net::TcpListener;

use super::claim::ClaimArgs;
use super::runtime::block_on;
use crate::agent::sidecar;
use crate::lock::{ClaimMode, Error};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Where to answer GET / with the leader's name, and GET /leader with 200 or 503
    #[arg(
        long,
        value_name = "ADDRESS",
        env = "DLOCK_SIDECAR_LISTEN",
        default_value = "127.0.0.1:4040"
    )]
    listen: SocketAddr,
    /// Where `dlock probe` asks whether the lock has been reached
    #[arg(long, hide = true, value_name = "FILE")]
    probe_socket: Option<PathBuf>,
    #[command(flatten)]
    claim: ClaimArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.check_flags()?;
        block_on(async {
            let target = self.claim.target(ClaimMode::Exclusive, &[]).await?;
            let listener = TcpListener::bind(self.listen).await;
            sidecar::run(
                target,
                listener.with_context(|| format!("cannot listen on {}", self.listen))?,
                self.probe_socket.as_deref(),
            )
            .await?;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Refuses flags that cannot go together. The webhook calls this too.
    pub fn check_flags(&self) -> Result<(), Error> {
        if self.claim.names(&[])?.len() > 1 {
            return Err(Error::Invalid("a sidecar takes one lock: give --tag once".into()));
        }
        Ok(())
    }
}
