//! The CPU and memory of an added container, which a namespace's `LimitRange` may bound.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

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

    pub fn size_in(&self, namespace: &str) -> Value {
        let ranges = self.cache.read();
        let from = ranges.range((namespace.to_owned(), String::new())..);
        let own = from.take_while(|((found, _), _)| found == namespace);
        within(own.flat_map(|(_, limits)| limits.iter()))
    }
}

/// The size nearest to the usual one that these limits allow a container.
pub fn within<'a>(limits: impl IntoIterator<Item = &'a LimitRangeItem>) -> Value {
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
