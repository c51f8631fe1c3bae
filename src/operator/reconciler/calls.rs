//! Carrying out a plan's calls. Each is one try, in a task of its own, with a time-out.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use kube::api::{Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::{Api, Client};
use serde_json::json;

use super::location::LockLocation;
use crate::api::{DistributedLock, DistributedLockStatus};
use crate::catalog::{Catalog, LockObject, NotReady};
use crate::lock::{ClaimStatus, Error, Token, printable};
use crate::operator::plan::{Call, Verification};
use crate::operator::pods::{Marking, Pod, PodRef, WirePod};
use crate::operator::status::Failure;
use crate::store::Wait;

const TIME_OUT: Duration = Duration::from_secs(5);

/// What a call found out, beyond that it worked.
#[derive(Clone)]
pub enum CallOutput {
    Nothing,
    Verified(Token, Verification),
    Released(CompactString),
    Pod(Arc<Pod>),
    PodGone(PodRef),
    Lock(Box<LockObject>),
}

pub type CallResult = Result<CallOutput, Failure>;

impl From<NotReady> for Failure {
    fn from(cause: NotReady) -> Self {
        Self { reason: cause.reason.as_str(), message: cause.message.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Full(message) => Self { reason: "QueueFull", message },
            Error::Corrupt(message) => Self { reason: "CorruptRecord", message },
            error => NotReady::from(error).into(),
        }
    }
}

/// Makes any call but a mark, for which there is [`mark`].
pub async fn make(call: Call, location: Option<LockLocation>, catalog: &Catalog) -> CallResult {
    match call {
        Call::Find(pod) => {
            ask("PodNotWritable", &format!("cannot read pod {}", pod.name), find(&pod, catalog))
                .await
        }
        call => {
            let silence = || Err(Error::Unreachable("the backend does not answer".into()));
            let asking = tokio::time::timeout(TIME_OUT, on_backend(call, location));
            Ok(asking.await.unwrap_or_else(|_| silence())?)
        }
    }
}

async fn on_backend(call: Call, location: Option<LockLocation>) -> Result<CallOutput, Error> {
    let Some(LockLocation { backend, key, .. }) = &location else { return Ok(CallOutput::Nothing) };
    let join =
        async |request| match backend.claim(key, &request, Wait::ThenStay(Duration::ZERO)).await? {
            ClaimStatus::Held(grant) => Ok(CallOutput::Verified(grant.token, Verification::Passed)),
            ClaimStatus::Waiting(_) | ClaimStatus::Busy(_) => Ok(CallOutput::Nothing),
        };
    match call {
        Call::Join(request) => return join(request).await,
        Call::VerifyGrant(request, token) => {
            return match join(request).await {
                Err(Error::Lost(_)) => Ok(CallOutput::Verified(token, Verification::Failed)),
                answer => answer,
            };
        }
        Call::Release(ticket) => {
            backend.release(key, &ticket, None).await?;
            return Ok(CallOutput::Released(ticket.id));
        }
        Call::Adopt(ticket, heartbeat) => backend.adopt(key, &ticket, &heartbeat).await?,
        Call::Revoke(holder, cause) => backend.revoke(key, &holder, cause.explanation()).await?,
        Call::Mark(..) | Call::Find(_) => {}
    }
    Ok(CallOutput::Nothing)
}

/// Changes the marks of these locks in one write, and returns the outcome for each.
pub async fn mark(
    pod: &Pod,
    markings: &[(CompactString, Marking)],
    catalog: &Catalog,
) -> Vec<CallResult> {
    let what = format!("cannot change the marks of pod {}", pod.id.name);
    let for_all = |outcome| vec![outcome; markings.len()];
    let written = match ask("PodNotWritable", &what, patch(pod, markings, catalog)).await {
        Ok(Some(written)) => Arc::new(written),
        Ok(None) => return for_all(ask("PodNotWritable", &what, find(&pod.id, catalog)).await),
        Err(failure) => return for_all(Err(failure)),
    };
    let outcomes = markings.iter().map(|(lock, marking)| match marking.is_on(&written, lock) {
        true => Ok(CallOutput::Pod(written.clone())),
        false => Err(Failure {
            reason: "PodNotWritable",
            message: format!("{what}: the write was undone; look for an admission webhook"),
        }),
    });
    outcomes.collect()
}

/// Writes the markings, and returns the updated pod. Returns `None` if the pod has changed or was
/// deleted since it was seen.
async fn patch(
    pod: &Pod,
    markings: &[(CompactString, Marking)],
    catalog: &Catalog,
) -> kube::Result<Option<Pod>> {
    let pods = Api::<WirePod>::namespaced(catalog.client(), &pod.id.namespace);
    let patch = Patch::Strategic(Marking::patch(markings, pod, catalog.host().wall()));
    match pods.patch_status(&pod.id.name, &PatchParams::default(), &patch).await {
        Ok(written) => Ok(Some(written.compact(catalog.host().now()))),
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(None),
        Err(error) => Err(error),
    }
}

async fn find(id: &PodRef, catalog: &Catalog) -> kube::Result<CallOutput> {
    let found =
        Api::<WirePod>::namespaced(catalog.client(), &id.namespace).get_opt(&id.name).await?;
    let found = found.map(|pod| pod.compact(catalog.host().now())).filter(|pod| pod.id == *id);
    Ok(found.map_or_else(|| CallOutput::PodGone(id.clone()), |pod| CallOutput::Pod(pod.into())))
}

/// Writes only if the object is still as it was seen.
pub async fn write_status(
    lock: &LockObject,
    status: DistributedLockStatus,
    client: Client,
) -> CallResult {
    let locks = Api::<DeserializeGuard<DistributedLock>>::namespaced(client, &lock.name.namespace);
    let object = json!({
        "apiVersion": "dlock.dev/v1alpha1",
        "kind": "DistributedLock",
        "metadata": {"name": lock.name.name, "resourceVersion": lock.resource_version},
        "status": status,
    });
    let params = kube::api::PostParams::default();
    let writing = locks.replace_subresource("status", &lock.name.name, &params, &object);
    let written = ask("StatusNotWritable", "cannot write the status", writing).await?;
    let written = LockObject::from(written);
    if written.status != status {
        let message = "the API server keeps only part of the status: apply this release's CRDs";
        return Err(Failure { reason: "StatusNotWritable", message: message.to_owned() });
    }
    Ok(CallOutput::Lock(written.into()))
}

/// Makes one request to the API server with a time-out, and turns any error into a [`Failure`].
pub async fn ask<T>(
    reason: &'static str,
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    let cause = match tokio::time::timeout(TIME_OUT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => format!("{:#}", anyhow::Error::from(error)),
        Err(_) => "the API server does not answer".to_owned(),
    };
    let cause: String = printable(&cause).chars().take(512).collect();
    Err(Failure { reason, message: format!("{what}: {cause}") })
}
