//! The CPU and memory of an added container, which a namespace's `LimitRange` and the pod's own
//! `spec.resources` may bound.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, LimitRange, LimitRangeItem, PodSpec};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::parts::SIDECAR;
use super::refusal::Refusal;
use crate::catalog::Cache;

const USUAL: [(&str, &str); 2] = [("cpu", "50m"), ("memory", "64Mi")];

/// A cache of every `LimitRange`. Anybody may call the webhook, so a call must not cause a request
/// to the API server.
pub struct LimitRanges {
    /// The limits of each, by its namespace and name.
    cache: Arc<Cache<(String, String), Vec<LimitRangeItem>>>,
    _watch: AbortOnDropHandle<()>,
}

impl LimitRanges {
    pub fn watch(client: Client) -> Self {
        let compact = |range: LimitRange| {
            let name = (range.namespace().unwrap_or_default(), range.name_any());
            (name, range.spec.map(|spec| spec.limits).unwrap_or_default())
        };
        let cache = Arc::new(Cache::default());
        let filled = cache.clone();
        let watch = tokio::spawn(async move {
            filled.follow(Api::all(client), Config::default(), compact, |_| {}).await;
        });
        Self { cache, _watch: AbortOnDropHandle::new(watch) }
    }

    pub fn limits_in(&self, namespace: &str) -> Vec<LimitRangeItem> {
        let ranges = self.cache.read();
        let from = ranges.range((namespace.to_owned(), String::new())..);
        let own = from.take_while(|((found, _), _)| found == namespace);
        own.flat_map(|(_, limits)| limits.iter().cloned()).collect()
    }
}

/// The CPU and memory of a container that is added to this pod.
///
/// The containers of a pod with `spec.resources` share those, and there may be nothing left to
/// request. So the added container asks only for what a `LimitRange` demands of every container.
pub fn of_added_container(pod: &PodSpec, limits: &[LimitRangeItem]) -> Value {
    let mut size = within(limits);
    let own = json!(pod.resources);
    let is_set =
        |resource| !own["requests"][resource].is_null() || !own["limits"][resource].is_null();
    if USUAL.iter().any(|(resource, _)| is_set(*resource))
        && let Some(size) = size.as_object_mut()
    {
        size.retain(|resource, _| limits.iter().any(|limit| demands(limit, resource)));
    }
    size
}

/// Whether a container that does not set this resource is refused, or is given a default.
fn demands(limit: &LimitRangeItem, resource: &str) -> bool {
    let LimitRangeItem { min, max, default, default_request, max_limit_request_ratio, type_ } =
        limit;
    let rules = [min, max, default, default_request, max_limit_request_ratio];
    type_ == "Container" && rules.into_iter().flatten().any(|rule| rule.contains_key(resource))
}

/// Refuses a pod that has no room for a sidecar of this size. The API server would refuse it too,
/// but with a total that the pod's author cannot explain.
pub fn check_room_for_sidecar(
    pod: &PodSpec,
    size: &Value,
    limits: &[LimitRangeItem],
) -> Result<(), Refusal> {
    let own = json!(pod.resources);
    for (resource, _) in USUAL {
        let Some(added) = size[resource].as_str() else { continue };
        let exceeds = |kind, bound| {
            // Kubernetes counts in thousandths, which the sum of floats may miss by a little.
            total(pod, kind, resource) + number(added) > number(bound) + 0.0005
        };
        let refuse = |advice| {
            Err(Refusal(format!(
                "dlock adds the container {SIDECAR}, which needs {added} of {resource}, {advice}"
            )))
        };
        for kind in ["requests", "limits"] {
            if let Some(bound) = own[kind][resource].as_str() {
                if exceeds("requests", bound) {
                    return refuse(format!(
                        "and spec.resources.{kind}.{resource} of {bound} leaves no room for it: \
                         set that to at least the other containers' requests plus {added}"
                    ));
                }
                continue;
            }
            let of_pods = limits.iter().filter(|limit| limit.type_ == "Pod");
            let mut maxima =
                of_pods.filter_map(|limit| Some(&*limit.max.as_ref()?.get(resource)?.0));
            if let Some(max) = maxima.find(|max| exceeds(kind, max)) {
                return refuse(format!(
                    "and the namespace's LimitRange allows a pod only {max}: lower the other \
                     containers' requests and limits to leave {added} free, or raise that maximum"
                ));
            }
        }
    }
    Ok(())
}

/// The sum of the `requests` or `limits` of the containers that run beside the sidecar.
fn total(pod: &PodSpec, kind: &str, resource: &str) -> f64 {
    let stays =
        |it: &&Container| it.restart_policy.as_deref() == Some("Always") && it.name != SIDECAR;
    let containers =
        pod.containers.iter().chain(pod.init_containers.iter().flatten().filter(stays));
    containers.filter_map(|it| json!(it.resources)[kind][resource].as_str().map(number)).sum()
}

/// The size nearest to the usual one that these limits allow a container.
fn within<'a>(limits: impl IntoIterator<Item = &'a LimitRangeItem>) -> Value {
    let mut size = USUAL;
    for limit in limits.into_iter().filter(|limit| limit.type_ == "Container") {
        for (resource, amount) in &mut size {
            let [min, max] = [&limit.min, &limit.max]
                .map(|bounds| bounds.as_ref().and_then(|bounds| bounds.get(*resource)));
            let min = min.filter(|min| number(&min.0) > number(amount));
            let max = max.filter(|max| number(&max.0) < number(amount));
            *amount = min.or(max).map_or(*amount, |bound| &bound.0);
        }
    }
    size.into_iter().map(|(resource, amount)| (resource, json!(amount))).collect()
}

/// Parses a quantity as the API server stores it, such as `250m`, `1e3` or `2Gi`.
fn number(quantity: &str) -> f64 {
    let digits = quantity.trim_end_matches(char::is_alphabetic);
    let power = |prefixes: &str, prefix: &str| prefixes.find(prefix).map_or(0, |at| at as i32);
    let scale = match &quantity[digits.len()..] {
        "" => 1.0,
        suffix => match suffix.strip_suffix('i') {
            Some(prefix) => 1024_f64.powi(power(" KMGTPE", prefix)),
            None => 1000_f64.powi(power("num kMGTPE", suffix) - 3),
        },
    };
    digits.parse().unwrap_or(f64::NAN) * scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_moves_only_as_far_as_a_containers_limits_demand() {
        for (limit, cpu, memory) in [
            (json!({"min": {"cpu": "100m", "memory": "100Mi"}}), "100m", "100Mi"),
            (json!({"min": {"cpu": "1", "memory": "67M"}, "max": {"memory": "1Gi"}}), "1", "64Mi"),
            (json!({"min": {"memory": "68e6"}, "max": {"cpu": "20m"}}), "20m", "68e6"),
            (json!({"type": "Pod", "min": {"cpu": "2"}}), "50m", "64Mi"),
        ] {
            let mut item = json!({"type": "Container"});
            json_patch::merge(&mut item, &limit);
            let size = within([&serde_json::from_value(item).unwrap()]);
            assert_eq!(size, json!({"cpu": cpu, "memory": memory}), "{limit}");
        }
    }
}
