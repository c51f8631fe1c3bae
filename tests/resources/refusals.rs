//! What the API server refuses at apply time, and the defaults that it fills in.

use dlock::api::{DistributedLock, DistributedLockSpec, HoldFor, KeyScope, LockBackend};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use serde_json::{Value, from_value, json};

use crate::support::{Cluster, install_crds, unique};

struct Objects {
    api: Api<DynamicObject>,
    resource: ApiResource,
}

impl Objects {
    async fn of<K: Resource<DynamicType = ()>>(namespaced: bool) -> Self {
        let cluster = Cluster::shared().await;
        install_crds(&cluster).await;
        let resource = ApiResource::erase::<K>(&());
        let api = if namespaced {
            let namespace = cluster.namespace("refusals").await;
            Api::namespaced_with(cluster.client(), namespace.name(), &resource)
        } else {
            Api::all_with(cluster.client(), &resource)
        };
        Self { api, resource }
    }

    /// What the API server would store.
    async fn dry_run(&self, name: &str, fields: Value) -> kube::Result<Value> {
        let params = PostParams { dry_run: true, ..Default::default() };
        let object = DynamicObject::new(name, &self.resource).data(fields);
        Ok(self.api.create(&params, &object).await?.data["spec"].take())
    }

    async fn refuses(&self, spec: &Value, field: &str) {
        let outcome = self.dry_run("refused", json!({"spec": spec})).await;
        assert_names(outcome, &format!("spec.{field}"), spec);
    }

    async fn edit(&self, before: &Value, change: &Value) -> kube::Result<DynamicObject> {
        let name = unique("edited");
        let object = DynamicObject::new(&name, &self.resource).data(json!({"spec": before}));
        self.api.create(&PostParams::default(), &object).await.unwrap();
        self.api.patch(&name, &PatchParams::default(), &Patch::Merge(json!({"spec": change}))).await
    }
}

fn assert_names<T>(outcome: kube::Result<T>, field: &str, input: &Value) {
    let Err(kube::Error::Api(status)) = outcome else { panic!("{input} was not refused") };
    assert_eq!(status.code, 422, "{input}: {}", status.message);
    assert!(status.message.contains(field), "{input}: {}", status.message);
}

#[tokio::test]
async fn a_bad_lock_is_refused_with_the_name_of_the_field() {
    let locks = Objects::of::<DistributedLock>(true).await;
    let pods = json!({"matchLabels": {"app": "web"}});
    let no_values = json!({"matchExpressions": [{"key": "app", "operator": "In"}]});
    for (spec, field) in [
        (json!({"leaseDuration": "999ms"}), "leaseDuration"),
        (json!({"leaseDuration": "15"}), "leaseDuration"),
        (json!({"leaseDuration": 15}), "leaseDuration"),
        (json!({"leaseDuration": "-15s"}), "leaseDuration"),
        (json!({"leaseDuration": "61m"}), "leaseDuration"),
        (json!({"leaseDuration": "99999999999999999999h"}), "leaseDuration"),
        (json!({"permits": 0}), "permits"),
        (json!({"permits": 1_u64 << 32}), "permits"),
        (json!({"key": ""}), "key"),
        (json!({"key": "a\u{1f}b"}), "key"),
        (json!({"key": "锁".repeat(200)}), "key"),
        (json!({"backendRef": {}}), "backendRef.name"),
        (json!({"podSelector": {}}), "podSelector"),
        (json!({"podSelector": {"matchLabels": {}}}), "podSelector"),
        (json!({"podSelector": no_values}), "podSelector"),
        (json!({"podSelector": pods, "holder": "a", "holdFor": "1m"}), "podSelector"),
        (json!({"shards": 2}), "shards"),
        (json!({"shards": 2, "holder": "a", "holdFor": "1m"}), "shards"),
        (json!({"shards": 2, "podSelector": pods, "permits": 2}), "shards"),
        (json!({"shards": 0, "podSelector": pods}), "shards"),
        (json!({"shards": 1025, "podSelector": pods}), "shards"),
        (json!({"preemptAfter": "999ms"}), "preemptAfter"),
        (json!({"preemptAfter": "61m"}), "preemptAfter"),
        (json!({"preemptAfter": "soon"}), "preemptAfter"),
        (json!({"preemptAfter": "1m", "shards": 2, "podSelector": pods}), "preemptAfter"),
        (json!({"holder": "", "holdFor": "1m"}), "holder"),
        (json!({"holder": "a"}), "holdFor"),
        (json!({"holdFor": "1m"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "0d"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "1h1d"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "1.5d"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "100000d"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "1w"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "999ms"}), "holdFor"),
        (json!({"holder": "a", "holdFor": "0s"}), "holdFor"),
        (json!({"mode": "Shared"}), "mode"),
        (json!({"holder": "a", "holdFor": "1m", "mode": "Both"}), "mode"),
        (json!({"serviceAccountNames": []}), "serviceAccountNames"),
    ] {
        locks.refuses(&spec, field).await;
    }
    assert_names(locks.dry_run(&"a".repeat(64), json!({})).await, "metadata.name", &json!("long"));
}

#[tokio::test]
async fn a_lock_gets_its_defaults_and_is_read_as_written() {
    let locks = Objects::of::<DistributedLock>(true).await;
    let bare = locks.dry_run(&"a".repeat(63), json!({})).await.unwrap();
    assert_eq!(bare, json!({"leaseDuration": "15s", "mode": "Exclusive", "permits": 1}));

    let ninety_minutes = HoldFor::Duration(std::time::Duration::from_secs(5400));
    let hours = |hours: u64| HoldFor::Duration(std::time::Duration::from_secs(hours * 3600));
    for (typed, meant) in [
        ("1h30m", ninety_minutes),
        ("1.5h", ninety_minutes),
        ("1d", hours(24)),
        ("2d12h", hours(60)),
        ("99999d", hours(99_999 * 24)),
        ("Forever", HoldFor::Forever),
    ] {
        let spec = json!({"key": "订单/{1} ", "holder": "a b", "holdFor": typed});
        let stored = locks.dry_run("typed", json!({"spec": spec})).await.unwrap();
        assert_eq!(from_value::<DistributedLockSpec>(stored).unwrap().hold_for, Some(meant));
    }
}

#[tokio::test]
async fn an_immutable_field_cannot_be_changed_added_or_removed() {
    let locks = Objects::of::<DistributedLock>(true).await;
    let bare = json!({});
    let full = json!({"backendRef": {"name": "a"}, "key": "a", "holder": "a", "holdFor": "1h"});
    let for_ever = json!({"holder": "a", "holdFor": "forever"});
    for (before, change, field) in [
        (&full, json!({"backendRef": {"name": "b"}}), "backendRef"),
        (&full, json!({"backendRef": null}), "backendRef"),
        (&bare, json!({"backendRef": {"name": "b"}}), "backendRef"),
        (&full, json!({"key": "b"}), "key"),
        (&full, json!({"key": null}), "key"),
        (&full, json!(null), "key"),
        (&bare, json!({"key": "b"}), "key"),
        (&full, json!({"holder": "b"}), "holder"),
        (&full, json!({"holder": null, "holdFor": null}), "holder"),
        (&bare, json!({"holder": "b", "holdFor": "1h"}), "holder"),
        (&full, json!({"mode": "Shared"}), "mode"),
        (&full, json!({"holdFor": "59m"}), "holdFor"),
        (&for_ever, json!({"holdFor": "100h"}), "holdFor"),
    ] {
        assert_names(locks.edit(before, &change).await, &format!("spec.{field}"), &change);
    }
    for change in [
        json!({"holdFor": "61m"}),
        json!({"holdFor": "forever"}),
        json!({"leaseDuration": "2s", "permits": 3}),
        json!({"preemptAfter": "1h"}),
    ] {
        locks.edit(&full, &change).await.unwrap();
    }
}

#[tokio::test]
async fn a_hold_for_in_days_may_be_extended_and_not_shortened() {
    let locks = Objects::of::<DistributedLock>(true).await;
    for (shorter, longer) in
        [("23h59m", "1d"), ("1d", "24h1ms"), ("9d", "10d"), ("35h", "1d12h"), ("1d", "forever")]
    {
        let [shorter, longer] = [shorter, longer].map(|it| json!({"holder": "a", "holdFor": it}));
        locks.edit(&shorter, &longer).await.unwrap();
        assert_names(locks.edit(&longer, &shorter).await, "not shortened", &shorter);
    }
}

#[tokio::test]
async fn a_bad_backend_is_refused_with_the_name_of_the_field_and_no_password() {
    let backends = Objects::of::<LockBackend>(false).await;
    let with = |change: Value| {
        let mut spec = json!({"url": "redis://:sesame@redis.invalid", "namespaceSelector": {}});
        json_patch::merge(&mut spec, &change);
        spec
    };
    let odd_operator = json!({"matchExpressions": [{"key": "a", "operator": "Like"}]});
    for (change, field) in [
        (json!({"url": null}), "url"),
        (json!({"secretRef": {"name": "a"}}), "url"),
        (json!({"url": null, "secretRef": {}}), "secretRef.name"),
        (json!({"tls": {}}), "tls.secretRef"),
        (json!({"namespaceSelector": null}), "namespaceSelector"),
        (json!({"namespaceSelector": odd_operator}), "namespaceSelector"),
        (json!({"keyScope": "Cluster"}), "keyScope"),
        (json!({"maxLeaseDuration": "0s"}), "maxLeaseDuration"),
        (json!({"compatibility": "Redlock", "keyScope": "Shared"}), "compatibility"),
        (json!({"compatibility": "SetNX"}), "keyScope"),
        (json!({"compatibility": "SetNX", "keyScope": "Shared", "table": "t"}), "table"),
    ] {
        let spec = with(change);
        backends.refuses(&spec, field).await;
        let refusal = backends.dry_run("refused", json!({"spec": spec})).await.unwrap_err();
        assert!(!refusal.to_string().contains("sesame"), "{refusal}");
    }

    let spec = with(json!({"url": null, "secretRef": {"name": "a"}}));
    let stored = backends.dry_run("defaults", json!({"spec": spec})).await.unwrap();
    assert_eq!(stored["maxLeaseDuration"], "30s");
    assert_eq!(stored["keyScope"], json!(KeyScope::Namespace));
    assert_eq!(stored["secretRef"]["key"], "url");
}
