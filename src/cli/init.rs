//! `dlock init`.

use std::process::ExitCode;

use super::backend::BackendArgs;
use super::cluster::Kubeconfig;
use super::output::print;
use super::runtime::{block_on, in_time};
use crate::lock::{Error, WallTime};
use crate::stderr::say;
use crate::store::{self, BackendKind, Config, Move};

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL schema for an administrator to apply, and do not connect
    #[arg(long)]
    print: bool,
    /// After a failover, confirm that the old primary has stopped, so that grants can resume
    #[arg(long, conflicts_with = "print")]
    promoted: bool,
    /// Open storage that a LockBackend has left, once nobody holds its locks elsewhere
    #[arg(long, conflicts_with = "print")]
    reopen: bool,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let missing = || Error::Invalid("say which backend, with --backend URL".into());
        if self.print {
            print(schema(self.backend.config()?.ok_or_else(missing)?.url.kind())?)?;
            return Ok(ExitCode::SUCCESS);
        }
        block_on(async {
            let adjust = |config| Config { promoted: self.promoted, ..config };
            let direct = self.backend.open(&self.kubeconfig, adjust).await?.ok_or_else(missing)?;
            let elects = [BackendKind::Kubernetes, BackendKind::ZooKeeper];
            if self.promoted && elects.contains(&direct.config.url.kind()) {
                let fault = "--promoted is only for PostgreSQL, MySQL and Redis";
                return Err(Error::Invalid(fault.into()).into());
            }
            in_time(direct.backend.init()).await?;
            if self.reopen && in_time(direct.backend.health()).await?.has_moved {
                let floor = WallTime::from(jiff::Timestamp::now()).token_floor();
                let here = Move::Here { floor, pause: None, namespaces: Vec::new() };
                in_time(direct.backend.record_move(&here)).await?;
            }
            let health = in_time(direct.backend.health()).await?;
            if health.has_moved {
                return Err(store::moved_away().into());
            }
            health.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
            let state = match health.paused_for {
                Some(left) if self.promoted => {
                    let seconds = left.as_secs() + 1;
                    format!("is the primary, and grants resume once a client has waited {seconds}s")
                }
                Some(left) => format!(
                    "was prepared already, and grants are paused for {}s",
                    left.as_secs() + 1
                ),
                None => "is ready".into(),
            };
            print(&format!("{} {state}.\n", direct.config.url))?;
            Ok(ExitCode::SUCCESS)
        })
    }
}

fn schema(kind: BackendKind) -> Result<&'static str, Error> {
    match kind {
        #[cfg(feature = "postgres")]
        BackendKind::Postgres => Ok(store::postgres::SCHEMA),
        #[cfg(feature = "mysql")]
        BackendKind::MySql => Ok(store::mysql::SCHEMA),
        _ => Err(Error::Invalid("only PostgreSQL and MySQL have a schema to print".into())),
    }
}
