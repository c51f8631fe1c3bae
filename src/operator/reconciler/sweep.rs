//! Finds the claims that the reconciler does not follow: tagged claims, and those of locks that
//! were deleted without its noticing.

use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use compact_str::CompactString;
use futures::TryStreamExt;
use kube::Api;

use super::inbox::{Inbox, Input};
use super::location::LockLocation;
use super::{calls, history};
use crate::api::DistributedLock;
use crate::catalog::{Catalog, LockName, LockObject};
use crate::lock::{Claim, Error, Key, Record, Request, Result, detail};
use crate::operator::cause::Cause;
use crate::operator::plan::{CLUSTER_ID_DETAIL, LOCK_DETAIL};
use crate::operator::pods::{PodRef, shard_name};
use crate::operator::spec::{LockKind, LockSpec};
use crate::store::Backend;

const INTERVAL: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(2);

/// Lists one backend periodically, and reports the claims that this operator made and no lock
/// needs.
pub async fn find_orphans(
    name: CompactString,
    backend: Arc<dyn Backend>,
    catalog: Arc<Catalog>,
    inbox: Inbox,
) {
    loop {
        let swept = backend.list("").try_for_each(async |(key, record)| {
            let location = LockLocation { backend: backend.clone(), name: name.clone(), key };
            for claim in record.iter().flat_map(|record| &record.claims) {
                let Some(spec) = spec_of(&claim.request, &location, &catalog) else { continue };
                if let Some(cause) = why_orphaned(&spec, &location.key, &catalog).await? {
                    inbox.send(Input::Orphan(Box::new((spec, location.clone())), cause));
                }
            }
            Ok(())
        });
        let swept = swept.await;
        if let Err(error) = &swept {
            tracing::debug!(backend = %name, %error, "could not look for orphaned claims");
        }
        tokio::time::sleep(if swept.is_ok() { INTERVAL } else { RETRY }).await;
    }
}

/// Checks a claim that belongs to no tracked lock, and reports it as orphaned unless its lock turns
/// out to exist.
pub async fn examine(spec: &LockSpec, location: &LockLocation, catalog: &Catalog, inbox: &Inbox) {
    loop {
        match why_orphaned(spec, &location.key, catalog).await {
            Ok(Some(cause)) => {
                return inbox
                    .send(Input::Orphan(Box::new((spec.clone(), location.clone())), cause));
            }
            Ok(None) if cached(spec, catalog).is_some() => return,
            // Keep checking until the lock is in the cache. It could be deleted before the watch
            // reports it, and then nothing else would notice the claim.
            _ => tokio::time::sleep(RETRY).await,
        }
    }
}

/// Rebuilds enough of a lock's spec from its claim to end that claim. Returns `None` unless this
/// operator made the claim.
pub fn spec_of(request: &Request, at: &LockLocation, catalog: &Catalog) -> Option<LockSpec> {
    let (namespace, name) = request.detail(LOCK_DETAIL)?.split_once('/')?;
    let served = catalog.settings().watch_namespace.as_ref().is_none_or(|only| only == namespace);
    let is_ours = request.detail(CLUSTER_ID_DETAIL) == Some(&catalog.cluster().id);
    // A tenant can write the Leases in its own namespace, so a claim there must not be trusted if
    // it names another namespace's lock.
    let may_speak = !at.is_built_in(catalog) || at.key.name().split('/').next() == Some(namespace);
    (served && is_ours && may_speak && request.heartbeat.is_some()).then_some(())?;
    let shard = at.key.tag().and_then(|tag| tag.parse().ok());
    Some(LockSpec {
        namespace: namespace.into(),
        name: shard.map_or_else(|| name.into(), |shard| shard_name(name, shard)),
        uid: request.detail(detail::LOCK_UID)?.into(),
        lease: request.lease,
        permits: request.permits,
        preempt_after: None,
        kind: match PodRef::of(request) {
            Some(_) => LockKind::Elected(Default::default()),
            None => LockKind::Named(Default::default()),
        },
    })
}

fn cached(spec: &LockSpec, catalog: &Catalog) -> Option<Arc<LockObject>> {
    let lock = catalog.lock(&LockName::new(&spec.namespace, spec.object_name()));
    lock.filter(|lock| lock.uid == spec.uid)
}

async fn why_orphaned(spec: &LockSpec, key: &Key, catalog: &Catalog) -> Result<Option<Cause>> {
    if let Some(lock) = cached(spec, catalog) {
        if spec.shard().is_some_and(|shard| shard >= catalog.served_shards(&lock)) {
            return Ok(Some(Cause::ShardsChanged));
        }
        let tag = spec.shard().map(|shard| shard.to_string());
        let is_current = match catalog.locate(&lock) {
            Ok(place) => {
                place.key_for(tag.as_deref())? == *key
                    && LockSpec::from(&*lock).kind.is_like(&spec.kind)
            }
            // The lock's backend may only be unavailable, and may be another name for this storage.
            // So the claim stays unless the lock has lost its backend or its spec.
            Err(cause) => lock.spec.is_ok() && !cause.reason.ends_claims(),
        };
        return Ok((!is_current).then_some(Cause::LockChanged));
    }
    // Ask the API server, because our cache may not yet have a lock that an earlier reconciler saw.
    let locks = Api::<DistributedLock>::namespaced(catalog.client(), &spec.namespace);
    let found =
        calls::ask("", "cannot read a lock", locks.get_metadata_opt(spec.object_name())).await;
    let found = found.map_err(|failure| Error::unreachable(failure.message))?;
    let exists = found.is_some_and(|lock| lock.metadata.uid.as_deref() == Some(&spec.uid));
    Ok((!exists).then_some(Cause::LockDeleted))
}

/// Revokes the tagged claims that were made through a deleted lock.
pub async fn revoke_tagged(location: LockLocation, lock_uid: String) {
    let reason = Cause::LockDeleted.explanation();
    let revoke = async |key: Key, claim: Claim| match claim.holding {
        Some(_) => location.backend.revoke(&key, &claim.request.holder, reason).await,
        None => Ok(()),
    };
    each_tagged(&location, detail::LOCK_UID, &lock_uid, revoke).await;
}

/// Releases the tagged claims of a pod that has stopped for good.
pub async fn release_tagged(
    location: LockLocation,
    pod_uid: String,
    lock: LockName,
    catalog: Arc<Catalog>,
) {
    let release = async |key: Key, claim: Claim| {
        location.backend.release(&key, &claim.request.ticket, None).await?;
        history::log_stopped_pod(
            &claim,
            &lock,
            &LockLocation { key, ..location.clone() },
            &catalog,
        );
        Ok(())
    };
    each_tagged(&location, detail::POD_UID, &pod_uid, release).await;
}

/// Calls `act` for each tagged claim under the lock whose `detail` has this value. This is best
/// effort: a claim that it misses is not being renewed, and expires.
async fn each_tagged<Done: Future<Output = Result<()>>>(
    location: &LockLocation,
    detail: &str,
    value: &str,
    act: impl Fn(Key, Claim) -> Done,
) {
    let concerned = |key: &Key, record: &Record| -> Vec<Claim> {
        let is_tagged = key.tag().is_some() && key.name() == location.key.name();
        let claims =
            record.claims.iter().filter(|claim| claim.request.detail(detail) == Some(value));
        claims.filter(|_| is_tagged).cloned().collect()
    };
    let pass = || async {
        let mut records = location.backend.list(location.key.as_stored());
        while let Some((key, record)) = records.try_next().await? {
            for claim in record.map(|record| concerned(&key, &record)).unwrap_or_default() {
                // Any other refusal means that the claim has ended meanwhile.
                if let Err(error @ Error::Unreachable(_)) = act(key.clone(), claim).await {
                    return Err(error);
                }
            }
        }
        Ok(())
    };
    if let Err(error) = pass.retry(ExponentialBuilder::new()).await {
        tracing::debug!(key = %location.key, %error, "tagged claims are left to expire");
    }
}
