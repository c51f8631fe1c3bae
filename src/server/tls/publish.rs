//! Copying the CA bundle to where pods and the API server read it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::secret::{CA_KEY, RECHECK_EVERY, RETRY_AFTER};
use crate::catalog::{Catalog, LockObject};
use crate::lock::BackOff;

const CONFIG_MAP: &str = "dlock-ca";
const FIELD_MANAGER: &str = "dlock";
const RETRY: BackOff = BackOff::new(RETRY_AFTER, Duration::from_secs(RECHECK_EVERY.as_secs() / 12));

/// Keeps the bundle in a ConfigMap in each namespace that has a lock which takes API claims.
pub async fn to_namespaces(catalog: Arc<Catalog>, mut bundle: watch::Receiver<Arc<str>>) {
    let mut failures = 0;
    loop {
        let pem = bundle.borrow_and_update().clone();
        let (mut changes, mut done) = (catalog.changes(), HashSet::<CompactString>::new());
        let mut again_at = Instant::now() + RECHECK_EVERY;
        loop {
            let name = tokio::select! {
                Some(name) = changes.next() => name,
                Ok(()) = bundle.changed() => break,
                () = sleep_until(again_at) => break,
            };
            let namespace = &name.namespace;
            match catalog.lock(&name) {
                Some(lock) if takes_claims(&lock) && done.insert(namespace.clone()) => {
                    if let Err(error) = apply(&catalog, namespace, &pem).await {
                        tracing::warn!(%namespace, "cannot write ConfigMap {CONFIG_MAP}: {error}");
                        let pause = RETRY.delay(failures);
                        if again_at > Instant::now() + pause {
                            again_at = Instant::now() + pause;
                            failures += 1;
                        }
                    }
                }
                // The namespace's last lock is gone. Forget the namespace, because it may be
                // deleted and created again, and would then need a new ConfigMap.
                None if done.contains(namespace) && catalog.locks_in(namespace).is_empty() => {
                    done.remove(namespace);
                }
                _ => {}
            }
        }
    }
}

fn takes_claims(lock: &LockObject) -> bool {
    !lock.deleting
        && lock.spec.as_ref().is_ok_and(|spec| spec.holder.is_none() && spec.pod_selector.is_none())
}

/// Writes the ConfigMap with server-side apply. Unlike a create, that lets RBAC restrict the
/// operator to this one name.
async fn apply(catalog: &Catalog, namespace: &str, pem: &str) -> kube::Result<()> {
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": CONFIG_MAP, "labels": {"app.kubernetes.io/managed-by": "dlock"}},
        "data": {CA_KEY: pem},
    });
    let config_maps = Api::<ConfigMap>::namespaced(catalog.client(), namespace);
    let params = PatchParams::apply(FIELD_MANAGER).force();
    config_maps.patch(CONFIG_MAP, &params, &Patch::Apply(config_map)).await.map(drop)
}

/// Keeps the `caBundle` of each webhook in the configuration `name` up to date, whenever that
/// configuration exists.
pub async fn to_webhooks(
    client: kube::Client,
    name: String,
    mut bundle: watch::Receiver<Arc<str>>,
) {
    let configurations = Api::<MutatingWebhookConfiguration>::all(client);
    let mut edits = watcher::watch_object(configurations.clone(), &name).default_backoff().boxed();
    loop {
        let wanted = ByteString(bundle.borrow_and_update().as_bytes().to_vec());
        match set_bundle(&configurations, &name, wanted).await {
            Ok(false) => tokio::select! {
                _ = edits.next() => {}
                Ok(()) = bundle.changed() => {}
            },
            // During a rollout, replicas may have different bundles. The pause keeps them from
            // overwriting each other at full speed.
            Ok(true) => sleep(RETRY_AFTER / 4).await,
            Err(error) => {
                tracing::warn!(
                    "cannot set the caBundle of MutatingWebhookConfiguration {name}: {error}"
                );
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Sets the `caBundle` of each webhook that has a different one. Returns whether it had to write.
async fn set_bundle(
    configurations: &Api<MutatingWebhookConfiguration>,
    name: &str,
    wanted: ByteString,
) -> kube::Result<bool> {
    let webhooks = configurations.get_opt(name).await?.and_then(|found| found.webhooks);
    let stale: Vec<_> = (webhooks.into_iter().flatten())
        .filter(|webhook| webhook.client_config.ca_bundle.as_ref() != Some(&wanted))
        .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": wanted}}))
        .collect();
    if stale.is_empty() {
        return Ok(false);
    }
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
    configurations.patch(name, &params, &Patch::Strategic(json!({"webhooks": stale}))).await?;
    Ok(true)
}
