//! Hands a container's probes to `dlock run`, which makes them succeed while it waits for the lock.

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Map, Value, json};

use super::parts;
use super::refusal::Refusal;
use crate::api::injection::PROBE_PATH;

/// Time for `dlock probe` to start and to relay the answer.
const RELAY_SECONDS: i32 = 2;

/// Replaces the probes in `target`, and returns the flags that give `dlock run` the originals.
pub fn delegate(
    container: &Container,
    target: &mut Value,
    port: Option<u16>,
) -> Result<Vec<String>, Refusal> {
    let mut originals = Map::new();
    for (kind, probe) in [
        ("startup", &container.startup_probe),
        ("readiness", &container.readiness_probe),
        ("liveness", &container.liveness_probe),
    ] {
        let Some(probe) = probe else { continue };
        // In a copy of an injected pod, this may be the readiness probe that the webhook added,
        // which has no original.
        if is_relay(probe) && kind == "readiness" && container.liveness_probe.is_none() {
            continue;
        }
        if is_relay(probe) {
            return Err(Refusal(format!(
                "the {kind} probe of {:?} is dlock's, and would ask itself for ever: \
                 set it to the application's own",
                container.name
            )));
        }
        originals.insert(kind.to_owned(), json!(resolved(kind, probe, container)?));
        if kind != "startup" {
            target[format!("{kind}Probe")] = json!(relay(kind, probe.clone(), port));
        }
    }
    // Remove the startup probe, which `dlock run` runs itself. The kubelet would count its time
    // limit from the container's start, and not from the grant.
    if let Some(fields) = target.as_object_mut() {
        fields.remove("startupProbe");
        // Add a readiness probe if there is none, so that the pod is unready until it has reached
        // its lock, and while the application starts.
        let period_seconds =
            container.startup_probe.as_ref().and_then(|probe| probe.period_seconds);
        let paced = Probe { period_seconds, ..Probe::default() };
        fields.entry("readinessProbe").or_insert_with(|| json!(relay("readiness", paced, port)));
    }
    // The kubelet expands `$(NAME)` in a command, so each `$` is written as a JSON escape.
    let originals = Value::Object(originals).to_string().replace('$', "\\u0024");
    let mut flags =
        vec![format!("--probes={originals}"), format!("--probe-socket={}", parts::PROBE_SOCKET)];
    let is_http = |probe: &str| target[probe].get("httpGet").is_some();
    let port = port.filter(|_| ["readinessProbe", "livenessProbe"].into_iter().any(is_http));
    flags.extend(port.map(|port| format!("--probe-port={port}")));
    Ok(flags)
}

/// Whether the webhook made this probe. That is so in a copy of an injected pod that was given
/// another command.
fn is_relay(probe: &Probe) -> bool {
    let command = probe.exec.as_ref().and_then(|exec| exec.command.as_ref());
    let path =
        probe.http_get.as_ref().and_then(|http| http.path.as_ref()?.strip_prefix(PROBE_PATH));
    command.is_some_and(|command| command.contains(&socket_flag()))
        || matches!(path, Some("readiness" | "liveness"))
}

fn socket_flag() -> String {
    format!("--socket={}", parts::PROBE_SOCKET)
}

/// Builds a probe that asks `dlock run`, with the period and thresholds of `original`.
///
/// An HTTP probe costs the node far less than an exec probe, so it is used if there is a port. But
/// an exec probe stays an exec probe: anybody can send an HTTP request, and must not be able to run
/// the application's probe command that way.
fn relay(kind: &str, original: Probe, port: Option<u16>) -> Probe {
    let port = port.filter(|_| original.exec.is_none());
    let mut relay = Probe {
        exec: None,
        http_get: None,
        tcp_socket: None,
        grpc: None,
        initial_delay_seconds: None,
        timeout_seconds: Some(original.timeout_seconds.unwrap_or(1).saturating_add(RELAY_SECONDS)),
        ..original
    };
    match port {
        Some(port) => {
            let (path, port) = (Some(format!("{PROBE_PATH}{kind}")), IntOrString::Int(port.into()));
            relay.http_get = Some(HTTPGetAction { path, port, ..HTTPGetAction::default() });
        }
        None => {
            let command = [parts::BINARY, "probe", &socket_flag(), kind].map(String::from);
            relay.exec.get_or_insert_default().command = Some(command.into());
        }
    }
    relay
}

/// Fills in what the kubelet would look up in the container: named ports and variables.
fn resolved(kind: &str, probe: &Probe, container: &Container) -> Result<Probe, Refusal> {
    let mut probe = probe.clone();
    let http_port = probe.http_get.as_mut().map(|http| &mut http.port);
    let tcp_port = probe.tcp_socket.as_mut().map(|tcp| &mut tcp.port);
    for port in http_port.into_iter().chain(tcp_port) {
        let IntOrString::String(name) = port else { continue };
        let mut declared = container.ports.iter().flatten();
        let found = declared.find(|port| port.name.as_ref() == Some(name)).ok_or_else(|| {
            Refusal(format!(
                "the {kind} probe of {:?} uses the port {name:?}: add it to the container's `ports`",
                container.name
            ))
        })?;
        *port = IntOrString::Int(found.container_port);
    }
    for word in probe.exec.iter_mut().flat_map(|exec| exec.command.iter_mut().flatten()) {
        *word = expand(word, container);
    }
    Ok(probe)
}

/// Expands `$(NAME)` as the kubelet does in probes: only variables with literal values count, and
/// `$$` stands for `$`.
fn expand(word: &str, container: &Container) -> String {
    let lookup = |name: &str| {
        let variable = container.env.iter().flatten().rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default())
    };
    let mut expanded = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, tail)) = after.strip_prefix('(').and_then(|text| text.split_once(')')) {
            expanded.push_str(lookup(name).unwrap_or(&format!("$({name})")));
            rest = tail;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}
