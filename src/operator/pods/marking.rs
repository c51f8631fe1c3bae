//! Setting and clearing a pod's marks.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde_json::{Value, json};

use super::mark::{CLAIM, DELETION_COST, HELD, SLOT, TOKEN};
use super::shard_marks::{SHARDS, ShardMarks, split_shard_name};
use super::{Mark, Pod};
use crate::lock::{Slot, Token, WallTime};
use crate::operator::cause::Cause;

/// The cost given to a holder. Nobody else is likely to choose this number, so dlock can tell its
/// own annotation apart from the user's.
const HOLDERS_COST: &str = "1000003";

/// A change to a pod's marks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Marking {
    /// Marks the pod with its token, and with its slot if the lock has several permits.
    Set(Token, Option<Slot>),
    /// Removes the marks. Naming a claim also fences the pod: the write changes even a pod that is
    /// not marked, so a deposed reconciler's late mark for that claim fails its version check.
    Clear { claim: Option<CompactString>, cause: Cause },
}

impl Marking {
    /// Whether the pod's marks for `lock` reflect this change.
    pub fn is_on(&self, pod: &Pod, lock: &str) -> bool {
        pod.mark(lock).is_some_and(|mark| match self {
            Self::Set(token, slot) => mark.shows(*token, *slot),
            Self::Clear { claim, .. } => !mark.is_set() && mark.ended_claim == *claim,
        })
    }

    /// Builds a strategic merge patch for the pod's status subresource, which also accepts labels
    /// and annotations. So all three marks of each lock change in one write, and only if the pod
    /// still has the version that was seen.
    pub fn patch(markings: &[(CompactString, Self)], pod: &Pod, now: WallTime) -> Value {
        let (mut labels, mut annotations, mut conditions) = (json!({}), json!({}), Vec::new());
        let mut sharded = BTreeMap::new();
        for (lock, marking) in markings {
            if let (lock, Some(shard)) = split_shard_name(lock) {
                let shards =
                    sharded.entry(lock).or_insert_with(|| ShardMarks::of(lock, &pod.marks));
                marking.apply_to_shard(shards, shard);
                continue;
            }
            let (token, held) = (marking.token(), format!("{HELD}{lock}"));
            let (reason, message) = marking.reason_and_message();
            labels[&held] = json!(token.map(|_| "true"));
            labels[format!("{SLOT}{lock}")] = json!(marking.slot().map(|slot| slot.to_string()));
            annotations[format!("{TOKEN}{lock}")] = json!(token.map(|token| token.to_string()));
            conditions.push(json!({
                "type": held,
                "status": if token.is_some() { "True" } else { "False" },
                "reason": reason,
                "message": message,
                "lastTransitionTime": format!("{:.0}", now.timestamp()),
            }));
        }
        for (lock, shards) in sharded {
            annotations[format!("{SHARDS}{lock}")] = json!(shards.annotation());
            conditions.push(shards.condition(lock, now));
        }
        if pod.deletion_cost.as_ref().is_none_or(|cost| cost == HOLDERS_COST) {
            let stays = |mark: &Mark| markings.iter().all(|(lock, _)| *lock != mark.lock);
            let holds = markings.iter().any(|(_, marking)| marking.token().is_some())
                || pod.marks.iter().any(|mark| mark.is_set() && stays(mark));
            annotations[DELETION_COST] = json!(holds.then_some(HOLDERS_COST));
        }
        json!({
            "metadata": {
                "resourceVersion": pod.version.to_string(),
                "labels": labels,
                "annotations": annotations,
            },
            "status": {"conditions": conditions},
        })
    }

    fn apply_to_shard(&self, shards: &mut ShardMarks, shard: u32) {
        match self {
            Self::Set(token, _) => shards.set(shard, *token),
            Self::Clear { claim, cause } => {
                shards.clear(shard, claim.clone(), Cause::OUTAGES.contains(cause));
            }
        }
    }

    fn token(&self) -> Option<Token> {
        match self {
            Self::Set(token, _) => Some(*token),
            Self::Clear { .. } => None,
        }
    }

    fn slot(&self) -> Option<Slot> {
        match self {
            Self::Set(_, slot) => *slot,
            Self::Clear { .. } => None,
        }
    }

    fn reason_and_message(&self) -> (&'static str, String) {
        match self {
            Self::Set(token, _) => {
                ("Acquired", format!("This pod holds the lock with fencing token {token}."))
            }
            Self::Clear { claim: Some(id), cause } => {
                (cause.name(), format!("{CLAIM}{id} has ended: {}.", cause.explanation()))
            }
            Self::Clear { claim: None, cause } => {
                (cause.name(), format!("Unmarked: {}.", cause.explanation()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_for_several_locks_is_conditional_and_keeps_the_cost_while_any_is_held() {
        let held = |lock: &str| Mark { lock: lock.into(), token: Some(1), ..Mark::default() };
        let pod = Pod { version: 7, marks: [held("a"), held("b")].into(), ..Pod::default() };
        let clear = |lock: &str| (lock.into(), Marking::Clear { claim: None, cause: Cause::Lost });
        for (markings, cost) in [
            (vec![clear("a")], Some(HOLDERS_COST)),
            (vec![clear("a"), clear("b")], None),
            (vec![clear("a"), clear("b"), ("c".into(), Marking::Set(2, None))], Some(HOLDERS_COST)),
        ] {
            let patch = Marking::patch(&markings, &pod, WallTime::default());
            assert_eq!(patch["metadata"]["resourceVersion"], "7");
            assert_eq!(patch["metadata"]["annotations"][DELETION_COST], json!(cost));
            assert_eq!(patch["status"]["conditions"].as_array().unwrap().len(), markings.len());
        }
    }
}
