//! Turns a labelled pod into a protected one.
//!
//! The pod is read as a typed value and changed as JSON, so that fields newer than this
//! program survive. Each step is idempotent, because a copy of an injected pod comes here again.

use k8s_openapi::api::core::v1::{Container, LimitRangeItem, Pod, PodSpec};
use serde::Deserialize;
use serde_json::{Value, json};

use super::intent::{InjectionIntent, LockArguments};
use super::refusal::Refusal;
use super::settings::InjectionSettings;
use super::{parts, probes, size};
use crate::api::injection::ARGS_ANNOTATION;

#[derive(Debug)]
pub struct Injected {
    pub pod: Value,
    pub warnings: Vec<String>,
}

/// Injects dlock into a labelled pod. `limits` are those of its namespace's `LimitRange`s.
pub fn inject(
    original: &Value,
    settings: &InjectionSettings,
    ca_pem: &str,
    limits: &[LimitRangeItem],
) -> Result<Injected, Refusal> {
    // Parsing also checks the JSON's structure, on which the indexing below relies.
    let Pod { metadata, spec, .. } = Pod::deserialize(original)
        .map_err(|error| Refusal(format!("this is not a pod: {error}")))?;
    let spec = spec.unwrap_or_default();
    let mut pod = original.clone();
    let mut warnings = Vec::new();
    let Some(intent) = InjectionIntent::of(&metadata, &spec)? else {
        return Ok(Injected { pod, warnings });
    };
    if ca_pem.is_empty() {
        return Err(Refusal("the operator has no CA to give the pod: check its TLS Secret".into()));
    }

    pod["metadata"]["annotations"][parts::CA_ANNOTATION] = json!(ca_pem);
    parts::allow_eviction(&mut pod["metadata"]["annotations"]);
    let target = &mut pod["spec"];
    add_missing(&mut target["volumes"], parts::volumes());
    list(&mut target["initContainers"])
        .retain(|container| ![parts::INSTALLER, parts::SIDECAR].contains(&name(container)));
    let variables = parts::variables(settings, intent.lock());
    let size = &size::of_added_container(&spec, limits);
    warnings.extend(dns_warning(&spec, settings));
    match intent {
        InjectionIntent::Run { container: index, lock_arguments, probe_port } => {
            let (container, target) = (&spec.containers[index], &mut target["containers"][index]);
            equip(target, &variables);
            run_under_lock(container, target, &lock_arguments, probe_port, settings)?;
            warnings.extend(hook_warning(container));
            warnings.extend(backend_warning(container));
        }
        InjectionIntent::Sidecar(lock_arguments) => {
            equip_all(target, &variables);
            size::check_room_for_sidecar(&spec, size, limits)?;
            add_sidecar(&spec, target, lock_arguments, settings, size)?;
        }
        InjectionIntent::Client { .. } => equip_all(target, &variables),
    }
    list(&mut target["initContainers"]).insert(0, parts::installer(settings, &spec, size));
    Ok(Injected { pod, warnings })
}

fn equip_all(spec: &mut Value, variables: &[Value]) {
    for field in ["initContainers", "containers"] {
        for container in list(&mut spec[field]) {
            equip(container, variables);
        }
    }
}

fn equip(container: &mut Value, variables: &[Value]) {
    add_missing(&mut container["volumeMounts"], parts::mounts());
    add_missing(&mut container["env"], variables.iter().cloned());
}

fn run_under_lock(
    container: &Container,
    target: &mut Value,
    lock_arguments: &LockArguments,
    probe_port: Option<u16>,
    settings: &InjectionSettings,
) -> Result<(), Refusal> {
    let (name, lock) = (&container.name, &lock_arguments.lock);
    let command = container.command.as_deref().unwrap_or_default();
    match command {
        [] => {
            return Err(Refusal(format!(
                "the container {name:?} has no `command`, and dlock cannot see its image's: \
                 add `command` with the image's ENTRYPOINT, and its CMD unless you set `args`"
            )));
        }
        [program, verb, rest @ ..] if program == parts::BINARY && verb == "run" => {
            let own = rest.split(|word| word == "--").next().and_then(<[String]>::last);
            if own == Some(lock) {
                return Ok(());
            }
            return Err(Refusal(format!(
                "the container {name:?} already starts with `dlock run`, but not for the lock \
                 {lock}: set `command` to the application's own"
            )));
        }
        _ => {}
    }
    let has_env_from = container.env_from.as_ref().is_some_and(|sources| !sources.is_empty());
    if !has_env_from && !sets_backend(container) {
        check_operator_flags(&lock_arguments.flags)?;
    }
    let mut arguments = vec!["run".to_owned()];
    arguments.extend_from_slice(&lock_arguments.flags);
    arguments.extend(probes::delegate(container, target, probe_port)?);
    arguments.extend([lock.clone(), "--".to_owned()]);
    check_usage(&[&arguments[..], &["command".to_owned()]].concat(), lock, settings)?;
    target["command"] = json!([&[parts::BINARY.to_owned()], &arguments[..], command].concat());
    Ok(())
}

/// Adds the sidecar as the last init container, so that the pod does not take the lock while its
/// other init containers still run.
fn add_sidecar(
    spec: &PodSpec,
    target: &mut Value,
    lock_arguments: LockArguments,
    settings: &InjectionSettings,
    size: &Value,
) -> Result<(), Refusal> {
    let LockArguments { lock, flags } = lock_arguments;
    check_operator_flags(&flags)?;
    let socket = format!("--probe-socket={}", parts::PROBE_SOCKET);
    let arguments = [vec!["sidecar".to_owned(), socket], flags, vec![lock.clone()]].concat();
    check_usage(&arguments, &lock, settings)?;
    list(&mut target["initContainers"]).push(parts::sidecar(&arguments, settings, spec, size));
    Ok(())
}

fn check_usage(
    arguments: &[String],
    lock: &str,
    settings: &InjectionSettings,
) -> Result<(), Refusal> {
    // Arguments with a `$(VARIABLE)` cannot be checked, because only the kubelet knows its value.
    let has_variable = arguments.iter().any(|argument| argument.contains("$("));
    let fault = match settings.usage_check.filter(|_| !has_variable).map(|check| check(arguments)) {
        Some(Err(fault)) => fault,
        Some(Ok(parsed)) if parsed != lock => format!("{parsed:?} would be taken for the lock"),
        _ => return Ok(()),
    };
    Err(Refusal(format!("the annotation {ARGS_ANNOTATION}: {fault}")))
}

/// Refuses the flags that need `--backend`. They parse, but a claim through the operator cannot use
/// them, so the container would crash at each start.
fn check_operator_flags(flags: &[String]) -> Result<(), Refusal> {
    let has = |wanted| flags.iter().any(|flag| flag.split('=').next() == Some(wanted));
    let fields = [
        ("--lease", "leaseDuration"),
        ("--permits", "permits"),
        ("--preempt-after", "preemptAfter"),
    ];
    match fields.into_iter().find(|(flag, _)| has(*flag) && !has("--backend")) {
        Some((flag, field)) => Err(Refusal(format!(
            "the annotation {ARGS_ANNOTATION}: in place of {flag}, set {field} in the DistributedLock"
        ))),
        None => Ok(()),
    }
}

fn sets_backend(container: &Container) -> bool {
    container.env.iter().flatten().any(|variable| variable.name == "DLOCK_BACKEND")
}

fn backend_warning(container: &Container) -> Option<String> {
    sets_backend(container).then(|| {
        format!(
            "{:?} sets DLOCK_BACKEND, so it takes a key there and not the DistributedLock",
            container.name
        )
    })
}

fn dns_warning(spec: &PodSpec, settings: &InjectionSettings) -> Option<String> {
    let uses_the_nodes = match spec.dns_policy.as_deref().unwrap_or("ClusterFirst") {
        "ClusterFirst" => spec.host_network == Some(true),
        policy => policy == "Default",
    };
    (uses_the_nodes && settings.server_url.contains(".svc")).then(|| {
        "the node's DNS may not know the operator's Service: set dnsPolicy to ClusterFirstWithHostNet".into()
    })
}

fn hook_warning(container: &Container) -> Option<String> {
    container.lifecycle.as_ref()?.post_start.as_ref()?;
    Some(format!("the postStart hook of {:?} runs without the lock", container.name))
}

/// Adds those of our entries whose names the list lacks, so that the pod's own entries win. Ours go
/// first, since an environment variable can refer only to earlier ones.
fn add_missing(entries: &mut Value, ours: impl IntoIterator<Item = Value>) {
    let entries = list(entries);
    let is_new = |entry: &Value| entries.iter().all(|other| name(other) != name(entry));
    let missing: Vec<_> = ours.into_iter().filter(is_new).collect();
    entries.splice(..0, missing);
}

fn name(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// The list in this field, which is made if the field is absent.
fn list(field: &mut Value) -> &mut Vec<Value> {
    if !field.is_array() {
        *field = json!([]);
    }
    field.as_array_mut().expect("just made a list")
}
