//! The operator's own certificates, and the user's.

use std::fs;

use dlock::Client;
use http::Method;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use serde_json::json;

use crate::site::{Caller, PATIENCE, Site, own_bundle};
use crate::support::{Cluster, Operator, TestCa, eventually};

async fn published_bundle(operator: &Operator) -> Option<String> {
    operator
        .namespace()
        .api::<ConfigMap>()
        .get_opt("dlock-ca")
        .await
        .unwrap()?
        .data?
        .remove("ca.crt")
}

async fn connects(api: &Caller, bundle: &str) -> bool {
    api.trusting(bundle).try_send(Method::GET, "/openapi.json", Vec::new()).await.is_ok()
}

#[tokio::test]
async fn replicas_that_start_together_share_one_authority_and_publish_it() {
    let cluster = Cluster::shared().await;
    let operator = Operator::install(&cluster).await;
    let name = format!("dlock.{}", operator.namespace().name());
    let flags = ["--webhook-configuration", &name];
    let (first, second) =
        tokio::join!(operator.start_with(None, &flags), operator.start_with(None, &flags));
    let site = Site::around(cluster, operator, first).await;
    let bundle = own_bundle(&site.operator).await;
    assert!(connects(&site.caller, &bundle).await);
    assert!(connects(&site.caller.through(&second), &bundle).await);

    site.lock("jobs", json!({})).await;
    let published =
        eventually("the ConfigMap", PATIENCE, async || published_bundle(&site.operator).await);
    assert_eq!(published.await, bundle);

    // With no rules, this webhook is never called.
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [{
            "name": "inject.dlock.dev", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"url": site.replica.url()},
        }],
    });
    let configurations = Api::<MutatingWebhookConfiguration>::all(site.cluster.client());
    for verb in ["create", "replace"] {
        site.cluster.kubectl(&[verb, "-f", "-"], &configuration.to_string()).await.unwrap();
        let set = eventually("the caBundle", PATIENCE, async || {
            configurations.get(&name).await.unwrap().webhooks?.remove(0).client_config.ca_bundle
        });
        assert_eq!(set.await.0, bundle.as_bytes());
    }
    configurations.delete(&name, &Default::default()).await.unwrap();

    let secrets = site.namespace().api::<Secret>();
    secrets.delete("dlock-tls", &Default::default()).await.unwrap();
    eventually("the Secret to return", PATIENCE, async || secrets.get("dlock-tls").await).await;
    assert_eq!(own_bundle(&site.operator).await, bundle);
}

#[tokio::test]
async fn rotation_drops_no_client_that_follows_the_config_map() {
    let site = Site::start_with(&["--tls-lifetime=32s"]).await;
    let first_authority = own_bundle(&site.operator).await;
    let first_authority = first_authority.split_inclusive("END CERTIFICATE-----\n").next().unwrap();
    site.lock("jobs", json!({})).await;
    let config = site.remote_config(&site.replica.url()).await;
    let ca_file = config.ca_file.clone().unwrap();
    let guard = Client::remote(config).unwrap().lock("jobs").acquire().await.unwrap();
    let mut bundle =
        eventually("the ConfigMap", PATIENCE, async || published_bundle(&site.operator).await)
            .await;
    while bundle.contains(first_authority) {
        // This plays the kubelet, whose copy is always a little behind.
        fs::write(&ca_file, &bundle).unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        assert!(connects(&site.caller, &bundle).await);
        bundle = published_bundle(&site.operator).await.unwrap();
    }
    assert!(!connects(&site.caller, first_authority).await);
    assert!(guard.is_held());
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_users_secret_is_awaited_served_and_followed() {
    let cluster = Cluster::shared().await;
    let operator = Operator::install(&cluster).await;
    let replica = operator.launch(None, &["--tls-from-secret=mine"]).await;
    replica.wait_for_output("Secret mine: it does not exist", PATIENCE).await;
    let read = |path: &std::path::Path| fs::read_to_string(path).unwrap();
    let store = async |ca: &TestCa, key_of: &TestCa| {
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"},
            "stringData": {
                "tls.crt": read(&ca.server.cert_file).replace('\n', "\r\n"),
                "tls.key": read(&key_of.server.key_file),
                "ca.crt": read(&ca.ca_file) + &read(&key_of.server.key_file),
            },
        });
        operator.namespace().kubectl(&["apply", "-f", "-"], &secret.to_string()).await.unwrap();
    };
    let (old, new) = (TestCa::generate(), TestCa::generate());
    let (old_bundle, new_bundle) = (read(&old.ca_file), read(&new.ca_file));
    store(&old, &old).await;
    replica.wait_ready().await;
    let api = Caller::new(&operator, &replica, &old_bundle).await;
    operator.apply_lock("jobs", json!({})).await;
    api.wait_until_served("jobs").await;

    store(&new, &old).await;
    replica.wait_for_output("do not make a pair", PATIENCE).await;
    assert!(connects(&api, &old_bundle).await);

    store(&new, &new).await;
    eventually("the new certificate", PATIENCE, async || connects(&api, &new_bundle).await).await;
    let is_published = async || published_bundle(&operator).await.as_ref() == Some(&new_bundle);
    eventually("the new bundle, without the key", PATIENCE, is_published).await;
    // The connection that was open all along still works.
    api.put("jobs/claims/one").await.held();
}
