//! Plays the workload controllers and the kubelet, which the test cluster lacks.

use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use serde_json::json;

use crate::TIMEOUT;
use crate::sandbox::Sandbox;
use crate::support::{Namespace, Process, eventually};
use crate::tools::pod_of;

pub async fn apply(namespace: &Namespace, manifest: &str) {
    namespace.kubectl(&["apply", "--validate=strict", "-f", "-"], manifest).await.unwrap();
}

/// Makes a pod of a workload such as `deployment/web`, through the webhook, and installs dlock in it.
pub async fn create(namespace: &Namespace, workload: &str, name: &str) -> Sandbox {
    let workload = namespace.kubectl(&["get", workload, "--output=json"], "").await.unwrap();
    let mut pod = pod_of(&serde_json::from_str(&workload).unwrap()).unwrap();
    // These pods share one address, so they cannot each have the probe port.
    let metadata = json!({"name": name, "annotations": {"dlock.dev/probe-port": "none"}});
    let spec = json!({"nodeName": "node", "serviceAccountName": "default"});
    json_patch::merge(&mut pod, &json!({"metadata": metadata, "spec": spec}));
    let pod: Pod = serde_json::from_value(pod).unwrap();

    // The API server refuses labelled pods until it has learnt the webhook's CA.
    let created = async || namespace.api::<Pod>().create(&PostParams::default(), &pod).await;
    let pod = eventually("the pod to be admitted", TIMEOUT, created).await;
    let sandbox = Sandbox::prepare(namespace, &pod).await;
    assert_eq!(exit_code(&sandbox.start("dlock-install")).await, 0);
    sandbox
}

pub async fn exit_code(process: &Process) -> i32 {
    process.wait(TIMEOUT).await.code().expect("an exit, and not death by a signal")
}
