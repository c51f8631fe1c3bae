//! Every YAML example of the manual is accepted by whatever it is meant for.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::inject::wait_for_webhook;
use crate::release::Release;
use crate::support::Namespace;
use crate::support::env::repository_path;
use crate::tools::{objects, pod_of, render};

/// The first line of an example that is for Helm.
const VALUES_HEADING: &str = "# values.yaml";

#[tokio::test]
async fn the_manual_s_examples_are_accepted() {
    let release = Release::install("helm", json!({})).await;
    let _operator = release.start_operator().await;
    let team = release.cluster.namespace("manual").await;
    wait_for_webhook(&team).await;

    let (mut checked, mut faults) = (0, Vec::new());
    for page in pages() {
        for example in examples(&fs::read_to_string(&page).unwrap()) {
            checked += 1;
            if let Err(fault) = check(&team, &example).await {
                faults.push(format!("{}: {fault}\n{example}", page.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    assert!(checked >= 5, "found only {checked} examples");
}

fn pages() -> Vec<PathBuf> {
    let entries = ["", "docs", "docs/backends"]
        .into_iter()
        .flat_map(|path| repository_path(path).read_dir().unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// YAML blocks, and here-documents that go to kubectl.
fn examples(markdown: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut lines = markdown.lines();
    while let Some(line) = lines.next() {
        let end = match line.split_once("<<") {
            Some((command, word)) if command.contains("kubectl") => word.trim_matches(['\'', ' ']),
            None if line.trim() == "```yaml" => "```",
            _ => continue,
        };
        let body: Vec<_> = lines.by_ref().take_while(|line| line.trim() != end).collect();
        found.push(body.join("\n"));
    }
    found
}

async fn check(team: &Namespace, example: &str) -> Result<(), String> {
    for object in objects(example) {
        if example.starts_with(VALUES_HEADING) {
            render("helm", "dlock-system", &object).await?;
        } else if object["kind"].is_null() {
            admit(team, pod_around(object)).await?;
        } else if object["kind"] != "Kustomization" {
            if let Some(pod) = pod_of(&object) {
                admit(team, pod).await?;
            }
            admit(team, object).await?;
        }
    }
    Ok(())
}

/// An example with no kind is a volume, or else a part of a pod's spec.
fn pod_around(part: Value) -> Value {
    let part = if part["name"].is_string() { json!({"volumes": [part]}) } else { part };
    let mut spec = json!({"containers": [{"name": "app"}]});
    json_patch::merge(&mut spec, &part);
    spec["containers"][0]["image"] = json!("app");
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "example"}, "spec": spec})
}

async fn admit(team: &Namespace, mut object: Value) -> Result<(), String> {
    if let Some(namespace) = object.pointer_mut("/metadata/namespace") {
        *namespace = json!(team.name());
    }
    // The test server lacks the admission plugin that fills this in.
    if object["kind"] == "Pod" {
        object["spec"]["serviceAccountName"] = json!("default");
    }
    let create = ["create", "--dry-run=server", "--validate=strict", "-f", "-"];
    team.kubectl(&create, &object.to_string()).await.map(drop)
}
