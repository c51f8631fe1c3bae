//! Carries out the requests that `dlock revoke` leaves on locks. Every replica takes part.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::timeout;

use super::events::Event;
use super::leadership::replica_name;
use super::spec::LockSpec;
use crate::api::DistributedLock;
use crate::api::revocation::{PREFIX, Revocation, Stage};
use crate::catalog::{Catalog, LockObject};
use crate::lock::{Error, printable};

/// This is shorter than the wait of `dlock revoke`, so that the command can report why it failed.
const TIMEOUT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 16;

/// Never returns.
pub async fn serve(catalog: Arc<Catalog>) {
    let requests = catalog.changes().flat_map(|name| {
        let lock = catalog.lock(&name);
        stream::iter(lock.as_ref().map(requests).unwrap_or_default())
    });
    requests
        .for_each_concurrent(AT_ONCE, |request| async {
            if let Ok(Err(error)) = timeout(TIMEOUT * 2, request.answer(&catalog)).await {
                tracing::debug!(%error, "another replica took a revocation, or it was withdrawn");
            }
        })
        .await;
}

struct RevocationRequest {
    lock: Arc<LockObject>,
    annotation: String,
    /// The annotation's value as it was last seen or written.
    text: String,
    revocation: Revocation,
}

fn requests(lock: &Arc<LockObject>) -> Vec<RevocationRequest> {
    let named = lock.annotations.iter().filter(|(name, _)| name.starts_with(PREFIX));
    named
        .filter_map(|(name, text)| {
            let revocation = serde_json::from_str(text).ok()?;
            Some(RevocationRequest {
                lock: lock.clone(),
                annotation: name.clone(),
                text: text.clone(),
                revocation,
            })
        })
        .filter(|request| request.revocation.stage == Stage::Requested)
        .collect()
}

impl RevocationRequest {
    async fn answer(mut self, catalog: &Catalog) -> Result<()> {
        self.advance(catalog, Stage::Started).await?;
        let stage = match timeout(TIMEOUT, self.revoke(catalog)).await {
            Ok(Ok(())) => Stage::Done,
            Ok(Err(Error::Invalid(cause))) => Stage::Invalid(cause),
            Ok(Err(error)) => Stage::Failed(error.to_string()),
            Err(_) => Stage::Failed(format!("the backend gave no answer within {TIMEOUT:?}")),
        };
        let is_done = stage == Stage::Done;
        let answered = self.advance(catalog, stage).await;
        if is_done
            && let Err(error) = self.event().send(catalog.client(), &replica_name(catalog)).await
        {
            tracing::debug!(%error, "cannot record an Event");
        }
        answered
    }

    /// The reconciler sends an Event when a revoked grant ends, but it follows no tags, and can
    /// miss a revocation on a backend that it polls.
    fn event(&self) -> Event {
        let Revocation { holder, tag, reason, .. } = &self.revocation;
        let tag = tag.as_ref().map(|tag| format!(" with the tag {tag}")).unwrap_or_default();
        let note = format!("{holder} can no longer renew the lock{tag}: {reason}");
        Event::lock_warning(&LockSpec::from(&*self.lock), "Revoking", &printable(&note))
    }

    async fn revoke(&self, catalog: &Catalog) -> Result<(), Error> {
        let Revocation { holder, tag, reason, .. } = &self.revocation;
        let place = catalog
            .locate(&self.lock)
            .map_err(|cause| Error::refused(cause.message.to_string()))?;
        let key = place.key_for(tag.as_deref())?;
        place.backend.revoke(&key, holder, reason).await?;
        tracing::info!(%key, ?holder, ?reason, "carried out a request to revoke");
        Ok(())
    }

    /// Writes the request's next stage. This fails if the annotation has changed since it was read,
    /// so only one replica carries out each request.
    async fn advance(&mut self, catalog: &Catalog, stage: Stage) -> Result<()> {
        self.revocation.stage = stage;
        let text = serde_json::to_string(&self.revocation)?;
        let path = format!("/metadata/annotations/{}", self.annotation.replace('/', "~1"));
        let patch = serde_json::from_value(json!([
            { "op": "test", "path": path, "value": self.text },
            { "op": "replace", "path": path, "value": text },
        ]))?;
        let name = &self.lock.name;
        let api = Api::<DistributedLock>::namespaced(catalog.client(), &name.namespace);
        api.patch(&name.name, &PatchParams::default(), &Patch::<()>::Json(patch)).await?;
        self.text = text;
        Ok(())
    }
}
