//! `dlock history`: reads the history that the operator keeps for a lock, and shows it.

mod report;
mod table;

use std::process::ExitCode;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::ListParams;

use self::report::HistoryReport;
use super::backend::BackendArgs;
use super::cluster::{self, ClusterArgs};
use super::output::print;
use super::render::{Format, pretty_json, yaml};
use super::runtime::{block_on, in_time};
use crate::api::DistributedLock;
use crate::catalog::BUILT_IN;
use crate::history::lease::{self, StoredHistory};
use crate::lock::{Error, Result};

#[derive(clap::Args)]
#[command(mut_arg("backend", |flag| flag.hide(true)))]
#[command(mut_arg("compat", |flag| flag.hide(true)), mut_arg("table", |flag| flag.hide(true)))]
pub struct Args {
    /// The DistributedLock's name or key; for a lock that was deleted, its key
    lock: String,
    /// Show only the grants that were held within this time, such as 2h [default: all]
    #[arg(long, value_name = "DURATION", value_parser = crate::api::duration::parse)]
    since: Option<Duration>,
    /// Print for scripts
    #[arg(short, long, value_name = "FORMAT", ignore_case = true)]
    output: Option<Format>,
    #[command(flatten)]
    cluster: ClusterArgs,
    // These flags are taken only so that the command can say why they do not work.
    #[command(flatten)]
    backend: BackendArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if self.backend.is_typed() {
            return Err(Error::Invalid(
                "a backend keeps no history: the operator keeps it in the cluster, for the keys \
                 that DistributedLocks have. Leave out --backend, or see the present holders \
                 with dlock status --backend"
                    .into(),
            )
            .into());
        }
        let report = block_on(in_time(self.gather()))?;
        print(&match self.output {
            None => table::render(&report),
            Some(Format::Json) => pretty_json(&report)?,
            Some(Format::Yaml) => yaml(&report)?,
        })?;
        Ok(ExitCode::SUCCESS)
    }

    async fn gather(&self) -> anyhow::Result<HistoryReport> {
        let client = self.cluster.client().await?;
        let leases = Api::<Lease>::default_namespaced(client.clone());
        let now = jiff::Timestamp::now();
        let since = self.since.and_then(|since| now.checked_sub(since).ok());
        let namespace = client.default_namespace();
        if let Some(lock) = cluster::look_for_lock(&client, &self.lock).await? {
            let stored = read(&leases, &lock).await?;
            return Ok(HistoryReport::of_lock(&lock, stored, since));
        }
        let mut found = find_by_key(&leases, namespace, &self.lock).await?;
        let stored = found.pop().ok_or_else(|| {
            Error::refused(format!(
                "there is no DistributedLock with the name or key \"{}\" in namespace {namespace}, \
                 and no history of such a key",
                crate::lock::printable(&self.lock)
            ))
        })?;
        Ok(HistoryReport::of_deleted_lock(stored, &found, since))
    }
}

async fn read(leases: &Api<Lease>, lock: &DistributedLock) -> Result<Option<StoredHistory>> {
    let name = lease::name(lock.backend().unwrap_or(BUILT_IN), &lock.backend_key());
    let found = leases.get_opt(&name).await.map_err(cluster::explain)?;
    found.as_ref().map(StoredHistory::read).transpose()
}

/// The histories of a key on every backend. The last is the one that was written last.
async fn find_by_key(
    leases: &Api<Lease>,
    namespace: &str,
    typed: &str,
) -> Result<Vec<StoredHistory>> {
    let key = cluster::object_name(typed).unwrap_or(typed);
    let selector = lease::selector_for(&[key, &format!("{namespace}/{key}")]);
    let found = cluster::list_all(leases, ListParams::default().labels(&selector)).await?;
    let mut found = found.iter().map(StoredHistory::read).collect::<Result<Vec<_>>>()?;
    found.sort_by_key(|stored| stored.written);
    Ok(found)
}
