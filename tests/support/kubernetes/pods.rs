//! Writes pods and their status as a kubelet and the node controller would. Nothing runs.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::Namespace;

/// A pod with one container, `app`, to edit and pass to `create`.
/// It is bound to a node, because an unbound pod is deleted with no grace period.
pub fn manifest(name: &str, labels: &[(&str, &str)]) -> Pod {
    let labels: std::collections::BTreeMap<_, _> = labels.iter().copied().collect();
    serde_json::from_value(json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "nodeName": format!("node-of-{name}"),
            "serviceAccountName": "default",
            "containers": [{"name": "app", "image": "app"}],
        },
    }))
    .expect("a valid pod")
}

/// Creates a pod, which stays `Pending`.
pub async fn create(namespace: &Namespace, pod: &Pod) -> Pod {
    let created = namespace.api().create(&PostParams::default(), pod).await;
    created.expect("create a pod")
}

/// Creates a pod that is running and ready.
pub async fn start(namespace: &Namespace, name: &str, labels: &[(&str, &str)]) -> Pod {
    create(namespace, &manifest(name, labels)).await;
    set_ready(namespace, name).await
}

pub async fn get(namespace: &Namespace, name: &str) -> Pod {
    namespace.api().get(name).await.expect("read a pod")
}

pub async fn set_ready(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::Ready).await
}

/// The readiness probe fails, and the containers run on.
pub async fn set_not_ready(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::NotReady).await
}

/// The node stops reporting. Only `Ready` turns false: the rest is the kubelet's last word.
pub async fn lose_node(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::NodeLost).await
}

/// The containers have exited, and the kubelet is going to restart them.
pub async fn crash(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::Crashed).await
}

/// The containers have crashed again, and wait in `CrashLoopBackOff`. Their exit shows only in
/// their last state.
pub async fn back_off(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::BackingOff).await
}

/// The containers have exited for good.
pub async fn terminate(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::Terminated).await
}

/// The containers run again after a `crash` or a `back_off`, as new instances, and are ready.
pub async fn restart(namespace: &Namespace, name: &str) -> Pod {
    must_report(namespace, name, Report::Restarted).await
}

/// Begins a graceful deletion. The pod stays, with its containers running, until `finish_deletion`.
pub async fn delete_gracefully(namespace: &Namespace, name: &str, grace_seconds: u32) {
    let params = DeleteParams::default().grace_period(grace_seconds);
    let deleted = namespace.api::<Pod>().delete(name, &params).await;
    deleted.expect("delete a pod");
}

/// Reports that the containers have stopped, and then removes the pod.
pub async fn finish_deletion(namespace: &Namespace, name: &str) {
    terminate(namespace, name).await;
    force_delete(namespace, name).await;
}

/// Removes the pod with no word on its containers.
pub async fn force_delete(namespace: &Namespace, name: &str) {
    delete_gracefully(namespace, name, 0).await;
}

/// A change of status, each as the function of that meaning above describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Ready,
    NotReady,
    NodeLost,
    Crashed,
    BackingOff,
    Terminated,
    Restarted,
}

/// For an API server that may be down.
pub async fn report(namespace: &Namespace, name: &str, report: Report) -> kube::Result<Pod> {
    let pods = namespace.api::<Pod>();
    let status = status_after(&pods.get(name).await?, report);
    // A strategic merge keeps the conditions that others own, as the kubelet's patch does.
    let patch = Patch::Strategic(json!({"status": status}));
    pods.patch_status(name, &PatchParams::default(), &patch).await
}

async fn must_report(namespace: &Namespace, name: &str, change: Report) -> Pod {
    report(namespace, name, change).await.expect("write a pod's status")
}

fn status_after(pod: &Pod, report: Report) -> Value {
    let old = &json!(pod.status)["containerStatuses"][0];
    let (state, last) = (&old["state"], &old["lastState"]);
    let mut restarts = old["restartCount"].as_i64().unwrap_or(0);
    // A container that is known to have exited keeps the time of that exit.
    let exit = match (state["terminated"].is_object(), state["waiting"].is_object()) {
        (true, _) => state.clone(),
        (_, true) => last.clone(),
        _ => exited(137),
    };
    let (state, last) = match report {
        Report::NodeLost => return json!({"conditions": [condition(pod, "Ready", false, None)]}),
        // A change of readiness does not start the containers anew.
        Report::Ready | Report::NotReady if state["running"].is_object() => {
            (state.clone(), last.clone())
        }
        Report::Ready | Report::NotReady => (running(), last.clone()),
        Report::Crashed => (exited(137), last.clone()),
        Report::BackingOff => (json!({"waiting": {"reason": "CrashLoopBackOff"}}), exit),
        Report::Terminated => (exited(0), last.clone()),
        Report::Restarted => {
            restarts += 1;
            (running(), exit)
        }
    };
    let ready = matches!(report, Report::Ready | Report::Restarted);
    let spec = pod.spec.as_ref().expect("a pod has a spec");
    let uid = pod.uid().unwrap_or_default();
    let containers = spec.containers.iter().map(|container| {
        json!({
            "name": container.name,
            "image": container.image,
            "imageID": "",
            "containerID": format!("test://{uid}-{}-{restarts}", container.name),
            "ready": ready,
            "started": state["running"].is_object(),
            "restartCount": restarts,
            "state": state,
            "lastState": last,
        })
    });
    let completed = (report == Report::Terminated).then_some("PodCompleted");
    let reason = completed.or((!ready).then_some("ContainersNotReady"));
    json!({
        "phase": if completed.is_some() { "Succeeded" } else { "Running" },
        "conditions": [
            condition(pod, "PodScheduled", true, None),
            condition(pod, "Initialized", true, completed),
            condition(pod, "ContainersReady", ready, reason),
            condition(pod, "Ready", ready, reason),
        ],
        "containerStatuses": containers.collect::<Vec<_>>(),
    })
}

/// The time of the last transition changes only with the status.
fn condition(pod: &Pod, kind: &str, holds: bool, reason: Option<&str>) -> Value {
    let status = if holds { "True" } else { "False" };
    let mut old = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let same = old.find(|old| old.type_ == kind && old.status == status);
    let since = same.map_or_else(|| json!(now()), |same| json!(same.last_transition_time));
    json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": since})
}

fn running() -> Value {
    json!({"running": {"startedAt": now()}})
}

fn exited(code: i32) -> Value {
    let reason = if code == 0 { "Completed" } else { "Error" };
    json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": now()}})
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
