//! The safety rules: which servers are refused, how a server proves after a batch that it is still
//! the primary, and when users are warned that the proof is too weak.

use super::connection::{refused, unreachable};
use super::marker::Marker;
use super::server_info::ServerInfo;
use super::url::{HostPort, RedisUrl};
use crate::lock::{Result, printable};

/// What shows, after a batch, that the server was still the primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrimaryProof {
    /// No proof is needed: there is no replica, fencing is external, or the URL says `replicas=0`.
    Unneeded,
    /// This many replicas acknowledge the batch.
    Replicas(u32),
    /// The Sentinels or the other Cluster primaries still name this server.
    Witnesses,
}

pub fn check(address: &HostPort, server: &ServerInfo) -> Result<()> {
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

/// The proof that each batch needs. It goes by the most replicas that the primary has had, and not
/// by those online, because a deposed primary cannot tell a promoted replica from a dead one.
pub fn proof(target: &RedisUrl, witnesses: usize, marker: &Marker) -> PrimaryProof {
    let has_other_proof = witnesses > 0 || marker.lineage.external_fencing;
    // Half of the replicas, rounded up, make a majority together with the primary.
    match target.replicas.unwrap_or(if has_other_proof { 0 } else { marker.replicas.div_ceil(2) }) {
        0 if witnesses > 0 => PrimaryProof::Witnesses,
        0 => PrimaryProof::Unneeded,
        needed => PrimaryProof::Replicas(needed),
    }
}

/// Whether the promotion of any one replica stops this process's renewals on the old primary.
pub fn is_synchronous(target: &RedisUrl, witnesses: usize, marker: &Marker) -> bool {
    match proof(target, witnesses, marker) {
        PrimaryProof::Unneeded => false,
        PrimaryProof::Replicas(needed) => witnesses > 0 || needed >= marker.replicas,
        PrimaryProof::Witnesses => true,
    }
}

pub fn warning(target: &RedisUrl, marker: &Marker) -> Option<String> {
    let Marker { replicas, lineage, .. } = marker;
    let advice = format!(
        "give every client a Sentinel or Cluster URL, or replicas={replicas}, and run `dlock init`"
    );
    lineage.warning(*replicas > 0 || target.hosts.len() > 1, &advice)
}
