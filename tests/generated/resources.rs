//! The reference of resources, from their schemas.

use itertools::Itertools;
use serde_json::Value;

use super::{NOTICE, cell};

pub fn page() -> String {
    let mut page = format!("<!-- {NOTICE} -->\n# Resources\n");
    for crd in dlock::api::crds() {
        let (spec, version) = (&crd.spec, &crd.spec.versions[0]);
        let schema = &serde_json::to_value(&version.schema).unwrap()["openAPIV3Schema"];
        let scope = if spec.scope == "Cluster" { "cluster-scoped" } else { "namespaced" };
        let short_names = spec.names.short_names.iter().flatten();
        let short_names = short_names.map(|name| format!(", short name `{name}`")).join("");
        page += &format!(
            "\n## {}\n\n{}\n\n`{}/{}`, {scope}{short_names}. A name has at most 63 characters.\n",
            spec.names.kind,
            text(&schema["description"]),
            spec.group,
            version.name,
        );
        for part in ["spec", "status"] {
            let schema = &schema["properties"][part];
            page += &format!(
                "\n### {} {part}\n\n{}\n\n| field | type | default | meaning |\n|---|---|---|---|\n{}",
                spec.names.kind,
                text(&schema["description"]),
                rows("", schema, part == "spec"),
            );
        }
    }
    page
}

fn rows(prefix: &str, object: &Value, is_input: bool) -> String {
    let mut table = String::new();
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let required =
            object["required"].as_array().is_some_and(|all| all.contains(&name[..].into()));
        let default = match &field["default"] {
            _ if !is_input => String::new(),
            Value::Null if required => "required".to_owned(),
            Value::Null => String::new(),
            value => format!("`{}`", value.to_string().trim_matches('"')),
        };
        let (type_, meaning) = (type_name(field), cell(text(&field["description"])));
        table += &format!("| `{prefix}{name}` | {type_} | {default} | {meaning} |\n");
        let (inner, brackets) = field.get("items").map_or((field, ""), |items| (items, "[]"));
        if well_known(inner).is_none() {
            table += &rows(&format!("{prefix}{name}{brackets}."), inner, is_input);
        }
    }
    table
}

fn type_name(field: &Value) -> String {
    if let Some(choices) = field["enum"].as_array() {
        return choices.iter().filter_map(Value::as_str).map(|name| format!("`{name}`")).join(", ");
    }
    match field.get("items") {
        Some(items) => format!("list of {}", type_name(items)),
        None => well_known(field).unwrap_or(text(&field["type"])).to_owned(),
    }
}

/// Kubernetes documents these itself.
fn well_known(field: &Value) -> Option<&'static str> {
    let has = |name| field["properties"].get(name).is_some();
    match () {
        () if has("matchLabels") => Some("LabelSelector"),
        () if has("lastTransitionTime") => Some("Condition"),
        () if field["format"] == "date-time" => Some("time"),
        () => None,
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
