//! Install, upgrade and uninstall.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::TIMEOUT;
use crate::release::{Release, lock};
use crate::support::env::repository_path;
use crate::support::{Cluster, eventually};
use crate::tools::{chart, objects, run};

#[tokio::test]
async fn helm_3_installs_upgrades_and_uninstalls() {
    live_through_a_release("helm3").await;
}

#[tokio::test]
async fn helm_4_installs_upgrades_and_uninstalls() {
    live_through_a_release("helm").await;
}

async fn field(cluster: &Cluster, object: &str, path: &str) -> String {
    let output = format!("--output=jsonpath={{{path}}}");
    cluster.kubectl(&["get", object, &output], "").await.unwrap()
}

fn values(max_lease: &str) -> Value {
    let backend =
        json!({"url": "kubernetes", "namespaceSelector": {}, "maxLeaseDuration": max_lease});
    json!({
        "backends": {"leases": backend},
        "networkPolicy": {"enabled": true, "metricsFrom": [{"podSelector": {}}]},
        "dashboard": {"enabled": true},
    })
}

/// Stands for a version of the chart with another CRD.
async fn chart_without_columns() -> TempDir {
    let copy = TempDir::new().unwrap();
    run("cp", &["-rT", chart().to_str().unwrap(), copy.path().to_str().unwrap()]).await;
    let path = copy.path().join("files/crds/distributedlocks.yaml");
    let mut crd = objects(&fs::read_to_string(&path).unwrap()).remove(0);
    json_patch::merge(&mut crd["spec"]["versions"][0], &json!({"additionalPrinterColumns": null}));
    fs::write(path, crd.to_string()).unwrap();
    copy
}

async fn live_through_a_release(helm: &'static str) {
    let release = Release::install(helm, values("1m")).await;
    let cluster = &release.cluster;
    let operator = release.start_operator().await;
    let team = cluster.namespace("team").await;
    let spec = json!({"backendRef": {"name": "leases"}, "holder": "me", "holdFor": "1h"});
    lock(&team, "deploy", spec, "Acquired").await;

    let crd = "crd/distributedlocks.dlock.dev";
    let webhook = format!("mutatingwebhookconfiguration/dlock.{}", release.namespace.name());
    let ca_bundle = async || field(cluster, &webhook, ".webhooks[0].clientConfig.caBundle").await;
    eventually("a caBundle", TIMEOUT, async || !ca_bundle().await.is_empty()).await;
    drop(operator);
    let backend_uid = async || field(cluster, "lockbackend/leases", ".metadata.uid").await;
    let before = (ca_bundle().await, backend_uid().await);
    let max_lease = async || field(cluster, "lockbackend/leases", ".spec.maxLeaseDuration").await;
    let columns = async || field(cluster, crd, ".spec.versions[0].additionalPrinterColumns").await;

    let other = chart_without_columns().await;
    let first_upgrade = release.try_apply("upgrade", other.path(), values("5m")).await;
    if helm == "helm3" {
        assert!(first_upgrade.unwrap_err().contains("backends.leases: Helm 3 cannot"));
        release.try_apply("upgrade", other.path(), values("1m")).await.unwrap();
    } else {
        first_upgrade.unwrap();
        assert_eq!(max_lease().await, "5m");
    }
    assert_eq!(columns().await, "");

    release.apply("upgrade", values("2m")).await;
    assert_eq!((ca_bundle().await, backend_uid().await), before);
    assert_eq!(max_lease().await, "2m");
    assert_ne!(columns().await, "");

    release.uninstall().await;
    let kinds = "deploy,svc,sa,pdb,netpol,cm,role,rolebinding,clusterrole,clusterrolebinding,\
                 mutatingwebhookconfiguration";
    let list = ["get", kinds, "--selector=app.kubernetes.io/instance=dlock", "--output=name"];
    assert_eq!(release.namespace.kubectl(&list, "").await.unwrap(), "");
    team.kubectl(&["delete", "dlock/deploy", "--timeout=1m"], "").await.unwrap();

    release.apply("install", values("2m")).await;
    assert_eq!(backend_uid().await, before.1);
}

#[tokio::test]
async fn kustomize_installs_roles_that_grant_no_more_than_they_must() {
    let cluster = Cluster::private(&[]).await;
    let base = repository_path("config/default");
    let apply = ["apply", "--warnings-as-errors", "--kustomize", base.to_str().unwrap()];
    cluster.kubectl(&apply, "").await.unwrap();
    for role in ["view", "edit"] {
        let label = format!("--selector=rbac.authorization.k8s.io/aggregate-to-{role}=true");
        let roles = cluster.kubectl(&["get", "clusterroles", &label], "").await.unwrap();
        let name = format!("dlock.dlock-system:{role}");
        assert!(roles.contains(&name));
        let bind = ["create", "clusterrolebinding", role, "--clusterrole", &name, "--user", role];
        cluster.kubectl(&bind, "").await.unwrap();
    }

    let operator = "system:serviceaccount:dlock-system:dlock";
    for (user, question, allowed) in [
        ("view", "list distributedlocks.dlock.dev", true),
        ("view", "create distributedlocks.dlock.dev", false),
        ("edit", "create distributedlocks.dlock.dev", true),
        ("edit", "patch distributedlocks.dlock.dev --subresource=status", false),
        ("edit", "create lockbackends.dlock.dev", false),
        (operator, "get secrets --namespace=dlock-system", true),
        (operator, "update secrets/database --namespace=dlock-system", false),
        (operator, "get secrets", false),
        (operator, "create pods", false),
        (operator, "patch mutatingwebhookconfigurations/other", false),
    ] {
        let question = format!("auth can-i --as={user} {question}");
        let words: Vec<_> = question.split(' ').collect();
        let answers = async || cluster.kubectl(&words, "").await.is_ok() == allowed;
        eventually(&question, TIMEOUT, answers).await;
    }
}
