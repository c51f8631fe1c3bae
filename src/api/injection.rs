//! The label and annotations with which a pod asks for injection, and the names that the webhook
//! gives an injected pod.

use kube::api::ObjectMeta;

/// Says how the pod is protected: `run`, `sidecar` or `client`, in any letter case.
pub const INJECT_LABEL: &str = "dlock.dev/inject";
/// Names the `DistributedLock`, in any letter case.
pub const LOCK_ANNOTATION: &str = "dlock.dev/lock";
/// Names the application's container, in any letter case.
pub const CONTAINER_ANNOTATION: &str = "dlock.dev/container";
/// Gives extra flags for `dlock run` or `dlock sidecar`.
pub const ARGS_ANNOTATION: &str = "dlock.dev/args";
/// Gives the port on which `dlock run` answers the kubelet's HTTP probes.
pub const PROBE_PORT_ANNOTATION: &str = "dlock.dev/probe-port";
/// The start of the path of such a probe, which is followed by `readiness` or `liveness`.
pub const PROBE_PATH: &str = "/dlock/";

/// The value of an annotation without the space around it. A blank one counts as missing.
pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    let value = metadata.annotations.as_ref()?.get(key)?.trim();
    (!value.is_empty()).then_some(value)
}
