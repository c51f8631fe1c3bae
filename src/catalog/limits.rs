//! Decides which of a namespace's locks are within its limits on locks and heartbeats.
//!
//! The answer depends only on the objects, so all replicas agree. Locks that are in use rank first,
//! and then the oldest, so neither a new lock nor an edit pushes out a lock that works.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use itertools::Itertools;

use super::{LockName, LockObject, NotReady, Reason};
use crate::api::condition::{ACQUIRED, READY};

/// A heartbeat with a shorter lease is renewed more often, and so counts as several.
const FULL_LEASE: Duration = Duration::from_secs(5);

/// What one namespace's locks may ask of the operator.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many of the namespace's locks may take claims. Each shard counts as a lock.
    pub locks: usize,
    /// How many heartbeats the namespace's `holder` and `podSelector` locks may use. They need one
    /// for each pair of backend and `leaseDuration`. See [`Limits::weight`].
    pub heartbeats: usize,
}

impl Limits {
    /// The operator's defaults.
    pub const DEFAULT: Self = Self { locks: 12_000, heartbeats: 16 };

    /// How much a heartbeat with this lease counts towards the limit. The weight is capped at the
    /// limit, so that a single heartbeat always fits.
    pub fn weight(&self, lease: Duration) -> usize {
        let times = FULL_LEASE.as_millis().div_ceil(lease.as_millis().max(1));
        (times as usize).min(self.heartbeats)
    }
}

/// Every lock, in the order in which its namespace's limits admit it.
pub(super) struct Ranking {
    limits: Limits,
    namespaces: HashMap<CompactString, NamespaceRanking>,
}

#[derive(Default)]
struct NamespaceRanking {
    by_name: HashMap<CompactString, Arc<LockRank>>,
    locks: Cutoff,
    by_heartbeat: HashMap<HeartbeatGroup, BTreeSet<Arc<LockRank>>>,
    /// Each heartbeat is ranked by the highest-ranking lock that uses it.
    heartbeats: FirstFit,
}

/// Identifies a heartbeat by its backend's name (`None` for the built-in one) and its lease.
type HeartbeatGroup = (Option<CompactString>, Duration);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LockRank {
    usage: LockUsage,
    created: jiff::Timestamp,
    /// The `resourceVersion`, which orders locks that were created in the same second. Once a lock
    /// has a status this is `u64::MAX`, and the name decides. Otherwise each status write would
    /// change the order, and so cause another status write.
    version: u64,
    name: CompactString,
    heartbeat: Option<HeartbeatGroup>,
    /// How many locks this one counts as.
    size: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum LockUsage {
    /// The lock is ready with its current spec.
    Ready,
    /// The lock was ready before its last edit, which may ask for a different heartbeat.
    ReadyBeforeEdit,
    /// The lock is held, although it is not ready.
    Held,
    Unused,
}

/// Ranked locks, split after as many as the limit allows.
#[derive(Default)]
struct Cutoff {
    within: BTreeSet<Arc<LockRank>>,
    beyond: BTreeSet<Arc<LockRank>>,
    /// The sum of the sizes in `within`.
    used: usize,
}

/// Ranked heartbeats, of which each is admitted if it fits beside those admitted before it. So a
/// heavy one that is refused does not block the lighter ones behind it.
#[derive(Default)]
struct FirstFit {
    by_weight: BTreeMap<usize, BTreeSet<Arc<LockRank>>>,
    within: HashSet<HeartbeatGroup>,
    /// The sum of the weights in `within`.
    used: usize,
}

impl Ranking {
    pub fn new(limits: Limits) -> Self {
        Self { limits, namespaces: HashMap::new() }
    }

    /// Records that a lock has changed or is gone. Returns the locks that this moved across a
    /// limit, in either direction. A lock that may not use its backend needs no heartbeat.
    pub fn note(
        &mut self,
        name: &LockName,
        lock: Option<&LockObject>,
        may_use_backend: bool,
    ) -> Vec<LockName> {
        let rank = lock.map(|lock| LockRank::of(lock, may_use_backend));
        let namespace = self.namespaces.entry(name.namespace.clone()).or_default();
        let crossed = namespace.note(&name.name, rank, self.limits);
        if namespace.by_name.is_empty() {
            self.namespaces.remove(&name.namespace);
        }
        crossed.iter().map(|rank| LockName::new(&name.namespace, &rank.name)).collect()
    }

    /// Fails for a lock that is past a limit. A lock that [`Ranking::note`] has not seen yet passes
    /// only if its namespace has room to spare.
    pub fn check(&self, lock: &LockObject) -> Result<(), NotReady> {
        let (namespace, Limits { locks, heartbeats }) = (&lock.name.namespace, self.limits);
        let Some(known) = self.namespaces.get(namespace) else { return Ok(()) };
        if let Some(heartbeat) = heartbeat_of(lock)
            && let weight = self.limits.weight(heartbeat.1)
            && !known.admits_heartbeat(&heartbeat, weight, heartbeats)
        {
            let message = format!(
                "namespace {namespace} is at the limit of {heartbeats} heartbeats \
                 (--max-heartbeats-per-namespace), and this lock needs {weight}: give it a \
                 leaseDuration that a working holder or podSelector lock has on the same backend"
            );
            return Err(NotReady::new(Reason::TooManyHeartbeats, message));
        }
        if !self.has_room_for(lock) {
            let advice = match lock.shards() {
                0 => "delete some, or use tags under one lock",
                _ => "each shard counts as one, so lower shards or delete some locks",
            };
            let message = format!(
                "namespace {namespace} is at the limit of {locks} locks \
                 (--max-locks-per-namespace): {advice}"
            );
            return Err(NotReady::new(Reason::TooManyLocks, message));
        }
        Ok(())
    }

    /// Whether the lock is within its namespace's limit on locks.
    pub fn has_room_for(&self, lock: &LockObject) -> bool {
        self.namespaces.get(&lock.name.namespace).is_none_or(|known| {
            let rank = known.by_name.get(&lock.name.name);
            known.locks.admits(rank, counted_locks(lock), self.limits.locks)
        })
    }
}

impl NamespaceRanking {
    fn note(&mut self, name: &str, new: Option<LockRank>, limits: Limits) -> Vec<Arc<LockRank>> {
        let (old, new) = (self.by_name.remove(name), new.map(Arc::new));
        self.by_name.extend(new.clone().map(|new| (name.into(), new)));
        self.locks.replace(old.as_ref(), new.clone());
        let mut crossed = self.locks.balance(limits.locks);

        let [before, after] = [&old, &new].map(|rank| rank.as_ref()?.heartbeat.as_ref());
        for heartbeat in before.into_iter().chain(after.filter(|_| after != before)) {
            let mut users = self.by_heartbeat.remove(heartbeat).unwrap_or_default();
            let first = users.first().cloned();
            old.iter().for_each(|old| drop(users.take(old)));
            users.extend(new.clone().filter(|_| after == Some(heartbeat)));
            let weight = limits.weight(heartbeat.1);
            self.heartbeats.replace(first.as_ref(), users.first().cloned(), weight);
            self.by_heartbeat.extend((!users.is_empty()).then(|| (heartbeat.clone(), users)));
        }
        for heartbeat in self.heartbeats.balance(limits.heartbeats) {
            crossed.extend(self.by_heartbeat.get(&heartbeat).into_iter().flatten().cloned());
        }
        crossed
    }

    fn admits_heartbeat(&self, heartbeat: &HeartbeatGroup, weight: usize, limit: usize) -> bool {
        if self.by_heartbeat.contains_key(heartbeat) {
            self.heartbeats.within.contains(heartbeat)
        } else {
            self.heartbeats.used + weight <= limit
        }
    }
}

impl LockRank {
    fn of(lock: &LockObject, may_use_backend: bool) -> Self {
        let conditions = &lock.status.conditions;
        let is = |type_| conditions.iter().any(|it| it.type_ == type_ && it.status == "True");
        let usage = if is(READY) && lock.status.observed_generation == Some(lock.generation) {
            LockUsage::Ready
        } else if is(READY) {
            LockUsage::ReadyBeforeEdit
        } else if is(ACQUIRED) {
            LockUsage::Held
        } else {
            LockUsage::Unused
        };
        let version = lock.resource_version.parse().ok().filter(|_| conditions.is_empty());
        Self {
            usage,
            created: lock.created,
            version: version.unwrap_or(u64::MAX),
            name: lock.name.name.clone(),
            heartbeat: heartbeat_of(lock).filter(|_| may_use_backend),
            size: counted_locks(lock),
        }
    }
}

fn counted_locks(lock: &LockObject) -> usize {
    lock.shards().max(1) as usize
}

fn heartbeat_of(lock: &LockObject) -> Option<HeartbeatGroup> {
    let spec = lock.spec.as_ref().ok()?;
    let needs_one = spec.holder.is_some() || spec.pod_selector.is_some();
    needs_one.then(|| (lock.backend_ref().map(Into::into), spec.lease()))
}

impl Cutoff {
    fn admits(&self, rank: Option<&Arc<LockRank>>, size: usize, limit: usize) -> bool {
        rank.map_or(self.used + size <= limit, |rank| !self.beyond.contains(rank))
    }

    /// Puts `new` on the side where `old` was, so that `balance` has little to move.
    fn replace(&mut self, old: Option<&Arc<LockRank>>, new: Option<Arc<LockRank>>) {
        if let Some(old) = old.and_then(|old| self.within.take(old)) {
            self.used = self.used - old.size + new.as_ref().map_or(0, |new| new.size);
            self.within.extend(new);
        } else {
            old.and_then(|old| self.beyond.take(old));
            self.beyond.extend(new);
        }
    }

    /// Moves the split to where it belongs, and returns the ranks that changed sides.
    fn balance(&mut self, limit: usize) -> Vec<Arc<LockRank>> {
        let mut crossed = Vec::new();
        loop {
            if self.used > limit
                && let Some(last) = self.within.pop_last()
            {
                self.used -= last.size;
                self.beyond.insert(last.clone());
                crossed.push(last);
            } else if let Some(next) = self.beyond.first().cloned()
                && (self.used + next.size <= limit || self.within.last() > Some(&next))
            {
                self.used += next.size;
                self.beyond.remove(&next);
                self.within.insert(next.clone());
                crossed.push(next);
            } else {
                return crossed;
            }
        }
    }
}

impl FirstFit {
    fn replace(&mut self, old: Option<&Arc<LockRank>>, new: Option<Arc<LockRank>>, weight: usize) {
        let ranks = self.by_weight.entry(weight).or_default();
        old.and_then(|old| ranks.take(old));
        ranks.extend(new);
    }

    /// Chooses the heartbeats again, and returns those that changed sides.
    fn balance(&mut self, limit: usize) -> Vec<HeartbeatGroup> {
        // Only the first few of each weight can fit, however many heartbeats the locks ask for.
        let contenders = self.by_weight.iter().map(|(&weight, ranks)| {
            let most = limit.checked_div(weight).unwrap_or(usize::MAX);
            ranks.iter().take(most).map(move |rank| (rank, weight))
        });
        let before = std::mem::take(&mut self.within);
        self.used = 0;
        for (rank, weight) in contenders.kmerge() {
            if self.used + weight <= limit {
                self.used += weight;
                self.within.extend(rank.heartbeat.clone());
            }
        }
        before.symmetric_difference(&self.within).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const LIMITS: Limits = Limits { locks: 4, heartbeats: 5 };

    /// Locks with a lower number are older. One with no lease is claimed through the API.
    fn lock(number: u8, lease: Option<u8>, is_ready: bool, is_edited: bool) -> LockObject {
        let spec = |lease| json!({"holder": "job", "leaseDuration": format!("{lease}s")});
        let ready = json!({
            "type": READY, "status": if is_ready { "True" } else { "False" },
            "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let object = json!({
            "metadata": {
                "namespace": "a", "name": number.to_string(),
                "resourceVersion": number.to_string(), "generation": 1 + u8::from(is_edited),
            },
            "spec": lease.map_or(json!({}), spec),
            "status": {"observedGeneration": 1, "conditions": [ready]},
        });
        kube::core::DeserializeGuard(Ok(serde_json::from_value(object).unwrap())).into()
    }

    fn refusal(ranking: &Ranking, lock: &LockObject) -> Option<Reason> {
        ranking.check(lock).err().map(|refusal| refusal.reason)
    }

    #[test]
    fn short_leases_count_as_several_heartbeats() {
        let weight = |millis| Limits::DEFAULT.weight(Duration::from_millis(millis));
        assert_eq!([1000, 1001, 2000, 4999, 5000, 3_600_000].map(weight), [5, 5, 3, 2, 1, 1]);
        assert_eq!(Limits { heartbeats: 2, ..LIMITS }.weight(Duration::from_secs(1)), 2);
    }

    proptest! {
        #[test]
        fn the_answer_depends_on_the_objects_alone_and_every_change_of_it_is_told(
            edits in prop::collection::vec(
                (0..7u8, prop::option::of((prop::option::of(1..8u8), any::<(bool, bool)>(), prop::option::weighted(0.2, 1..6u32)))),
                1..40,
            )
        ) {
            let (mut ranking, mut locks) = (Ranking::new(LIMITS), HashMap::new());
            for (number, edit) in edits {
                locks.remove(&number);
                let before: Vec<_> =
                    locks.iter().map(|(other, lock)| (*other, refusal(&ranking, lock))).collect();
                let new = edit.map(|(lease, (ready, edited), shards)| {
                    let mut lock = lock(number, lease, ready, edited);
                    lock.spec.as_mut().unwrap().shards = shards;
                    lock
                });
                let told = ranking.note(&LockName::new("a", &number.to_string()), new.as_ref(), true);
                locks.extend(new.map(|new| (number, new)));
                for (other, answer) in before {
                    let lock = &locks[&other];
                    prop_assert!(refusal(&ranking, lock) == answer || told.contains(&lock.name));
                }

                let sorted: Vec<_> = locks.values().sorted_by_key(|lock| LockRank::of(lock, true)).collect();
                let heartbeats = sorted.iter().filter_map(|lock| heartbeat_of(lock)).unique();
                let mut used = 0;
                let fits = |(_, lease): &HeartbeatGroup| {
                    let fits = used + LIMITS.weight(*lease) <= LIMITS.heartbeats;
                    used += if fits { LIMITS.weight(*lease) } else { 0 };
                    fits
                };
                let allowed: Vec<_> = heartbeats.filter(fits).collect();
                let mut counted = 0;
                for lock in sorted {
                    counted += counted_locks(lock);
                    let expected = match heartbeat_of(lock) {
                        Some(own) if !allowed.contains(&own) => Some(Reason::TooManyHeartbeats),
                        _ => (counted > LIMITS.locks).then_some(Reason::TooManyLocks),
                    };
                    prop_assert_eq!(refusal(&ranking, lock), expected);
                }
                prop_assert_eq!(ranking.namespaces.is_empty(), locks.is_empty());
            }
        }
    }
}
