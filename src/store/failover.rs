//! When a promoted server may be used. Nothing here does I/O.
//!
//! A primary cannot tell a dead replica from a promoted one, so the old primary cannot be relied on
//! to stop by itself. But a promoted server has a copy of the old primary's marker, which says
//! whether the old primary could confirm renewals without a replica. If it could, the new primary
//! is not used until the old one is known to have stopped. The new primary must not even renew a
//! claim: the old one would not see that renewal, and could give the lock to another claim.

use std::fmt::Display;
use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Move;
use crate::lock::{Error, Result, Token};

/// If there are more predecessors than this, the oldest are merged into one with no name, which
/// only an administrator can clear.
const MAX_PREDECESSORS: usize = 4;
const SHORTEST_CONNECTION_AGE: Duration = Duration::from_secs(3);

/// Why a promoted server is not used yet.
pub const UNFENCED: &str = "the backend has failed over, and its old primary may still be renewing \
                            locks; once that has stopped, run `dlock init --backend URL --promoted`";
/// Why a server that was deposed is not used.
pub const DEPOSED: &str = "another server has taken this one's place as the primary, so point the \
                           URL at that one; only if it has stopped for good, run \
                           `dlock init --promoted` on this one";

/// The part of a marker that records failovers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// Rises at each promotion. Of two primaries, the one with the higher generation is the
    /// successor.
    pub generation: u32,
    /// Replication is synchronous, so the server can confirm no renewal once a replica has been
    /// promoted in its place.
    pub synchronous: bool,
    /// The administrator has declared that a failover stops the old primary first.
    pub external_fencing: bool,
    /// The generation that has taken this server's place. The server then refuses all work.
    pub deposed_by: Option<u32>,
    /// The locks have [moved away](Move::Away) to other storage.
    pub has_moved: bool,
    /// The name, such as an address, by which this server can be recognized if it becomes a
    /// replica.
    node: String,
    /// Earlier primaries that may still confirm renewals.
    predecessors: Vec<Predecessor>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Predecessor {
    server: String,
    node: String,
}

/// What a process has learned from sources other than the server that it is using: from other
/// servers, the URL, the administrator or a `LockBackend`.
#[derive(Clone, Debug, Default)]
pub struct FencingEvidence {
    /// The servers that this process has deposed, and the nodes that it has found to be replicas.
    pub stopped: Vec<String>,
    /// The administrator confirms that every other primary has stopped.
    pub confirmed: bool,
    /// The URL's `fencing` option, if it has one: whether fencing is to be external from here on.
    pub declared: Option<bool>,
    /// A recent token of a server that was just deposed, and may have made grants until then.
    pub deposed_token: Option<Token>,
    /// The move that a `LockBackend` asks to have recorded.
    pub end_of_move: Option<Move>,
}

impl FencingEvidence {
    /// Evidence with nothing but `confirmed`, which is true for `dlock init --promoted`.
    pub fn confirmed(confirmed: bool) -> Self {
        Self { confirmed, ..Self::default() }
    }

    /// Notes a server that was deposed just now. `token` is one of its latest, if it was in use.
    pub fn note_deposed(&mut self, host: impl Display, server: String, token: Option<Token>) {
        tracing::warn!(%host, "deposed a primary that had been replaced");
        self.stopped.push(server);
        self.deposed_token = self.deposed_token.max(token);
    }

    /// How long grants must wait for the leases on the storage that the locks come from.
    pub fn pause(&self) -> Option<Duration> {
        match self.end_of_move {
            Some(Move::Here { pause, .. }) => pause,
            _ => None,
        }
    }

    /// The token that the next epoch must start above.
    pub fn floor(&self) -> Token {
        let moved = match self.end_of_move {
            Some(Move::Here { floor, .. }) => floor,
            _ => 0,
        };
        moved.max(self.deposed_token.unwrap_or(0))
    }
}

impl Lineage {
    /// Updates a marker that was inherited from `old_server`, for the server that has replaced it.
    pub fn promote(&mut self, old_server: &str) {
        self.generation = self.generation.max(self.deposed_by.unwrap_or(0)).saturating_add(1);
        let node = std::mem::take(&mut self.node);
        if self.deposed_by.take().is_some() {
            // The server that deposed `old_server` may still be the primary. The marker does not
            // name that server, so only an administrator can clear this predecessor.
            self.predecessors.push(Predecessor::default());
        } else if !self.synchronous {
            self.predecessors.push(Predecessor { server: old_server.into(), node });
        }
        if self.predecessors.len() > MAX_PREDECESSORS {
            self.predecessors.splice(..2, [Predecessor::default()]);
        }
    }

    /// Applies what is known of the other servers. `server` and `node` name the server that has
    /// this marker.
    pub fn update(&mut self, server: &str, node: &str, evidence: &FencingEvidence) {
        self.external_fencing = evidence.declared.unwrap_or(self.external_fencing);
        self.has_moved = match evidence.end_of_move {
            Some(Move::Away) => true,
            Some(Move::Here { .. }) => false,
            None => self.has_moved,
        };
        if self.node.is_empty() {
            self.node = node.into();
        }
        let is_stopped = |id: &String| !id.is_empty() && evidence.stopped.contains(id);
        // Behind local proxies or bridges, every server may have the same address. So a replica at
        // this server's own address proves nothing about the predecessor.
        let is_replica = |old: &Predecessor| old.node != node && is_stopped(&old.node);
        self.predecessors
            .retain(|old| old.server != server && !is_stopped(&old.server) && !is_replica(old));
        if evidence.confirmed || self.external_fencing {
            self.predecessors.clear();
        }
        if let Some(successor) = self.deposed_by.take_if(|_| evidence.confirmed) {
            self.generation = successor.saturating_add(1);
        }
    }

    /// Forgets the server's node name after a restart, since its address may have changed.
    #[cfg_attr(not(any(feature = "mysql", feature = "postgres")), expect(dead_code))]
    pub fn forget_node(&mut self) {
        self.node.clear();
    }

    /// Whether an earlier primary may still confirm renewals.
    pub fn is_unfenced(&self) -> bool {
        !self.predecessors.is_empty()
    }

    /// Whether the server must not be used.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub fn stops_work(&self) -> bool {
        self.is_unfenced() || self.deposed_by.is_some()
    }

    /// With external fencing, how long a connection may be used before it is replaced. A failover
    /// manager may only point the URL at the new primary, and leave open sessions working on the
    /// old one for minutes. Each pause is also longer by this much.
    pub fn connection_age(&self, longest_lease: Duration) -> Option<Duration> {
        self.external_fencing.then(|| (longest_lease / 3).max(SHORTEST_CONNECTION_AGE))
    }

    /// A warning for the administrator if replication is asynchronous. `to_synchronize` says how to
    /// make it synchronous.
    pub fn warning(&self, has_replicas: bool, to_synchronize: &str) -> Option<String> {
        (has_replicas && !self.synchronous && !self.external_fencing).then(|| {
            format!(
                "replication is asynchronous, so after a failover locks stop until the old primary \
                 is known to have stopped: {to_synchronize}; or plan to run `dlock init --promoted`; \
                 or, only if your failover always stops the old primary first, add \
                 fencing=external to the URL, which is otherwise unsafe"
            )
        })
    }

    /// Whether all the server and node names can be put between quotes without escaping.
    #[cfg_attr(not(any(feature = "mysql", feature = "postgres")), expect(dead_code))]
    pub fn is_plain(&self) -> bool {
        let names = self.predecessors.iter().flat_map(|old| [&old.server, &old.node]);
        names.chain([&self.node]).all(|name| is_plain(name))
    }
}

/// Whether a server's name can be put between quotes without escaping.
pub fn is_plain(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

/// Reads the URL option `fencing`, and says whether it declares external fencing.
pub fn parse_fencing(value: &str) -> Result<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "external" => Ok(true),
        "none" => Ok(false),
        _ => Err(Error::Invalid("the backend URL's fencing must be external or none".into())),
    }
}

/// One of a URL's hosts that takes writes.
pub struct PrimaryCandidate {
    pub host: String,
    /// Empty if dlock has never used this host.
    pub storage_id: String,
    /// The host's generation, or the one that it will have once dlock has noticed its promotion.
    pub generation: u32,
}

/// Given distinct primaries, removes and returns the one that has replaced the others. The caller
/// must depose the rest.
pub fn take_successor<T>(
    primaries: &mut Vec<T>,
    describe: impl Fn(&T) -> PrimaryCandidate,
) -> Result<T> {
    let candidates = primaries.iter().map(describe).collect_vec();
    let mut storages = candidates.iter().map(|one| &one.storage_id).filter(|id| !id.is_empty());
    let latest = (0..candidates.len()).max_set_by_key(|&index| candidates[index].generation);
    match latest[..] {
        [index] if storages.all_equal() => Ok(primaries.remove(index)),
        _ => Err(Error::unreachable(format!(
            "the hosts {} are each a primary: make all but one a replica",
            candidates.iter().map(|one| &one.host).sorted().format(" and ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(server: &str) -> Lineage {
        let mut lineage = Lineage::default();
        lineage.update(server, &format!("at-{server}"), &FencingEvidence::default());
        lineage
    }

    fn promoted(mut lineage: Lineage, from: &str, to: &str, evidence: &FencingEvidence) -> Lineage {
        lineage.promote(from);
        lineage.update(to, &format!("at-{to}"), evidence);
        lineage
    }

    fn stopped(id: &str) -> FencingEvidence {
        FencingEvidence { stopped: vec![id.into()], ..FencingEvidence::default() }
    }

    #[test]
    fn an_asynchronous_predecessor_must_be_known_to_have_stopped() {
        let confirmed = FencingEvidence { confirmed: true, ..FencingEvidence::default() };
        let declared = FencingEvidence { declared: Some(true), ..FencingEvidence::default() };
        for (evidence, is_unfenced) in [
            (FencingEvidence::default(), true),
            (stopped("at-c"), true),
            (stopped("a"), false),
            (stopped("at-a"), false),
            (confirmed, false),
            (declared, false),
        ] {
            let lineage = promoted(on("a"), "a", "b", &evidence);
            assert_eq!(lineage.is_unfenced(), is_unfenced, "{evidence:?}");
        }
        let synchronous = Lineage { synchronous: true, ..on("a") };
        assert!(!promoted(synchronous, "a", "b", &FencingEvidence::default()).is_unfenced());
    }

    #[test]
    fn an_address_that_the_successor_shares_proves_nothing() {
        let mut lineage = on("a");
        lineage.promote("a");
        lineage.update("b", "at-a", &stopped("at-a"));
        assert!(lineage.is_unfenced());
    }

    #[test]
    fn a_second_failover_does_not_excuse_the_first() {
        let mut lineage = on("0");
        for next in 1..20 {
            let (from, to) = ((next - 1).to_string(), next.to_string());
            lineage = promoted(lineage, &from, &to, &FencingEvidence::default());
        }
        let later =
            FencingEvidence { stopped: (1..20).map(|n| n.to_string()).collect(), ..stopped("") };
        lineage.update("19", "at-19", &later);
        assert!(lineage.is_unfenced() && lineage.generation == 19);
    }

    #[test]
    fn the_replica_of_a_deposed_server_waits_for_an_administrator() {
        let deposed = Lineage { deposed_by: Some(1), synchronous: true, ..on("a") };
        assert!(promoted(deposed, "a", "c", &stopped("a")).is_unfenced());
    }

    #[test]
    fn a_deposed_server_that_is_confirmed_outranks_its_successor() {
        let mut lineage = Lineage { deposed_by: Some(3), ..on("a") };
        lineage.update(
            "a",
            "at-a",
            &FencingEvidence { declared: Some(true), ..FencingEvidence::default() },
        );
        assert_eq!(lineage.deposed_by, Some(3));
        lineage.update(
            "a",
            "at-a",
            &FencingEvidence { confirmed: true, ..FencingEvidence::default() },
        );
        assert_eq!((lineage.deposed_by, lineage.generation), (None, 4));
    }

    #[test]
    fn only_a_later_generation_of_the_same_storage_is_a_successor() {
        let choose = |mut primaries: Vec<(&str, u32)>| {
            let describe = |&(id, generation): &(&str, u32)| PrimaryCandidate {
                host: "host".into(),
                storage_id: id.into(),
                generation,
            };
            take_successor(&mut primaries, describe).ok().map(|(_, generation)| generation)
        };
        assert_eq!(choose(vec![("s", 1), ("s", 2), ("", 0)]), Some(2));
        assert_eq!(choose(vec![("s", 2), ("s", 2)]), None);
        assert_eq!(choose(vec![("s", 1), ("t", 2)]), None);
    }
}
