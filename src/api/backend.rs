//! The `LockBackend` resource. Its doc comments are the schema's descriptions.
#![allow(clippy::duplicated_attributes, reason = "printer columns share their types")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use kube::core::Duration as GoDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rules;
pub use crate::store::Compatibility;
use crate::store::DEFAULT_MAX_LEASE;

/// Where the storage is, and who may use it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "dlock.dev",
    version = "v1alpha1",
    kind = "LockBackend",
    status = "LockBackendStatus",
    derive = "PartialEq",
    doc = "Storage for locks: PostgreSQL, MySQL, Redis, ZooKeeper or Kubernetes Leases.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Server", type_ = "string", json_path = ".status.serverVersion"),
    printcolumn(name = "Paused until", type_ = "string", json_path = ".status.pausedUntil"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct LockBackendSpec {
    /// `postgres://`, `mysql://`, `redis://`, `rediss://`, `redis+sentinel://`, `redis+cluster://`, `zk://h1,h2/root` or `kubernetes`. A URL with a password belongs in `secretRef`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,

    /// A Secret in the operator's namespace that holds the URL. A change to it drops no lock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<UrlSecretRef>,

    /// Turns TLS on, with these certificates in place of the system's roots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<BackendTls>,

    /// The namespaces whose locks may use this backend; `{}` is all of them.
    #[schemars(extend("x-kubernetes-validations" = [rules::selector("namespaceSelector")]))]
    pub namespace_selector: LabelSelector,

    /// With `Namespace`, keys are `<namespace>/<key>`. `Shared` uses them as written.
    #[serde(default)]
    pub key_scope: KeyScope,

    /// The longest lease, which is also how long new grants pause after the backend may have lost writes. It is kept in the backend, and binds every client. On Redis it is at most `30s`.
    #[serde(default = "default_max_lease")]
    #[schemars(extend("maxLength" = 32))]
    #[schemars(extend("x-kubernetes-validations" = [rules::lease("maxLeaseDuration")]))]
    pub max_lease_duration: GoDuration,

    /// Also excludes programs that lock this other way. It needs `keyScope: Shared`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compatibility: Option<Compatibility>,

    /// The table of those programs, for `LockTable` and `ShedLock`. Where its times have no zone, add theirs: `lock?zone=UTC`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub table: Option<String>,
}

fn default_max_lease() -> GoDuration {
    DEFAULT_MAX_LEASE.into()
}

fn spec_rules() -> Vec<Value> {
    vec![
        rules::about("url", "has(self.url) != has(self.secretRef)", "or secretRef: give just one"),
        rules::about(
            "keyScope",
            "!has(self.compatibility) || self.keyScope == 'Shared'",
            "must be Shared with compatibility, because other programs know no namespaces",
        ),
        rules::about(
            "table",
            "!has(self.table) \
             || has(self.compatibility) && self.compatibility in ['LockTable', 'ShedLock']",
            "needs compatibility LockTable or ShedLock",
        ),
    ]
}

/// One value of a Secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UrlSecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The key whose value is the URL.
    #[serde(default = "default_url_key")]
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}

fn default_url_key() -> String {
    "url".to_owned()
}

/// A backend's certificates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackendTls {
    /// A Secret in the operator's namespace with `ca.crt`, and optionally `tls.crt` and `tls.key`.
    pub secret_ref: SecretRef,
}

/// Names a Secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// Whether namespaces share keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "a structural schema cannot describe each value")]
pub enum KeyScope {
    #[default]
    Namespace,
    Shared,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LockBackendStatus {
    /// Whether the server answers, and accepts the operator.
    #[serde(default)]
    pub reachable: bool,
    /// The server's product and version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_version: Option<String>,
    /// No new grant is made until then: the backend may have lost writes, or was moved to other storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_until: Option<Time>,
    /// What an administrator should know, such as a set-up that hides a deposed primary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The `metadata.generation` that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`: the spec is usable and the backend answers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
