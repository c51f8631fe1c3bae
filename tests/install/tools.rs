//! Running Helm and other programs to their end.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::Command;

use crate::support::env::repository_path;

pub const HELMS: [&str; 2] = ["helm3", "helm"];

/// Standard output if the command succeeds, and all its output if not.
pub async fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(stdout + &String::from_utf8_lossy(&output.stderr))
    }
}

pub async fn run(program: impl AsRef<OsStr>, args: &[&str]) -> String {
    let outcome = output(Command::new(program).args(args)).await;
    outcome.unwrap_or_else(|error| panic!("{args:?} failed:\n{error}"))
}

pub fn chart() -> PathBuf {
    repository_path("charts/dlock")
}

/// A values file with an image, and `values` merged in.
pub fn values_file(values: &Value) -> NamedTempFile {
    // A merge patch would drop the nulls by which values remove a default.
    let mut all = values.clone();
    if all["image"]["repository"].is_null() {
        all["image"]["repository"] = json!("example.invalid/dlock");
    }
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, all.to_string()).unwrap();
    file
}

pub async fn render(helm: &str, namespace: &str, values: &Value) -> Result<String, String> {
    let values = values_file(values);
    let mut command = Command::new(helm);
    command.args(["template", "dlock", "--namespace", namespace]).arg(chart());
    output(command.arg("--values").arg(values.path())).await
}

pub fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error} in:\n{yaml}"))
}

pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind);
    found.unwrap_or_else(|| panic!("no {kind}"))
}

/// The pod that a workload's controller would make, which is what the webhook sees.
pub fn pod_of(workload: &Value) -> Option<Value> {
    let templates = ["/spec/template", "/spec/jobTemplate/spec/template"];
    let mut pod = templates.iter().find_map(|path| workload.pointer(path))?.clone();
    let own = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "example-"}});
    json_patch::merge(&mut pod, &own);
    Some(pod)
}

/// The entries of a list that may be absent.
pub fn entries(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}
