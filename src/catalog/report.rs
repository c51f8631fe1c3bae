//! The status of each `LockBackend`.

use std::time::Duration;

use jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::backend::BackendObject;
use super::state::BackendState;
use super::{Catalog, NotReady};
use crate::api::condition::{self, ConditionUpdate, READY};
use crate::api::{LockBackend, LockBackendStatus};
use crate::lock::with_causes;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Paces the writes, and lets the cache see each one before the statuses are compared again.
const PAUSE_AFTER_WRITING: Duration = Duration::from_millis(500);

impl Catalog {
    /// Keeps the status of every `LockBackend` up to date until this future is dropped. Replicas
    /// may see a backend differently, so only the replica that reconciles calls this.
    pub async fn report_backends(&self) {
        let mut changes = self.backends_changed.subscribe();
        loop {
            changes.mark_unchanged();
            let stale = self.stale_statuses();
            if stale.is_empty() {
                let _ = changes.changed().await;
                continue;
            }
            for (name, version, status) in stale {
                let write = self.write_status(&name, version, status);
                let error = match timeout(WRITE_TIMEOUT, write).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => {
                        continue;
                    }
                    Ok(Err(error)) => with_causes(&error),
                    Err(error) => error.to_string(),
                };
                tracing::warn!(backend = name, error, "cannot write status");
            }
            sleep(PAUSE_AFTER_WRITING).await;
        }
    }

    fn stale_statuses(&self) -> Vec<(String, String, LockBackendStatus)> {
        let (controllers, now) = (self.controllers.read(), Timestamp::now());
        let backends = self.backends.read();
        let stale = backends.iter().filter_map(|(name, object)| {
            let status = status(object, &controllers.get(name)?.state, now)?;
            let stale = object.status.as_ref() != Some(&status);
            stale.then(|| (name.clone(), object.resource_version.clone(), status))
        });
        stale.collect()
    }

    async fn write_status(
        &self,
        name: &str,
        version: String,
        status: LockBackendStatus,
    ) -> kube::Result<()> {
        let operations = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let operations = serde_json::from_value(operations).map_err(kube::Error::SerdeError)?;
        let api = Api::<LockBackend>::all(self.client());
        api.patch_status(name, &PatchParams::default(), &Patch::Json::<()>(operations)).await?;
        Ok(())
    }
}

/// The status to write, or `None` until the backend controller has checked this version of the
/// object.
fn status(
    object: &BackendObject,
    state: &BackendState,
    now: Timestamp,
) -> Option<LockBackendStatus> {
    let (uid, generation) = state.describes.as_ref()?;
    if (uid, *generation) != (&object.uid, object.generation) {
        return None;
    }
    let message = match state.paused_until {
        Some(_) => {
            "the backend answers, but is paused after a move or a possible loss of writes: see pausedUntil"
        }
        None => "the backend answers",
    };
    let ready = ConditionUpdate { type_: READY, status: true, reason: "Reachable", message };
    let condition_update = state.failure.as_ref().map_or(ready, NotReady::condition_update);
    let previous = object.status.as_ref().map_or(&[][..], |status| &status.conditions);

    let mut warnings = state.health.as_ref().map_or(Vec::new(), |health| health.warnings.clone());
    let url = object.spec.as_ref().ok().and_then(|(spec, _)| spec.url.as_deref());
    if url.is_some_and(has_password) {
        warnings.push("url holds a password, which its readers can see: use secretRef".into());
    }
    Some(LockBackendStatus {
        reachable: state.health.is_some(),
        server_version: state.health.as_ref().map(|health| health.server_version.clone()),
        paused_until: state.paused_until.map(condition::time),
        warnings,
        observed_generation: Some(object.generation),
        conditions: vec![condition_update.after(previous, object.generation, now)],
    })
}

fn has_password(url: &str) -> bool {
    let user = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
    user.is_some_and(|(user, _)| user.contains(':')) || url.contains("password=")
}
