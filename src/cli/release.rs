//! `dlock release`.

use std::process::ExitCode;

use anyhow::Context;

use super::named::{NamedArgs, holds};
use super::runtime::block_on;
use crate::client::DEFAULT_LEASE;
use crate::lock::printable;
use crate::stderr::say;

const AFTER_HELP: &str = "\
It is safe to repeat. If the name does not hold the lock, it says so, and still exits with 0.

Exit status: 0 the name no longer holds the lock; 69 backend unusable; 2 bad usage.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    named: NamedArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        block_on(async {
            let named = self.named.connect().await?;
            let release = async || {
                let claims = named.claims().await?;
                for claim in &claims {
                    named.backend.release(&named.key, &claim.request.ticket, None).await?;
                }
                Ok(claims)
            };
            let released = named.lock().through_outage(Some(DEFAULT_LEASE), release).await;
            let released = released.with_context(|| named.key.to_string())?;
            let (key, holder) = (&named.key, printable(&named.holder));
            if released.iter().any(|claim| claim.holding.is_none()) {
                say(format_args!(
                    "{holder} was waiting for {key}: stop that dlock acquire if it still runs, \
                     or it will queue again"
                ));
            } else if !released.iter().any(holds) {
                say(format_args!(
                    "{holder} does not hold {key}: it was released, or its time ran out"
                ));
            }
            named.client.flush().await;
            Ok(ExitCode::SUCCESS)
        })
    }
}
