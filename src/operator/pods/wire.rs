//! Reading pods from the API server, skipping all that is not needed.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::mark::{DELETION_COST, HELD, SLOT, TOKEN};
use super::shard_marks::{SHARDS, ShardMarks};
use super::{Container, Mark, Pod, PodRef};
use crate::api::injection::{CONTAINER_ANNOTATION, INJECT_LABEL, LOCK_ANNOTATION, annotation};
use crate::lock::{Instant, Slot, WallTime};
use crate::operator::spec::parse_priority;

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = core::Pod)]
pub struct WirePod {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: WirePodSpec,
    #[serde(default)]
    status: WirePodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePodSpec {
    node_name: Option<String>,
    containers: Vec<ContainerSpec>,
    init_containers: Vec<ContainerSpec>,
    termination_grace_period_seconds: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerSpec {
    name: String,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePodStatus {
    phase: String,
    conditions: Vec<core::PodCondition>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    restart_count: u32,
    state: WireContainerState,
    last_state: WireContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct WireContainerState {
    running: Option<serde::de::IgnoredAny>,
    terminated: Option<Exit>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Exit {
    reason: String,
    finished_at: Option<Timestamp>,
}

impl WirePod {
    pub fn compact(self, now: Instant) -> Pod {
        let Self { metadata: meta, spec, status } = self;
        let lowercase = |key| annotation(&meta, key).map(str::to_ascii_lowercase);
        let (claims_lock, container) =
            (lowercase(LOCK_ANNOTATION), lowercase(CONTAINER_ANNOTATION));
        let labels = meta.labels.unwrap_or_default();
        let annotations = meta.annotations.unwrap_or_default();
        let priority = parse_priority(&annotations);
        let has_condition = |wanted: (&str, &str, &str)| {
            status.conditions.iter().any(|found| {
                wanted == (&*found.type_, &*found.status, found.reason.as_deref().unwrap_or(""))
            })
        };
        // A kubelet that evicts a pod, or whose node shuts down, stops it without deleting it.
        let is_evicted = has_condition(("DisruptionTarget", "True", "TerminationByKubelet"));
        let is_unready = has_condition(("Ready", "False", "ContainersNotReady"));
        let grace = match meta.deletion_timestamp {
            Some(_) => Some(meta.deletion_grace_period_seconds),
            None => is_evicted.then_some(spec.termination_grace_period_seconds),
        };
        let grace = grace.map(|seconds| {
            Duration::from_secs(u32::try_from(seconds.unwrap_or(0)).unwrap_or(0).into())
        });
        let sidecars = spec.init_containers.iter().filter(|init| init.restart_policy == "Always");
        let statuses = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let containers = spec.containers.iter().chain(sidecars).map(|container| {
            let status = statuses().find(|status| status.name == container.name);
            status.map(ContainerStatus::compact).unwrap_or_default()
        });
        let injects = |kind: &str| {
            labels.get(INJECT_LABEL).is_some_and(|label| label.eq_ignore_ascii_case(kind))
        };
        let application = container.as_ref().or(spec.containers.first().map(|first| &first.name));
        let is_down = |status: &ContainerStatus| {
            application == Some(&status.name) && status.state.running.is_none()
        };
        Pod {
            is_injected: injects("run") || injects("sidecar"),
            application_down_since: (injects("sidecar") && statuses().any(is_down)).then_some(now),
            deletion_cost: annotations.get(DELETION_COST).map(Into::into),
            id: PodRef {
                namespace: meta.namespace.unwrap_or_default().into(),
                name: meta.name.unwrap_or_default().into(),
                uid: meta.uid.unwrap_or_default().into(),
            },
            version: meta.resource_version.and_then(|text| text.parse().ok()).unwrap_or(0),
            created: meta.creation_timestamp.map(|time| time.0.into()).unwrap_or_default(),
            node: spec.node_name.as_deref().map(Into::into),
            priority: *priority.as_ref().unwrap_or(&0),
            bad_priority: priority.err().map(Into::into),
            claims_lock: claims_lock.map(Into::into),
            ready: status.conditions.iter().any(|c| c.type_ == "Ready" && c.status == "True"),
            unready_since: is_unready.then_some(now),
            grace_end: grace.map(|grace| now + grace),
            finished: matches!(&*status.phase, "Succeeded" | "Failed"),
            containers: containers.collect(),
            marks: marks(&labels, &annotations, &status.conditions),
            marks_seen: now,
            labels: labels.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        }
    }
}

impl ContainerStatus {
    fn compact(&self) -> Container {
        // `ContainerStatusUnknown` is only the kubelet's guess about a container that it cannot
        // find, so it does not count as an exit.
        let exit = self.state.terminated.as_ref().or(self.last_state.terminated.as_ref());
        let exit = exit.filter(|exit| exit.reason != "ContainerStatusUnknown");
        let stopped = self.state.running.is_none() && exit.is_some();
        Container {
            stopped,
            exits: self.restart_count.saturating_add(stopped.into()),
            last_exit: exit.and_then(|exit| exit.finished_at).map(Into::into),
        }
    }
}

fn marks(
    labels: &BTreeMap<String, String>,
    annotations: &BTreeMap<String, String>,
    conditions: &[core::PodCondition],
) -> Box<[Mark]> {
    let mut marks = BTreeMap::<&str, Mark>::new();
    let mut shards = BTreeMap::<&str, ShardMarks>::new();
    for (name, value) in labels {
        if let Some(lock) = name.strip_prefix(HELD) {
            marks.entry(lock).or_default().label = Some(value == "true");
        } else if let Some(lock) = name.strip_prefix(SLOT) {
            marks.entry(lock).or_default().slot = Some(value.parse().unwrap_or(Slot::MAX));
        }
    }
    for (name, value) in annotations {
        if let Some(lock) = name.strip_prefix(TOKEN) {
            marks.entry(lock).or_default().token = Some(value.parse().unwrap_or(0));
        } else if let Some(lock) = name.strip_prefix(SHARDS) {
            shards.entry(lock).or_default().read_annotation(value);
        }
    }
    for condition in conditions {
        let message = condition.message.as_deref().unwrap_or_default();
        let at = condition.last_transition_time.as_ref().map(|time| WallTime::from(time.0));
        if let Some(lock) = condition.type_.strip_prefix(SHARDS) {
            shards.entry(lock).or_default().read_condition(message, at.unwrap_or_default());
        }
        let Some(lock) = condition.type_.strip_prefix(HELD) else { continue };
        let mark = marks.entry(lock).or_default();
        mark.condition = condition.status == "True";
        if !mark.condition {
            mark.read_false_condition(
                condition.reason.as_deref().unwrap_or_default(),
                message,
                at.unwrap_or_default(),
            );
        }
    }
    let whole = marks.into_iter().map(|(lock, mark)| Mark { lock: lock.into(), ..mark });
    let shards = shards.into_iter().flat_map(|(lock, shards)| shards.into_marks(lock));
    whole.chain(shards).sorted_by(|a, b| a.lock.cmp(&b.lock)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fuzz;

    fn has_stopped(phase: &str, app: &Value, sidecar: &Value) -> bool {
        let pod = json!({
            "metadata": {},
            "spec": {
                "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}],
                "containers": [{"name": "app"}],
            },
            "status": {
                "phase": phase,
                "initContainerStatuses": [{"name": "sidecar", "state": sidecar}],
                "containerStatuses": [{"name": "app", "state": app}],
            },
        });
        WirePod::deserialize(pod).unwrap().compact(Instant::default()).has_stopped()
    }

    #[test]
    fn only_the_kubelets_word_on_every_container_is_proof() {
        let running = json!({"running": {}});
        let exited = json!({"terminated": {"reason": "Error"}});
        let guessed = json!({"terminated": {"reason": "ContainerStatusUnknown"}});
        assert!(has_stopped("Running", &exited, &exited));
        assert!(!has_stopped("Running", &exited, &running));
        assert!(!has_stopped("Failed", &running, &running));
        assert!(!has_stopped("Failed", &guessed, &exited));
    }

    #[test]
    fn a_pod_that_its_kubelet_evicts_is_shutting_down() {
        let grace_end = |reason: &str| {
            let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": reason});
            let pod = json!({"metadata": {}, "spec": {"terminationGracePeriodSeconds": 40}, "status": {"conditions": [condition]}});
            WirePod::deserialize(pod).unwrap().compact(Instant::default()).grace_end
        };
        assert_eq!(grace_end("TerminationByKubelet"), Some(Instant(Duration::from_secs(40))));
        // An eviction through the API either deletes the pod or does not happen.
        assert_eq!(grace_end("EvictionByEvictionAPI"), None);
    }

    #[test]
    fn a_fuzzed_pod_that_runs_is_never_read_as_stopped() {
        let time = "2027-01-02T03:04:05Z";
        let sample = json!({
            "metadata": {
                "name": "a", "resourceVersion": "7", "creationTimestamp": time,
                "deletionTimestamp": time, "deletionGracePeriodSeconds": 30,
                "labels": {"held.dlock.dev/web": "true"},
                "annotations": {"token.dlock.dev/web": "7", "dlock.dev/priority": "1"},
            },
            "spec": {"containers": [{"name": "app"}]},
            "status": {
                "conditions": [{"type": "held.dlock.dev/web", "status": "False", "message": "Claim a has ended"}],
                "containerStatuses": [{
                    "name": "app", "restartCount": 1, "state": {"running": {}},
                    "lastState": {"terminated": {"reason": "Error", "finishedAt": time}},
                }],
            },
        });
        fuzz::documents(&[sample], |json| {
            let Ok(pod) = WirePod::deserialize(json) else { return };
            let pod = pod.compact(Instant::default());
            assert!(
                !pod.has_stopped()
                    || json["status"]["containerStatuses"][0]["state"]["running"].is_null()
            );
            assert!(
                pod.is_marked("web") || json["metadata"]["labels"]["held.dlock.dev/web"].is_null()
            );
        });
    }
}
