//! The admission webhook that protects pods labelled `dlock.dev/inject`.

mod intent;
mod mutate;
mod parts;
mod probes;
mod refusal;
mod settings;
mod size;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use axum::{Json, Router};
use kube::ResourceExt;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use serde_json::json;

use self::settings::InjectionSettings;
pub use self::settings::UsageCheck;
use self::size::LimitRanges;
use crate::api::injection::INJECT_LABEL;

/// The API server takes objects of up to 3 MiB, and an `AdmissionReview` adds a little to that.
pub(super) const MAX_REVIEW_BYTES: usize = 4 << 20;

/// What the webhook puts into pods.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "webhook")]
pub struct WebhookOptions {
    /// The dlock image to inject into labelled pods; without one there is no webhook
    #[arg(long, env = "DLOCK_INJECT_IMAGE", value_name = "IMAGE", requires = "inject_server_url")]
    pub inject_image: Option<String>,

    /// When injected pods pull that image
    #[arg(
        long,
        env = "DLOCK_INJECT_PULL_POLICY",
        value_name = "POLICY",
        default_value = "IfNotPresent",
        value_parser = ["Always", "IfNotPresent", "Never"]
    )]
    pub inject_pull_policy: String,

    /// Where injected pods reach the operator
    #[arg(long, env = "DLOCK_INJECT_SERVER_URL", value_name = "URL")]
    pub inject_server_url: Option<String>,

    /// Lets the webhook refuse a mistake in `dlock.dev/args`, which would crash the container.
    #[arg(skip)]
    pub usage_check: Option<UsageCheck>,
}

/// Serves `POST /inject`. The route needs no authentication, because it stores nothing, and reveals
/// only the CA and the sizes that a namespace's `LimitRange` allows.
pub fn router(
    options: WebhookOptions,
    client: kube::Client,
    ca_pem: impl Fn() -> String + Send + Sync + 'static,
) -> Router {
    let (Some(image), Some(server_url)) = (options.inject_image, options.inject_server_url) else {
        return Router::new();
    };
    let settings = InjectionSettings {
        image,
        pull_policy: options.inject_pull_policy,
        server_url,
        usage_check: options.usage_check,
    };
    let shared = Arc::new((settings, LimitRanges::watch(client), ca_pem));
    let inject = move |Json(review): Json<AdmissionReview<DynamicObject>>| async move {
        let (settings, limit_ranges, ca_pem) = &*shared;
        let response = match review.try_into() {
            Ok(request) => respond(&request, settings, limit_ranges, &ca_pem()),
            Err(error) => AdmissionResponse::invalid(error),
        };
        Json(response.into_review())
    };
    Router::new().route("/inject", post(inject)).layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
}

fn respond(
    request: &AdmissionRequest<DynamicObject>,
    settings: &InjectionSettings,
    limit_ranges: &LimitRanges,
    ca_pem: &str,
) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    if request.operation != Operation::Create {
        let is_labelled = |pod: &DynamicObject| pod.labels().contains_key(INJECT_LABEL);
        if request.object.as_ref().is_some_and(is_labelled)
            && !request.old_object.as_ref().is_some_and(is_labelled)
        {
            return response.deny(format!(
                "a pod that already exists cannot be protected: \
                 put the label {INJECT_LABEL} on its template, or make the pod again"
            ));
        }
        return response;
    }
    let pod = json!(request.object);
    let limits = limit_ranges.limits_in(request.namespace.as_deref().unwrap_or_default());
    match mutate::inject(&pod, settings, ca_pem, &limits) {
        Ok(injected) => {
            response.warnings = Some(injected.warnings);
            let patched = response.clone().with_patch(json_patch::diff(&pod, &injected.pod));
            patched.unwrap_or_else(|error| response.deny(error))
        }
        Err(refusal) => response.deny(refusal),
    }
}
