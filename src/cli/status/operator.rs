//! A report from the operator's claim API, which needs neither a kubeconfig nor a backend's URL.

use super::report::{self, StatusReport};
use crate::api::overview::Overview;
use crate::cli::cluster::{ClusterArgs, object_name};
use crate::cli::server::ServerArgs;
use crate::client::{Remote, variable};
use crate::lock::{Error, Key, Result};

pub struct OperatorSource {
    remote: Remote,
    namespace: String,
}

impl OperatorSource {
    /// None if no operator is named. It does not connect.
    pub fn new(server: &ServerArgs, cluster: &ClusterArgs) -> Result<Option<Self>> {
        let Some(url) = server.url() else { return Ok(None) };
        let remote = server.remote(url)?;
        let namespace = cluster.chosen_namespace()?.map_or_else(|| remote.namespace(), Ok)?;
        Ok(Some(Self { remote, namespace }))
    }

    /// Builds the report for one lock. With no name given, that is the lock in `DLOCK_LOCK`.
    pub async fn gather(&self, typed: Option<&str>) -> anyhow::Result<StatusReport> {
        let own = variable("DLOCK_LOCK");
        let typed = typed.or(own.as_deref()).ok_or_else(|| {
            Error::Invalid("the operator shows one lock at a time: give its name or key".into())
        })?;
        let namespace = &self.namespace;
        let overview = self.overview(namespace, object_name(typed).unwrap_or(typed)).await?;
        let object = |name: &String| report::ObjectReport {
            namespace: namespace.clone(),
            name: name.clone(),
            not_ready: None,
        };
        let key = overview.key.strip_prefix(&format!("{namespace}/")).unwrap_or(&overview.key);
        let lock = report::LockReport {
            namespace: Some(namespace.clone()),
            name: if let [only] = &overview.objects[..] { only.clone() } else { key.to_owned() },
            key: Some(overview.key.clone()),
            backend: overview.backend.clone(),
            objects: overview.objects.iter().map(object).collect(),
            ..report::LockReport::default()
        };
        let mut report = StatusReport::default();
        report.locks = fill_in(lock, overview, &mut report);
        Ok(report)
    }

    pub async fn overview(&self, namespace: &str, name: &str) -> Result<Overview> {
        self.remote.overview(&Key::new(Some(namespace), name, None)?).await
    }
}

/// Fills `lock` in with the claims and tags of `overview`, and adds a note to `report` for anything
/// that the overview may leave out.
pub fn fill_in(
    lock: report::LockReport,
    overview: Overview,
    report: &mut StatusReport,
) -> Vec<report::LockReport> {
    let Overview { key, backend, records, truncated, paused, .. } = overview;
    if truncated {
        report.notes.push(format!("{key} has more tags; to see all, give --backend"));
    }
    if paused {
        report.notes.push(format!(
            "grants on {backend} are paused, after a move or a possible loss of writes"
        ));
    }
    lock.with_records(records, !truncated && !paused, &mut report.problems)
}
