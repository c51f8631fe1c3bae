//! Which set-ups are refused, what each must prove after a batch, and what it cannot prove.

use super::connection::{refused, unreachable};
use super::survey::Server;
use super::url::{Address, Target};
use crate::lock::{Result, printable};

/// What shows, after a batch, that the server was still the primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// Nothing can take its place.
    Unneeded,
    /// This many replicas acknowledge the batch.
    Replicas(u32),
    /// Those who elect primaries say so.
    Witnesses,
}

pub fn check(address: &Address, server: &Server) -> Result<()> {
    if !server.is_primary {
        return Err(unreachable(address, "is a replica"));
    }
    // The volatile policies evict only keys with a time to live, and dlock's has none.
    if server.eviction_policy.starts_with("allkeys") {
        let what = format!(
            "has maxmemory-policy {}, which can evict claims: use noeviction or a volatile policy",
            printable(&server.eviction_policy)
        );
        return Err(refused(address, what));
    }
    Ok(())
}

/// `replicas` is the most that the primary has had: to a deposed primary, the one
/// that was promoted looks just like one that died.
pub fn proof(target: &Target, witnesses: usize, replicas: u32) -> Proof {
    // With the primary itself, half of the replicas are a majority.
    match target.replicas.unwrap_or(if witnesses > 0 { 0 } else { replicas.div_ceil(2) }) {
        0 if witnesses > 0 => Proof::Witnesses,
        0 => Proof::Unneeded,
        needed => Proof::Replicas(needed),
    }
}

pub fn warnings(target: &Target, witnesses: usize, replicas: u32) -> Vec<String> {
    let warning = match proof(target, witnesses, replicas) {
        Proof::Unneeded if replicas > 0 => {
            "with replicas=0, a deposed primary cannot be told from the real one: \
             stop it before promoting a replica"
                .into()
        }
        Proof::Unneeded if target.hosts.len() > 1 => {
            "the primary has no replica, so it cannot tell if another host takes its place: \
             stop it before using another"
                .into()
        }
        Proof::Replicas(needed) if witnesses == 0 && needed < replicas => format!(
            "a deposed primary goes unnoticed while {needed} of its {replicas} replicas follow it: \
             detach them before promoting one, use Sentinel, or add ?replicas={replicas} to the URL"
        ),
        _ => return Vec::new(),
    };
    vec![warning]
}
