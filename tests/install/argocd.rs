//! The Argo CD health checks, on objects whose status the operator wrote.

use std::fs;

use serde_json::{Value, json};

use crate::TIMEOUT;
use crate::support::env::{redis_url, repository_path};
use crate::support::{Cluster, Operator, Store, eventually};
use crate::tools::{objects, run, text};

/// Argo CD runs Lua 5.1, and so does Redis.
async fn health(object: &Value) -> String {
    let config = fs::read_to_string(repository_path("config/argocd/argocd-cm.yaml")).unwrap();
    let key = format!("resource.customizations.health.dlock.dev_{}", text(&object["kind"]));
    let check = text(&objects(&config)[0]["data"][key]).to_owned();
    let script = format!("return (function(obj) {check} end)(cjson.decode(ARGV[1])).status");
    let arguments = ["-u", &redis_url(), "eval", &script, "0", &object.to_string()];
    run("redis-cli", &arguments).await.trim().to_owned()
}

#[tokio::test]
async fn health_follows_the_ready_condition_of_the_current_spec() {
    let operator = Operator::install(&Cluster::shared().await).await;
    let _replica = operator.start().await;
    let backend = operator.backend(Store::Kubernetes).await;
    operator.apply_lock("unheld", json!({})).await;
    operator.apply_lock("broken", json!({"backendRef": {"name": "missing"}})).await;

    for (kind, name, expected) in [
        ("dlock", "unheld", "Healthy"),
        ("dlock", "broken", "Degraded"),
        ("lockbackend", &backend, "Healthy"),
    ] {
        let mut object = eventually(&format!("{name} to be {expected}"), TIMEOUT, async || {
            let printed = operator.namespace().kubectl(&["get", kind, name, "-ojson"], "").await?;
            let object: Value = serde_json::from_str(&printed).unwrap();
            let health = health(&object).await;
            if health == expected { Ok(object) } else { Err(health) }
        })
        .await;
        object["metadata"]["generation"] = json!(99);
        assert_eq!(health(&object).await, "Progressing");
    }
}
