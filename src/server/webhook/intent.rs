//! What a pod's label and annotations ask for.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::api::ObjectMeta;

use super::refusal::Refusal;
use crate::api::injection::{
    ARGS_ANNOTATION, CONTAINER_ANNOTATION, INJECT_LABEL, LOCK_ANNOTATION, PROBE_PORT_ANNOTATION,
    annotation,
};

const MAX_LOCK_NAME: usize = 63;
/// This port is below the kernel's ephemeral ports, and no common server or service mesh uses it.
const DEFAULT_PROBE_PORT: u16 = 14041;

pub enum InjectionIntent {
    /// Run the command of the container at this index under the lock.
    Run {
        container: usize,
        lock_arguments: LockArguments,
        /// Where `dlock run` answers HTTP probes, if it can have a port.
        probe_port: Option<u16>,
    },
    Sidecar(LockArguments),
    Client {
        lock: Option<String>,
    },
}

/// The arguments that `dlock run` and `dlock sidecar` share.
pub struct LockArguments {
    pub lock: String,
    pub flags: Vec<String>,
}

impl InjectionIntent {
    /// `None` for a pod without the label.
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Option<Self>, Refusal> {
        let label = metadata.labels.as_ref().and_then(|labels| labels.get(INJECT_LABEL));
        let Some(label) = label else {
            return Ok(None);
        };
        if spec.os.as_ref().is_some_and(|os| os.name != "linux") {
            return Err(Refusal(format!("dlock runs only on Linux: remove {INJECT_LABEL}")));
        }
        let intent = match label.to_ascii_lowercase().as_str() {
            "run" => Self::Run {
                container: chosen_container(metadata, &spec.containers)?,
                lock_arguments: LockArguments::of(metadata)?,
                probe_port: probe_port(metadata, spec)?,
            },
            "sidecar" if spec.host_network == Some(true) => {
                return Err(Refusal(format!(
                    "with hostNetwork, a pod could take another pod's sidecar for its own: \
                     set the label {INJECT_LABEL} to run or client"
                )));
            }
            "sidecar" => {
                if annotation(metadata, CONTAINER_ANNOTATION).is_some() {
                    chosen_container(metadata, &spec.containers)?;
                }
                Self::Sidecar(LockArguments::of(metadata)?)
            }
            "client" => Self::Client { lock: lock(metadata)? },
            _ => {
                return Err(Refusal(format!(
                    "the label {INJECT_LABEL} is {label:?}: set it to run, sidecar or client, \
                     or remove it"
                )));
            }
        };
        Ok(Some(intent))
    }

    pub fn lock(&self) -> Option<&str> {
        match self {
            Self::Run { lock_arguments, .. } | Self::Sidecar(lock_arguments) => {
                Some(&lock_arguments.lock)
            }
            Self::Client { lock } => lock.as_deref(),
        }
    }
}

impl LockArguments {
    fn of(metadata: &ObjectMeta) -> Result<Self, Refusal> {
        let lock = lock(metadata)?.ok_or_else(|| {
            Refusal(format!(
                "add the annotation {LOCK_ANNOTATION} to the pod template, \
                 with the name of a DistributedLock in its namespace"
            ))
        })?;
        Ok(Self { lock, flags: flags(metadata)? })
    }
}

fn lock(metadata: &ObjectMeta) -> Result<Option<String>, Refusal> {
    let Some(name) = annotation(metadata, LOCK_ANNOTATION) else {
        return Ok(None);
    };
    let is_word = |word: &str| {
        let inner = word.trim_matches('-');
        !word.is_empty()
            && inner == word
            && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    if name.len() > MAX_LOCK_NAME || !name.split('.').all(is_word) {
        return Err(Refusal(format!(
            "the annotation {LOCK_ANNOTATION} is {name:?}: set it to the name of a \
             DistributedLock, which has at most {MAX_LOCK_NAME} letters, digits, '-' and '.'"
        )));
    }
    Ok(Some(name.to_ascii_lowercase()))
}

fn flags(metadata: &ObjectMeta) -> Result<Vec<String>, Refusal> {
    let text = annotation(metadata, ARGS_ANNOTATION).unwrap_or_default().replace("\r\n", "\n");
    let flags = shell_words::split(&text)
        .map_err(|error| Refusal(format!("the annotation {ARGS_ANNOTATION}: {error}")))?;
    let starts_with_word = flags.first().is_some_and(|first| !first.starts_with('-'));
    if starts_with_word || flags.iter().any(|flag| flag == "--") {
        return Err(Refusal(format!(
            "the annotation {ARGS_ANNOTATION} takes only flags, such as --wait=5m: \
             name the lock in {LOCK_ANNOTATION}, and the command in the container"
        )));
    }
    Ok(flags)
}

fn probe_port(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Option<u16>, Refusal> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let declared = containers.flat_map(|container| container.ports.iter().flatten());
    let is_free = |port: &u16| declared.clone().all(|it| it.container_port != i32::from(*port));
    match annotation(metadata, PROBE_PORT_ANNOTATION) {
        // With `hostNetwork` there is no default port, because all pods on a node would want the
        // same one.
        None if spec.host_network == Some(true) => Ok(None),
        None => Ok((DEFAULT_PROBE_PORT..=u16::MAX).find(is_free)),
        Some(text) if text.eq_ignore_ascii_case("none") => Ok(None),
        Some(text) => match text.parse().ok().filter(|port| *port > 0 && is_free(port)) {
            Some(port) => Ok(Some(port)),
            None => Err(Refusal(format!(
                "the annotation {PROBE_PORT_ANNOTATION} is {text:?}: \
                 set it to a port that no container uses, or to none"
            ))),
        },
    }
}

fn chosen_container(metadata: &ObjectMeta, containers: &[Container]) -> Result<usize, Refusal> {
    let names: Vec<_> = containers.iter().map(|container| container.name.as_str()).collect();
    let choices = names.join(", ");
    match annotation(metadata, CONTAINER_ANNOTATION) {
        None if names.len() == 1 => Ok(0),
        None => Err(Refusal(format!(
            "add the annotation {CONTAINER_ANNOTATION}, to say which container runs under the \
             lock: one of {choices}"
        ))),
        Some(wanted) => {
            names.iter().position(|name| name.eq_ignore_ascii_case(wanted)).ok_or_else(|| {
                Refusal(format!(
                    "the annotation {CONTAINER_ANNOTATION} is {wanted:?}: \
                     set it to one of {choices}"
                ))
            })
        }
    }
}
