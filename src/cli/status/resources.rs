//! A report from the resources, filled in from pods and from the Leases of the built-in backend.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::objects::{self, Group};
use super::operator;
use super::report::{self, StatusReport};
use super::standbys::CandidatePods;
use crate::api::overview::{Reader, RecordDetails};
use crate::api::{DistributedLock, LockBackend};
use crate::catalog::BUILT_IN;
use crate::cli::backend;
use crate::cli::cluster::{self, object_name};
use crate::lock::{Error, Result};
use crate::store::Backend;

/// The prefix of the key on which the operator's replicas elect the one that reconciles.
const OPERATORS_KEY: &str = "dlock.dev/reconciler";

pub struct ResourceSource {
    client: Client,
    leases: Arc<dyn Backend>,
    /// The namespace to show, or `None` for all of them.
    namespace: Option<String>,
}

impl ResourceSource {
    pub fn new(cluster: kube::Config, all_namespaces: bool) -> anyhow::Result<Self> {
        let namespace = (!all_namespaces).then(|| cluster.default_namespace.clone());
        Ok(Self {
            leases: backend::leases(cluster.clone())?,
            client: crate::store::kubernetes::client(cluster)?,
            namespace,
        })
    }

    /// Builds the report. When a lock is named and its claims cannot be read from Leases,
    /// `operator` is asked for them.
    pub async fn gather(
        &self,
        typed: Option<&str>,
        operator: Option<&operator::OperatorSource>,
    ) -> anyhow::Result<StatusReport> {
        let groups = self.groups(typed).await?;
        let mut report = StatusReport::default();
        let (mut leases, candidates) = tokio::join!(
            self.read_leases(&groups, typed),
            CandidatePods::list(&self.client, &groups, &mut report.notes),
        );
        let mut unread = BTreeSet::new();
        for group in &groups {
            let mut locks = if let (true, Ok(leases)) = (group.is_built_in(), &mut leases) {
                let records = leases.remove(&group.key).unwrap_or_default();
                group.lock().with_records(records, true, &mut report.problems)
            } else if let Some(operator) = operator.filter(|_| typed.is_some())
                && let Some(locks) = ask(operator, group, &mut report).await
            {
                locks
            } else {
                unread.extend(group.objects[0].backend());
                vec![group.reported_lock()]
            };
            locks[0].standbys = candidates.standbys(group, &locks[0]);
            report.locks.extend(locks);
        }
        match leases {
            Ok(leases) => add_keys_without_objects(leases, &mut report),
            Err(error) => report.notes.push(format!(
                "cannot read Leases, so locks on {BUILT_IN} may be as the operator last reported them, without tags: {error}"
            )),
        }
        if let Some(typed) = typed.filter(|_| report.locks.is_empty()) {
            return Err(cluster::no_such_lock(typed, self.namespace.as_deref()).into());
        }
        report.notes.extend(unread.iter().map(|name| format!(
            "locks on {name} are as the operator last reported them, without tags: to see all, give --backend with its URL, or --server"
        )));
        self.add_backends(&groups, &mut report).await;
        Ok(report)
    }

    /// Lists the groups. With `typed`, it keeps only those with an object of that name, followed by
    /// those with that key.
    async fn groups(&self, typed: Option<&str>) -> anyhow::Result<Vec<Group>> {
        let api: Api<DistributedLock> = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let objects = match (cluster::list_all(&api, ListParams::default()).await, typed) {
            // The user may be allowed to get this one object, and not to list the others.
            (Err(Error::Refused(_)), Some(typed)) if self.namespace.is_some() => {
                vec![cluster::find_lock(&self.client, typed).await?]
            }
            (listed, _) => listed.context(
                "cannot list DistributedLocks (for Leases alone, give --backend kubernetes)",
            )?,
        };
        let mut groups = objects::group(objects);
        if let Some(typed) = typed {
            let name = object_name(typed).unwrap_or(typed);
            let has_name = |group: &Group| group.objects.iter().any(|o| o.name_any() == name);
            groups
                .retain(|group| has_name(group) || group.objects.iter().any(|o| o.has_key(typed)));
            groups.sort_by_key(|group| !has_name(group));
        }
        Ok(groups)
    }

    /// Reads the Leases of `groups`, and those of matching keys that programs took directly,
    /// without a DistributedLock.
    async fn read_leases(
        &self,
        groups: &[Group],
        typed: Option<&str>,
    ) -> Result<BTreeMap<String, Vec<RecordDetails>>> {
        let built_in = || groups.iter().filter(|group| group.is_built_in());
        let keys: BTreeSet<_> = built_in().map(|group| group.key.as_str()).collect();
        let is_wanted = |key: &str| {
            let name = key.split_once('/').map_or(key, |(_, name)| name);
            match typed {
                Some(typed) => keys.contains(key) || typed == name || typed == key,
                None => keys.contains(key) || !name.starts_with(OPERATORS_KEY),
            }
        };
        let objects = built_in().flat_map(|group| &group.objects);
        let names = objects.filter_map(|object| Some((object.uid()?, object.name_any())));
        let prefix = self.namespace.as_ref().map(|namespace| format!("{namespace}/"));
        Reader::new(&*self.leases, names).keys(&prefix.unwrap_or_default(), is_wanted).await
    }

    async fn add_backends(&self, groups: &[Group], report: &mut StatusReport) {
        let used = groups.iter().filter_map(|group| group.objects[0].backend());
        for name in used.collect::<BTreeSet<_>>() {
            match Api::<LockBackend>::all(self.client.clone()).get(name).await {
                Ok(backend) => report.backends.push(describe_backend(backend)),
                // Few users may read LockBackends, and each lock's own condition says what is
                // wrong, so these errors are not reported.
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {}
                Err(error) => report.problems.push(format!("LockBackend {name}: {error}")),
            }
        }
    }
}

async fn ask(
    operator: &operator::OperatorSource,
    group: &Group,
    report: &mut StatusReport,
) -> Option<Vec<report::LockReport>> {
    let object = &group.objects[0];
    match operator.overview(&object.namespace()?, &object.name_any()).await {
        // The operator that the environment names may serve another cluster than the kubeconfig's.
        Ok(overview) if overview.key != group.key || overview.backend != group.backend() => None,
        Ok(overview) => Some(operator::fill_in(group.lock(), overview, report)),
        Err(error) => {
            report.notes.push(format!("the operator did not show {}: {error}", group.key));
            None
        }
    }
}

fn add_keys_without_objects(
    leases: BTreeMap<String, Vec<RecordDetails>>,
    report: &mut StatusReport,
) {
    for (key, records) in leases {
        let (namespace, name) = key.split_once('/').unzip();
        let lock = report::LockReport {
            namespace: namespace.map(str::to_owned),
            name: name.unwrap_or(&key).to_owned(),
            key: Some(key.clone()),
            backend: BUILT_IN.to_owned(),
            standbys: Some(Vec::new()),
            ..report::LockReport::default()
        };
        report.locks.extend(lock.with_records(records, true, &mut report.problems));
    }
}

fn describe_backend(backend: LockBackend) -> report::BackendReport {
    let name = backend.name_any();
    let status = backend.status.unwrap_or_default();
    report::BackendReport {
        name,
        not_ready: objects::not_ready(&status.conditions),
        server_version: status.server_version,
        paused_until: status.paused_until.map(|time| time.0),
        warnings: status.warnings,
    }
}
