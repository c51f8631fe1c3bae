//! The `DistributedLock` resource. Its doc comments are the schema's descriptions.
#![allow(clippy::duplicated_attributes, reason = "printer columns share their types")]

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use kube::core::Duration as GoDuration;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rules;
use crate::lock::{self, MAX_HOLDER_BYTES, MAX_NAME_BYTES};

/// Leaves room for a namespace of 63 characters, and its slash.
const MAX_KEY_BYTES: usize = MAX_NAME_BYTES - 64;
/// The most shards of one lock.
pub const MAX_SHARDS: u32 = 1024;

/// What is locked, and who takes it. With neither `podSelector` nor `holder`, programs claim it through the operator's API.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "dlock.dev",
    version = "v1alpha1",
    kind = "DistributedLock",
    namespaced,
    shortname = "dlock",
    shortname = "dlocks",
    status = "DistributedLockStatus",
    derive = "PartialEq",
    doc = "A lock, a semaphore, or an election among pods.",
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Holder", type_ = "string", json_path = ".status.holders[0].name"),
    printcolumn(name = "Token", type_ = "integer", json_path = ".status.holders[0].fencingToken"),
    printcolumn(name = "Waiters", type_ = "integer", json_path = ".status.waiters"),
    printcolumn(name = "Backend", type_ = "string", json_path = ".status.backend"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Position",
        type_ = "integer",
        json_path = ".status.position",
        priority = 1
    ),
    printcolumn(name = "Key", type_ = "string", json_path = ".status.key", priority = 1),
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = ".status.holders[0].cluster",
        priority = 1
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}, "x-kubernetes-validations" = spec_rules()))]
pub struct DistributedLockSpec {
    /// The LockBackend that keeps the lock. Without it, Kubernetes Leases do. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend_ref: Option<BackendRef>,

    /// Objects with the same backend and key are the same lock. By default it is the object's name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_KEY_BYTES))]
    #[schemars(extend("x-kubernetes-validations" = [rules::text("key", MAX_KEY_BYTES)]))]
    pub key: Option<String>,

    /// How long a holder keeps the lock after its last renewal: at least `1s`, and at most the backend's limit. An edit never shortens a lease already promised.
    #[serde(default = "default_lease")]
    #[schemars(extend("maxLength" = 32))]
    #[schemars(extend("x-kubernetes-validations" = [rules::lease("leaseDuration")]))]
    pub lease_duration: GoDuration,

    /// How many may hold at once. Above 1, the lock is a semaphore.
    #[serde(default = "one")]
    #[schemars(with = "i32", range(min = 1, max = i32::MAX))]
    pub permits: u32,

    /// Elects the holder among these pods. It must not be empty, and excludes `holder`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = pod_selector_rules()))]
    pub pod_selector: Option<LabelSelector>,

    /// Once a candidate or a claim has waited this long with a higher priority than a holder, that holder is asked to stop. From `1s` to `1h`. Without it, a healthy holder keeps the lock. A `holder` lock may preempt others, and is never preempted. It excludes `shards`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxLength" = 32))]
    #[schemars(extend("x-kubernetes-validations" = [rules::lease("preemptAfter")]))]
    pub preempt_after: Option<GoDuration>,

    /// With `podSelector`: makes this many exclusive locks, from 1 to 1024, and spreads them evenly over the pods. Each is the key with its number, from 0, as the tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = MAX_SHARDS))]
    pub shards: Option<u32>,

    /// Takes the lock under this name, once. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_HOLDER_BYTES))]
    #[schemars(extend("x-kubernetes-validations" = [rules::text("holder", MAX_HOLDER_BYTES)]))]
    pub holder: Option<String>,

    /// Required with `holder`: the lock is released this long after the grant, such as `30m` or `1d12h`, or never, with `forever`. It may be extended, but not shortened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_for: Option<HoldFor>,

    /// With `holder`: `Shared` holds beside other shared holders. Immutable.
    #[serde(default)]
    pub mode: LockMode,

    /// The ServiceAccounts that may claim through the API. By default, all in the namespace may.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub service_account_names: Option<Vec<String>>,
}

impl Default for DistributedLockSpec {
    fn default() -> Self {
        Self {
            backend_ref: None,
            key: None,
            lease_duration: default_lease(),
            permits: one(),
            pod_selector: None,
            preempt_after: None,
            shards: None,
            holder: None,
            hold_for: None,
            mode: LockMode::default(),
            service_account_names: None,
        }
    }
}

impl DistributedLock {
    /// The lock's key, without the namespace that the backend may put in front.
    pub fn key(&self) -> &str {
        self.spec.key.as_ref().or(self.metadata.name.as_ref()).map_or("", String::as_str)
    }

    /// The lock's key as the backend has it. Until the operator reports that in the status, the
    /// namespace is assumed to be in front.
    pub fn backend_key(&self) -> String {
        let reported = self.status.as_ref().and_then(|status| status.key.clone());
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        reported.unwrap_or_else(|| format!("{namespace}/{}", self.key()))
    }

    /// The name of the lock's LockBackend, if it has one.
    pub fn backend(&self) -> Option<&str> {
        self.spec.backend_ref.as_ref().map(|backend| backend.name.as_str())
    }

    /// Whether `key` is this lock's key, with or without the namespace in front.
    pub fn has_key(&self, key: &str) -> bool {
        self.key() == key || self.backend_key() == key
    }
}

impl DistributedLockSpec {
    /// The lease of a new claim.
    pub fn lease(&self) -> Duration {
        self.lease_duration.into()
    }
}

fn default_lease() -> GoDuration {
    Duration::from_secs(15).into()
}

fn one() -> u32 {
    1
}

fn spec_rules() -> Vec<Value> {
    vec![
        rules::about(
            "podSelector",
            "!has(self.podSelector) || !has(self.holder)",
            "and holder exclude each other: remove one",
        ),
        rules::about(
            "holdFor",
            "!has(self.holder) || has(self.holdFor)",
            "is required with holder: give a duration such as 30m, or forever",
        ),
        rules::about("holdFor", "has(self.holder) || !has(self.holdFor)", "needs holder"),
        rules::about(
            "mode",
            "has(self.holder) || !has(self.mode) || self.mode == 'Exclusive'",
            "Shared needs holder; a claim through the API gives its own mode",
        ),
        rules::about(
            "shards",
            "!has(self.shards) || !has(self.holder)",
            "and holder exclude each other: remove one",
        ),
        rules::about("shards", "!has(self.shards) || has(self.podSelector)", "needs podSelector"),
        rules::about(
            "shards",
            "!has(self.shards) || !has(self.permits) || self.permits == 1",
            "and permits above 1 exclude each other: each shard has one holder",
        ),
        rules::about(
            "preemptAfter",
            "!has(self.preemptAfter) || !has(self.shards)",
            "and shards exclude each other: shards are spread evenly, and not by priority",
        ),
        rules::immutable("backendRef"),
        rules::immutable("key"),
        rules::immutable("holder"),
        rules::immutable("mode"),
    ]
}

fn pod_selector_rules() -> [Value; 2] {
    let not_empty = "has(self.matchLabels) && size(self.matchLabels) > 0 \
                     || has(self.matchExpressions) && size(self.matchExpressions) > 0";
    [rules::rule(not_empty, "podSelector must not be empty"), rules::selector("podSelector")]
}

/// Names a LockBackend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackendRef {
    /// The LockBackend's name.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
}

/// Whom a holder tolerates beside itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "a structural schema cannot describe each value")]
pub enum LockMode {
    #[default]
    Exclusive,
    Shared,
}

impl From<LockMode> for lock::ClaimMode {
    fn from(mode: LockMode) -> Self {
        match mode {
            LockMode::Exclusive => Self::Exclusive,
            LockMode::Shared => Self::Shared,
        }
    }
}

impl From<lock::ClaimMode> for LockMode {
    fn from(mode: lock::ClaimMode) -> Self {
        match mode {
            lock::ClaimMode::Exclusive => Self::Exclusive,
            lock::ClaimMode::Shared => Self::Shared,
        }
    }
}

/// How long after its grant a `holder` lock is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HoldFor {
    /// After this long.
    Duration(Duration),
    /// Only when the object is deleted.
    Forever,
}

impl TryFrom<String> for HoldFor {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("forever") {
            return Ok(Self::Forever);
        }
        // Go's durations have no days, so those are read apart from the rest.
        let (days, rest) = text.split_once('d').unwrap_or(("0", &text));
        let days: u32 = days.parse().map_err(|error| format!("holdFor: days: {error}"))?;
        let rest: GoDuration = rest.parse().map_err(|error| format!("holdFor: {error}"))?;
        let duration = (Duration::from_secs(86_400) * days).checked_add(rest.into());
        duration.map(Self::Duration).ok_or_else(|| "holdFor: the duration is too large".to_owned())
    }
}

impl From<HoldFor> for String {
    fn from(hold_for: HoldFor) -> Self {
        match hold_for {
            HoldFor::Duration(duration) => GoDuration::from(duration).to_string(),
            HoldFor::Forever => "forever".to_owned(),
        }
    }
}

impl JsonSchema for HoldFor {
    fn schema_name() -> Cow<'static, str> {
        "HoldFor".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let well_formed = rules::rule(
            &format!("self.lowerAscii() == 'forever' || {}", rules::is_duration_with_days()),
            "holdFor must be forever, or a duration of at least 1s, such as 30m, 1h30m or 2d",
        );
        let never_shorter = rules::rule(
            &format!(
                "self.lowerAscii() == 'forever' || oldSelf.lowerAscii() != 'forever' && {} >= {}",
                rules::after_epoch("self"),
                rules::after_epoch("oldSelf"),
            ),
            "holdFor may be extended, but not shortened: to release now, delete the object",
        );
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "x-kubernetes-validations": [well_formed, never_shorter],
        })
    }
}

/// What the operator last saw. Renewals and tagged claims do not change it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DistributedLockStatus {
    /// The reason of the `Acquired` condition, such as `Acquired`, `Waiting` or `Expired`. It is absent in place of `Free`, since tags may be held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// Who holds the lock.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<HolderStatus>,
    /// This object's own fencing token, while `Acquired` is true for its `holder` or its one pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub fencing_token: Option<u64>,
    /// This object's place in the queue, from 1, while its `holder` waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub position: Option<u32>,
    /// With `shards`: how they are spread. The tokens are on the pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<ShardsStatus>,
    /// How many wait for it.
    #[serde(default)]
    #[schemars(with = "i64")]
    pub waiters: u32,
    /// How often it has got a new holder.
    #[serde(default)]
    #[schemars(with = "i64")]
    pub transitions: u64,
    /// The key, as the backend has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The LockBackend's name, or `kubernetes` for the built-in backend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// The `metadata.generation` that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`: the spec is usable and the backend answers. `Acquired`: with `holder` or `podSelector`, this object holds the lock; otherwise, someone does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// How a lock's shards are spread.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShardsStatus {
    /// How many shards the operator serves. It is below `spec.shards` if the namespace's limit on locks has no room for more.
    #[schemars(with = "i64")]
    pub total: usize,
    /// How many of them a pod of this object is marked for.
    #[schemars(with = "i64")]
    pub held: usize,
    /// How many shards each pod is marked for. At most 256 pods are listed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, i64>")]
    pub by_pod: BTreeMap<String, usize>,
}

/// One holder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HolderStatus {
    /// The pod's name, or the name that the holder gave.
    pub name: String,
    /// For an exclusive holder, it is above that of every earlier holder of the key.
    #[schemars(with = "i64")]
    pub fencing_token: u64,
    /// With `permits` above 1, a number from 0 that no other holder has.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub slot: Option<u32>,
    /// When the lock was granted.
    pub since: Time,
    /// Whether it holds alone, or beside other shared holders.
    pub mode: LockMode,
    /// The cluster whose operator made the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

impl From<&lock::HolderInfo> for HolderStatus {
    fn from(holder: &lock::HolderInfo) -> Self {
        Self {
            name: holder.name.clone(),
            fencing_token: holder.token,
            slot: holder.slot,
            since: super::condition::time(holder.since.timestamp()),
            mode: holder.mode.into(),
            cluster: holder.cluster.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn a_fuzzed_hold_for_is_refused_or_read_back() {
        fuzz::texts(&["1h30m", "1.5s", "250ms", "2d12h", "2540400h", "Forever"], |typed| {
            let Ok(hold_for) = HoldFor::try_from(typed.to_owned()) else { return };
            match (hold_for, HoldFor::try_from(String::from(hold_for))) {
                // Seconds are written as a float, which cannot hold years to the nanosecond.
                (HoldFor::Duration(typed), Ok(HoldFor::Duration(read))) => {
                    assert!(typed.abs_diff(read) < Duration::from_millis(1));
                }
                (_, read) => assert_eq!(read, Ok(hold_for)),
            }
        });
    }
}
