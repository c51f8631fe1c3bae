//! Who a replica is, and proof that one has ended without signing off.

use std::{fmt, fs};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde::{Deserialize, Serialize};

/// One run of the operator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub id: String,
    pod: Option<String>,
    /// Within which the pid means something: one boot of a machine, and one PID namespace.
    pid_space: Option<String>,
    pid: u32,
    /// Tells the process from a later one with its pid.
    started: Option<String>,
}

impl Replica {
    pub fn this_process(pod: Option<String>) -> Self {
        let pid = std::process::id();
        let id = format!("{:016x}", rand::random::<u64>());
        Self { id, pod, pid_space: pid_space(), pid, started: start_time(pid) }
    }

    /// Silence proves nothing, because a replica serves claims without the API server.
    pub async fn is_proven_dead(&self, me: &Self, pods: &Api<Pod>) -> kube::Result<bool> {
        if self.id == me.id {
            return Ok(false);
        }
        if self.started.is_some() && self.pid_space.is_some() && self.pid_space == me.pid_space {
            return Ok(start_time(self.pid) != self.started);
        }
        let Some(pod) = &self.pod else { return Ok(false) };
        if self.pod == me.pod {
            // It was this container's previous run.
            return Ok(true);
        }
        Ok(pods.get_opt(pod).await?.is_none_or(|pod| {
            let phase = pod.status.and_then(|status| status.phase);
            matches!(phase.as_deref(), Some("Succeeded" | "Failed"))
        }))
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "pod {pod}"),
            None => write!(f, "process {}", self.pid),
        }
    }
}

fn pid_space() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

/// None once the process has ended. The fields are those of proc_pid_stat(5).
fn start_time(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    fields.nth(18).map(str::to_owned)
}
