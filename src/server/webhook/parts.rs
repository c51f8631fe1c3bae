//! The containers, volumes and variables that injection adds.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::{Value, json};

use super::settings::InjectionSettings;

pub const BINARY: &str = "/dlock/dlock";
pub const PROBE_SOCKET: &str = "/dlock/probes.sock";
/// Carries the CA into the pod, so that the pod can start before its namespace has a lock.
pub const CA_ANNOTATION: &str = "dlock.dev/ca";
pub const INSTALLER: &str = "dlock-install";
pub const SIDECAR: &str = "dlock-sidecar";

/// The cluster autoscaler does not remove a node while a pod on it has an `emptyDir` that this
/// annotation does not list.
const DISPOSABLE_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const BINARY_VOLUME: &str = "dlock-binary";
const BINARY_DIRECTORY: &str = "/dlock";
const CREDENTIALS_VOLUME: &str = "dlock-credentials";
const CREDENTIALS_DIRECTORY: &str = "/var/run/secrets/dlock.dev";
const DEFAULT_SIDECAR_ADDRESS: &str = "127.0.0.1:4040";
const IMAGE_USER: u32 = 65532;

/// The lifetime of the pod's token. A holder needs a valid token to renew, and the kubelet cannot
/// replace it while the API server is down. The kubelet replaces it after 80% of this time, which
/// leaves almost five hours for an outage.
const TOKEN_SECONDS: u32 = 24 * 60 * 60;

pub fn volumes() -> [Value; 2] {
    let token = json!({"audience": "dlock", "path": "token", "expirationSeconds": TOKEN_SECONDS});
    let ca = field(&format!("metadata.annotations['{CA_ANNOTATION}']"));
    [
        json!({"name": BINARY_VOLUME, "emptyDir": {}}),
        json!({"name": CREDENTIALS_VOLUME, "projected": {"sources": [
            {"serviceAccountToken": token},
            {"downwardAPI": {"items": [{"path": "ca.crt", "fieldRef": ca}]}},
        ]}}),
    ]
}

/// Adds the binary's volume to those that may be lost in an eviction.
pub fn allow_eviction(annotations: &mut Value) {
    let listed = annotations[DISPOSABLE_ANNOTATION].as_str().unwrap_or_default().split(',');
    let others = listed.filter(|name| !["", BINARY_VOLUME].contains(name));
    annotations[DISPOSABLE_ANNOTATION] =
        json!(others.chain([BINARY_VOLUME]).collect::<Vec<_>>().join(","));
}

pub fn mounts() -> [Value; 2] {
    [
        binary_mount(),
        json!({"name": CREDENTIALS_VOLUME, "mountPath": CREDENTIALS_DIRECTORY, "readOnly": true}),
    ]
}

pub fn variables(settings: &InjectionSettings, lock: Option<&str>) -> Vec<Value> {
    let from = |name, path| json!({"name": name, "valueFrom": {"fieldRef": field(path)}});
    let mut variables = vec![
        json!({"name": "DLOCK_SERVER", "value": settings.server_url}),
        json!({"name": "DLOCK_TOKEN_FILE", "value": format!("{CREDENTIALS_DIRECTORY}/token")}),
        json!({"name": "DLOCK_CA_FILE", "value": format!("{CREDENTIALS_DIRECTORY}/ca.crt")}),
        from("DLOCK_NAMESPACE", "metadata.namespace"),
        from("DLOCK_POD_NAME", "metadata.name"),
        from("DLOCK_POD_IP", "status.podIP"),
    ];
    variables.extend(lock.map(|lock| json!({"name": "DLOCK_LOCK", "value": lock})));
    variables
}

/// The init container that copies the binary to where the others can run it.
pub fn installer(settings: &InjectionSettings, pod: &PodSpec, size: &Value) -> Value {
    let arguments = ["install", BINARY_DIRECTORY].map(String::from);
    let mut container = container(INSTALLER, &arguments, settings, pod, size);
    container["volumeMounts"] = json!([binary_mount()]);
    // Copy the application's resources, which pass any `LimitRange` that the pod passes. An init
    // container of that size adds nothing to the pod's total.
    let application = json!(pod.containers.first().map(|first| &first.resources));
    for name in ["cpu", "memory"] {
        let Some(request) = application["requests"].get(name).or(application["limits"].get(name))
        else {
            continue;
        };
        container["resources"]["requests"][name] = request.clone();
        json_patch::merge(
            &mut container["resources"]["limits"],
            &json!({name: application["limits"][name]}),
        );
    }
    container
}

/// A native sidecar, which Kubernetes stops after the application, so Jobs finish.
pub fn sidecar(
    arguments: &[String],
    settings: &InjectionSettings,
    pod: &PodSpec,
    size: &Value,
) -> Value {
    let mut container = container(SIDECAR, arguments, settings, pod, size);
    container["restartPolicy"] = json!("Always");
    container["env"] = json!(variables(settings, None));
    container["volumeMounts"] = json!(mounts());
    // The application starts only once the sidecar listens.
    let address = listen_address(arguments).unwrap_or(DEFAULT_SIDECAR_ADDRESS);
    container["startupProbe"] = json!({
        "exec": {"command": [BINARY, "probe", format!("--tcp={address}")]},
        "periodSeconds": 1,
        "timeoutSeconds": 5,
        "failureThreshold": 60,
    });
    // The pod is not ready until it has reached its lock. The answer never changes after that, so
    // the long timeout only keeps a busy node from making the pod unready.
    container["readinessProbe"] = json!({
        "exec": {"command": [BINARY, "probe", format!("--socket={PROBE_SOCKET}"), "readiness"]},
        "timeoutSeconds": 30,
    });
    container
}

fn listen_address(arguments: &[String]) -> Option<&str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.as_str() {
        "--listen" => arguments.get(index + 1).map(String::as_str),
        other => other.strip_prefix("--listen="),
    })
}

fn container(
    name: &str,
    arguments: &[String],
    settings: &InjectionSettings,
    pod: &PodSpec,
    size: &Value,
) -> Value {
    let mut security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
    });
    // Some clusters demand a seccomp profile and some refuse one, so set one only if the
    // application has one.
    let has_profile = |container: &Container| {
        container.security_context.as_ref().is_some_and(|context| context.seccomp_profile.is_some())
    };
    if pod.containers.iter().any(has_profile) {
        security["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    // Set a user only if the pod would run as root. Any other user will do, and some clusters
    // insist on choosing it.
    if pod.security_context.as_ref().and_then(|context| context.run_as_user) == Some(0) {
        security["runAsUser"] = json!(IMAGE_USER);
    }
    json!({
        "name": name,
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "args": arguments,
        // A `ResourceQuota` can demand both requests and limits, and they must be equal for a
        // Guaranteed pod to keep its QoS class.
        "resources": {"requests": size, "limits": size},
        "securityContext": security,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })
}

/// The mount is writable, because `dlock run` and the sidecar keep their probe socket there.
fn binary_mount() -> Value {
    json!({"name": BINARY_VOLUME, "mountPath": BINARY_DIRECTORY})
}

fn field(path: &str) -> Value {
    json!({"apiVersion": "v1", "fieldPath": path})
}
