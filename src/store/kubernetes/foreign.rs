//! Leases as client-go's leader election uses them.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta, Patch, PatchParams, PostParams};
use parking_lot::Mutex;

use super::connection::{Connection, describe, is_status};
use super::format::namespace_of;
use crate::host::now;
use crate::lock::{Error, Instant, Result, printable};
use crate::store::{ForeignHolder, ForeignLocks, ForeignOutcome};

/// The limit on attempts at a write. A retry is needed only when another writer has won a race.
const TRIES: usize = 5;
/// How long an [`ObservedLease`] is kept after it was last read. Forgetting one is safe: the wait
/// for its expiry only starts again.
const OBSERVATION_KEPT: Duration = Duration::from_secs(600);

/// The Leases of client-go, controller-runtime and Kubernetes' own components.
pub struct ClientGo {
    connection: Connection,
    default_namespace: String,
    observed: Mutex<HashMap<String, ObservedLease>>,
}

struct ObservedLease {
    spec: LeaseSpec,
    first: Instant,
    last: Instant,
}

#[derive(Clone, Copy)]
enum LeaseChange {
    Take(Duration),
    Extend(Duration),
    Release(Duration),
}

impl ClientGo {
    /// Creates the client, which connects when it is first used.
    pub fn new(cluster: kube::Config) -> Result<Self> {
        let default_namespace = cluster.default_namespace.clone();
        let connection = Connection::new(cluster)?;
        Ok(Self { connection, default_namespace, observed: Mutex::default() })
    }

    fn location<'a>(&'a self, lock: &'a str) -> Result<(&'a str, &'a str)> {
        let (namespace, name) = match namespace_of(lock) {
            Some(namespace) => (namespace, &lock[namespace.len() + 1..]),
            None => (self.default_namespace.as_str(), lock),
        };
        let is_label = |label: &str| {
            let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            label.chars().all(allowed) && !label.is_empty() && label.trim_matches('-') == label
        };
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err(Error::Invalid(format!(
                "with ClientGo compatibility the key and tag name a Lease, and \"{}\" cannot: \
                 use at most 253 lower-case letters, digits, '-' and '.'",
                printable(name)
            )));
        }
        Ok((namespace, name))
    }

    async fn read(&self, lock: &str) -> Result<Option<Lease>> {
        let (namespace, name) = self.location(lock)?;
        let get = |leases: Api<Lease>| async move { leases.get_opt(name).await };
        self.connection.leases(Some(namespace), get).await.map_err(describe)
    }

    /// The Lease's holder, or `None` if it has none or has expired. A holder has expired once this
    /// process has seen the spec unchanged for the Lease's duration.
    fn foreign_holder(&self, lock: &str, spec: &LeaseSpec) -> Option<ForeignHolder> {
        let (now, mut observed) = (now(), self.observed.lock());
        let Some(holder) = spec.holder_identity.as_deref().filter(|name| !name.is_empty()) else {
            observed.remove(lock);
            return None;
        };
        if !observed.contains_key(lock) {
            observed.retain(|_, seen| now < seen.last + OBSERVATION_KEPT);
        }
        let known = observed.get(lock).filter(|seen| seen.spec == *spec);
        let first = known.map_or(now, |seen| seen.first);
        observed.insert(lock.to_owned(), ObservedLease { spec: spec.clone(), first, last: now });
        let seconds = spec.lease_duration_seconds.unwrap_or(0).unsigned_abs();
        // Clocks may differ in rate by 2%.
        let duration = Duration::from_secs(seconds.into()) * 51 / 50;
        let age = spec.renew_time.as_ref().map(|time| Timestamp::now().duration_since(time.0));
        let looks_dead = age.is_none_or(|age| age.as_secs() >= seconds.into());
        (now < first + duration).then(|| ForeignHolder {
            worth_watching: looks_dead.then_some(duration),
            ..ForeignHolder::new(holder, spec.acquire_time.as_ref().map(|time| time.0.into()))
        })
    }

    async fn change(
        &self,
        lock: &str,
        owner_value: &str,
        change: LeaseChange,
    ) -> Result<ForeignOutcome> {
        for _ in 0..TRIES {
            let lease = self.read(lock).await?;
            let old = lease.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
            if old.holder_identity.as_deref() != Some(owner_value) {
                let foreign_holder = self.foreign_holder(lock, &old);
                if foreign_holder.is_some() || !matches!(change, LeaseChange::Take(_)) {
                    return Ok(ForeignOutcome::Missed(foreign_holder));
                }
            }
            let version = lease.and_then(|lease| lease.metadata.resource_version);
            if self
                .write(lock, version, changed(&old, owner_value, change, Timestamp::now()))
                .await?
            {
                return Ok(ForeignOutcome::Ours);
            }
        }
        Err(Error::unreachable(format!("the Lease {} keeps changing", printable(lock))))
    }

    /// Writes over the version `over`, or else creates the Lease. Returns false if somebody else
    /// wrote first.
    async fn write(&self, lock: &str, over: Option<String>, spec: LeaseSpec) -> Result<bool> {
        let (namespace, name) = self.location(lock)?;
        let exists = over.is_some();
        let metadata =
            ObjectMeta { name: Some(name.into()), resource_version: over, ..Default::default() };
        let lease = Lease { metadata, spec: Some(spec) };
        // This is a patch, because replacing a deleted Lease would recreate it regardless of the
        // version.
        let write = |leases: Api<Lease>| async move {
            match exists {
                true => leases.patch(name, &PatchParams::default(), &Patch::Merge(&lease)).await,
                false => leases.create(&PostParams::default(), &lease).await,
            }
        };
        match self.connection.leases(Some(namespace), write).await {
            Ok(_) => Ok(true),
            Err(error) if is_status(&error, 409) || exists && is_status(&error, 404) => Ok(false),
            Err(error) => Err(describe(error)),
        }
    }
}

/// The fields to write over `old`.
fn changed(old: &LeaseSpec, owner_value: &str, change: LeaseChange, now: Timestamp) -> LeaseSpec {
    let (LeaseChange::Take(time) | LeaseChange::Extend(time) | LeaseChange::Release(time)) = change;
    let seconds = i32::try_from(time.as_millis().div_ceil(1000)).unwrap_or(i32::MAX).max(1);
    let mut spec = LeaseSpec {
        holder_identity: Some(owner_value.to_owned()),
        lease_duration_seconds: Some(seconds),
        renew_time: Some(MicroTime(now)),
        ..LeaseSpec::default()
    };
    if old.holder_identity != spec.holder_identity {
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(old.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        return spec;
    }
    // client-go compares times in whole seconds, and would miss a renewal within the same second.
    // So each renewal advances the time by at least a second.
    let next_second = |time: &MicroTime| time.0.checked_add(SignedDuration::from_secs(1)).ok();
    let least = old.renew_time.as_ref().and_then(next_second);
    spec.renew_time = Some(MicroTime(least.map_or(now, |least| least.max(now))));
    match change {
        LeaseChange::Release(Duration::ZERO) => spec.holder_identity = Some(String::new()),
        LeaseChange::Release(_) => {}
        _ => spec.lease_duration_seconds = old.lease_duration_seconds.max(Some(seconds)),
    }
    spec
}

#[async_trait]
impl ForeignLocks for ClientGo {
    async fn take(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        self.change(name, owner_value, LeaseChange::Take(ttl)).await
    }

    async fn extend(&self, name: &str, owner_value: &str, ttl: Duration) -> Result<ForeignOutcome> {
        self.change(name, owner_value, LeaseChange::Extend(ttl)).await
    }

    async fn release(&self, name: &str, owner_value: &str, after: Duration) -> Result<()> {
        self.change(name, owner_value, LeaseChange::Release(after)).await.map(drop)
    }

    async fn read_holder(&self, name: &str) -> Result<Option<ForeignHolder>> {
        let spec = self.read(name).await?.and_then(|lease| lease.spec);
        Ok(self.foreign_holder(name, &spec.unwrap_or_default()))
    }
}
