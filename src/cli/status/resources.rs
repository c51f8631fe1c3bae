//! A report from the resources, filled in from the Leases of the built-in backend.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::direct;
use super::report::{self, Report};
use crate::api::{DistributedLock, LockBackend};
use crate::catalog::BUILT_IN;
use crate::cli::{backend, cluster};
use crate::lock::Key;
use crate::store::Backend;

const PAGE: u32 = 500;

pub struct Source {
    client: Client,
    leases: Arc<dyn Backend>,
    /// None means all.
    namespace: Option<String>,
}

impl Source {
    pub fn new(cluster: kube::Config, all_namespaces: bool) -> anyhow::Result<Self> {
        let namespace = (!all_namespaces).then(|| cluster.default_namespace.clone());
        Ok(Self {
            leases: backend::leases(cluster.clone())?,
            client: crate::store::kubernetes::client(cluster)?,
            namespace,
        })
    }

    pub async fn gather(&self, name: Option<&str>) -> anyhow::Result<Report> {
        let objects = self.objects(name).await?;
        let mut report = Report::default();
        let mut leases = BTreeMap::new();
        if objects.iter().any(|object| object.spec.backend_ref.is_none()) {
            let key = name.and(objects.first()).and_then(lease_key);
            let namespace = self.namespace.as_deref();
            match direct::read(&*self.leases, namespace, key.as_ref(), &mut report.problems).await {
                Ok(found) => leases = found,
                Err(error) => {
                    report.notes.push(format!("queues, tags and renewals are left out: {error}"))
                }
            }
        }
        report.locks = objects.iter().flat_map(|object| describe(object, &leases)).collect();
        let used: BTreeSet<_> = objects
            .iter()
            .filter_map(|object| Some(&object.spec.backend_ref.as_ref()?.name))
            .collect();
        for name in used {
            report.notes.push(format!(
                "for the queues, tags and renewals on {name}, give --backend with its URL"
            ));
            match Api::<LockBackend>::all(self.client.clone()).get(name).await {
                Ok(backend) => report.backends.push(describe_backend(backend)),
                // Few may read them, and each lock's own condition says what is wrong.
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {}
                Err(error) => report.problems.push(format!("LockBackend {name}: {error}")),
            }
        }
        Ok(report)
    }

    async fn objects(&self, name: Option<&str>) -> anyhow::Result<Vec<DistributedLock>> {
        if let Some(name) = name {
            return Ok(vec![cluster::find_lock(&self.client, name).await?]);
        }
        let api: Api<DistributedLock> = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let mut objects = Vec::new();
        let mut params = ListParams::default().limit(PAGE);
        loop {
            let page = api.list(&params).await.map_err(cluster::explain);
            let page = page.context(
                "cannot list DistributedLocks (for Leases alone, give --backend kubernetes)",
            )?;
            objects.extend(page.items);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(objects),
            }
        }
    }
}

/// Its key, if it is on the built-in backend.
fn lease_key(object: &DistributedLock) -> Option<Key> {
    let key = object.spec.key.clone().unwrap_or_else(|| object.name_any());
    let key = Key::new(object.metadata.namespace.as_deref(), &key, None);
    key.ok().filter(|_| object.spec.backend_ref.is_none())
}

/// The lock itself, and then each of its tags that is in use.
fn describe(object: &DistributedLock, leases: &BTreeMap<Key, report::Lock>) -> Vec<report::Lock> {
    let status = object.status.clone().unwrap_or_default();
    let holders = status.holders.into_iter().map(|holder| report::Claim {
        name: holder.name,
        mode: holder.mode.into(),
        fencing_token: Some(holder.fencing_token),
        since: Some(holder.since.0),
        ..report::Claim::default()
    });
    let mut locks = vec![report::Lock {
        namespace: object.namespace(),
        name: object.name_any(),
        key: status.key,
        backend: object.spec.backend_ref.as_ref().map_or(BUILT_IN, |backend| &backend.name).into(),
        not_ready: not_ready(&status.conditions),
        holders: holders.collect(),
        waiters: status.waiters as usize,
        ..report::Lock::default()
    }];
    let Some(key) = lease_key(object) else { return locks };
    for (_, found) in leases.range(&key..).take_while(|(found, _)| found.name() == key.name()) {
        let report::Lock { namespace, name, backend, not_ready, .. } = locks[0].clone();
        let lock = report::Lock { namespace, name, backend, not_ready, ..found.clone() };
        match lock.tag {
            Some(_) => locks.push(report::Lock { not_ready: None, ..lock }),
            None => locks[0] = lock,
        }
    }
    locks
}

fn describe_backend(backend: LockBackend) -> report::Backend {
    let name = backend.name_any();
    let status = backend.status.unwrap_or_default();
    report::Backend {
        name,
        not_ready: not_ready(&status.conditions),
        server_version: status.server_version,
        paused_until: status.paused_until.map(|time| time.0),
        warnings: status.warnings,
    }
}

fn not_ready(conditions: &[Condition]) -> Option<String> {
    match conditions.iter().find(|condition| condition.type_ == "Ready") {
        Some(ready) if ready.status == "True" => None,
        Some(ready) => Some(format!("{}: {}", ready.reason, ready.message)),
        None => Some("the operator has not reported on it; is the operator running?".into()),
    }
}
