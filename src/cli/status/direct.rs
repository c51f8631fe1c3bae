//! A report from a backend itself.

use std::collections::{BTreeMap, HashMap};

use futures::TryStreamExt;
use jiff::Timestamp;

use super::report::{self, Report};
use crate::cli::backend::Direct;
use crate::lock::{Claim, Ending, Key, Result, WallTime, detail};
use crate::store::Backend;

pub async fn gather(
    direct: &Direct,
    namespace: Option<&str>,
    key: Option<&Key>,
) -> anyhow::Result<Report> {
    let name = direct.config.url.to_string();
    let health = direct.backend.health().await?;
    let mut report = Report::default();
    let mut found = read(&*direct.backend, namespace, key, &mut report.problems).await?;
    if let Some(key) = key.filter(|_| report.problems.is_empty()) {
        found.entry(key.clone()).or_insert_with(|| free(key));
    }
    report.locks =
        found.into_values().map(|lock| report::Lock { backend: name.clone(), ..lock }).collect();
    report.backends.push(report::Backend {
        name,
        not_ready: None,
        server_version: Some(health.server_version),
        paused_until: health
            .paused_for
            .map(|left| (WallTime::from(Timestamp::now()) + left).timestamp()),
        warnings: health.warnings,
    });
    Ok(report)
}

/// The keys with claims: `key` and its tags, or else those of `namespace`, or else all.
pub async fn read(
    backend: &dyn Backend,
    namespace: Option<&str>,
    key: Option<&Key>,
    problems: &mut Vec<String>,
) -> Result<BTreeMap<Key, report::Lock>> {
    let prefix = match key {
        Some(key) => key.name().to_owned(),
        None => namespace.map(|namespace| format!("{namespace}/")).unwrap_or_default(),
    };
    let mut listed: Vec<_> = backend.list(&prefix).try_collect().await?;
    // A key that only a program which locks another way holds is in no listing.
    if let Some(key) = key.filter(|key| listed.iter().all(|(found, _)| found != *key)) {
        let record = backend.inspect(key).await;
        if !record.as_ref().is_ok_and(|record| record.claims.is_empty()) {
            listed.push((key.clone(), record));
        }
    }
    let now = Timestamp::now().into();
    let mut heartbeats = HashMap::new();
    let mut locks = BTreeMap::new();
    for (found, record) in listed {
        if found.is_heartbeat() || key.is_some_and(|key| key.name() != found.name()) {
            continue;
        }
        let record = match record {
            Ok(record) => record,
            Err(error) => {
                problems.push(format!("{found}: {error}"));
                continue;
            }
        };
        for heartbeat in record.claims.iter().filter_map(|claim| claim.request.heartbeat.as_ref()) {
            if !heartbeats.contains_key(&heartbeat.key) {
                heartbeats
                    .insert(heartbeat.key.clone(), backend.inspect(&heartbeat.key).await.ok());
            }
        }
        let describe = |claim: &Claim| {
            let renewed = match &claim.request.heartbeat {
                Some(heartbeat) => {
                    heartbeats[&heartbeat.key].as_ref().and_then(|beats| beats.find(&heartbeat.id))
                }
                None => Some(claim),
            };
            describe(claim, renewed, now)
        };
        let lock = report::Lock {
            holders: record.holders().iter().map(describe).collect(),
            waiters: record.waiters().len(),
            queue: record.waiters().iter().map(describe).collect(),
            ..free(&found)
        };
        locks.insert(found, lock);
    }
    Ok(locks)
}

fn free(key: &Key) -> report::Lock {
    let (name, tag) = (key.name().to_owned(), key.tag().map(str::to_owned));
    report::Lock { key: Some(name.clone()), name, tag, ..report::Lock::default() }
}

/// `renewed` is the claim that is renewed for this one: itself, or its heartbeat's.
fn describe(claim: &Claim, renewed: Option<&Claim>, now: WallTime) -> report::Claim {
    let request = &claim.request;
    let (revoked, kept_until) = match claim.ending() {
        Some(Ending::Revoked(reason)) => (Some(reason.clone()), None),
        Some(Ending::KeptUntil(until)) => (None, Some(until.timestamp())),
        None => (None, None),
    };
    report::Claim {
        name: request.holder.to_string(),
        mode: request.mode,
        priority: Some(request.priority),
        fencing_token: claim.token(),
        since: claim.holding.as_ref().map(|holding| holding.since.timestamp()),
        renewed_at: renewed.map(|claim| claim.renewed_at.timestamp()),
        cluster: request.detail(detail::CLUSTER).map(str::to_owned),
        pod: request.detail(detail::POD).map(str::to_owned),
        overdue: renewed.is_some_and(|claim| claim.looks_dead(now)),
        revoked,
        kept_until,
    }
}
