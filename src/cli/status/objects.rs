//! Groups DistributedLocks by backend and key, and builds reports from their status fields.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;

use super::report::{self, ReportedState};
use crate::api::DistributedLock;
use crate::api::condition::READY;
use crate::catalog::BUILT_IN;

/// The DistributedLocks that share a backend and a key. A group is never empty.
pub struct Group {
    pub key: String,
    pub objects: Vec<DistributedLock>,
}

/// The groups, in the order of their first objects.
pub fn group(objects: Vec<DistributedLock>) -> Vec<Group> {
    let (mut groups, mut indexes) = (Vec::new(), BTreeMap::new());
    for object in objects {
        let key = object.backend_key();
        let backend = object.backend().map(str::to_owned);
        let index = *indexes.entry((backend, key.clone())).or_insert_with(|| {
            groups.push(Group { key, objects: Vec::new() });
            groups.len() - 1
        });
        groups[index].objects.push(object);
    }
    groups
}

impl Group {
    pub fn is_built_in(&self) -> bool {
        self.objects[0].backend().is_none()
    }

    pub fn backend(&self) -> &str {
        self.objects[0].backend().unwrap_or(BUILT_IN)
    }

    /// A report of the lock that has no claims filled in yet.
    pub fn lock(&self) -> report::LockReport {
        let first = &self.objects[0];
        let object = |object: &DistributedLock| report::ObjectReport {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            not_ready: not_ready(object.status.as_ref().map_or(&[], |status| &status.conditions)),
        };
        let objects: Vec<_> = self.objects.iter().map(object).collect();
        let is_one_namespace = objects.iter().map(|object| &object.namespace).all_equal();
        // On any backend but the built-in one, the key may or may not start with the namespace. So
        // it is unknown until the operator writes it to the status.
        let is_key_known =
            self.is_built_in() || first.status.as_ref().is_some_and(|status| status.key.is_some());
        report::LockReport {
            namespace: first.namespace().filter(|_| is_one_namespace),
            name: if objects.len() == 1 { first.name_any() } else { first.key().to_owned() },
            key: is_key_known.then(|| self.key.clone()),
            backend: self.backend().to_owned(),
            not_ready: objects.iter().find_map(|object| object.not_ready.clone()),
            objects,
            ..report::LockReport::default()
        }
    }

    /// A report of the lock from the objects' status. A status omits tags, and goes stale while the
    /// operator is down, so this report never says that the lock is free.
    pub fn reported_lock(&self) -> report::LockReport {
        let statuses =
            || self.objects.iter().filter_map(|object| Some((object, object.status.as_ref()?)));
        let owner = |token| {
            let owner = statuses().find(|(_, status)| status.fencing_token == Some(token));
            owner.map(|(object, _)| object.name_any())
        };
        // The statuses are written one by one, so the one with the highest token is the newest.
        let newest = statuses().map(|(_, status)| status).max_by_key(|status| {
            (status.holders.iter().map(|holder| holder.fencing_token).max(), status.waiters)
        });
        let holders =
            newest.iter().flat_map(|status| &status.holders).map(|holder| report::ClaimDetails {
                name: holder.name.clone(),
                mode: crate::lock::ClaimMode::from(holder.mode).into(),
                fencing_token: Some(holder.fencing_token),
                slot: holder.slot,
                since: Some(holder.since.0),
                cluster: holder.cluster.clone(),
                object: owner(holder.fencing_token),
                ..report::ClaimDetails::default()
            });
        let holders: Vec<_> = holders.collect();
        let queue = statuses().filter_map(|(object, status)| {
            Some(report::ClaimDetails {
                name: object.spec.holder.clone()?,
                mode: crate::lock::ClaimMode::from(object.spec.mode).into(),
                position: Some(status.position? as usize),
                object: Some(object.name_any()),
                ..report::ClaimDetails::default()
            })
        });
        let queue: Vec<_> = queue.sorted_by_key(|claim| claim.position).collect();
        report::LockReport {
            state: if holders.is_empty() { ReportedState::Unknown } else { ReportedState::Held },
            holders,
            waiters: queue.len().max(newest.map_or(0, |status| status.waiters as usize)),
            queue,
            ..self.lock()
        }
    }
}

pub fn not_ready(conditions: &[Condition]) -> Option<String> {
    match conditions.iter().find(|condition| condition.type_ == READY) {
        Some(ready) if ready.status == "True" => None,
        Some(ready) => Some(format!("{}: {}", ready.reason, ready.message)),
        None => Some("the operator has not reported on it; is the operator running?".into()),
    }
}
