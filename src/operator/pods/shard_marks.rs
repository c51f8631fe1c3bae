//! How a pod stores the marks of a lock's shards.
//!
//! Plans treat each shard as a lock of its own, named `<lock>/<shard>`. On the pod, all the shards
//! of a lock share one annotation, which has the tokens, and one condition, which has the fences.

use std::collections::BTreeMap;

use compact_str::{CompactString, format_compact};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Mark;
use crate::api::MAX_SHARDS;
use crate::lock::{Token, WallTime};

/// The prefix of both the annotation's name and the condition's type.
pub(super) const SHARDS: &str = "shards.dlock.dev/";
const ENDED: &str = "Ended claims, by shard: ";

/// The name by which plans and marks know one shard. No object's name has a slash.
pub fn shard_name(lock: &str, shard: u32) -> CompactString {
    format_compact!("{lock}/{shard}")
}

/// Splits a name into that of its object and, if [`shard_name`] made it, the shard's number.
pub fn split_shard_name(name: &str) -> (&str, Option<u32>) {
    name.split_once('/').map_or((name, None), |(lock, shard)| (lock, shard.parse().ok()))
}

/// One lock's shards on one pod.
#[derive(Debug, Default)]
pub(super) struct ShardMarks {
    tokens: BTreeMap<u32, Token>,
    /// These are kept in the condition, because a pod's annotations have a small limit on their
    /// size, and an unmarking must never be refused for making them larger.
    ended: BTreeMap<u32, Unmarking>,
    written_at: WallTime,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Unmarking {
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<CompactString>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    lost: bool,
}

impl ShardMarks {
    /// Collects the shards of `lock` from a pod's marks.
    pub fn of(lock: &str, marks: &[Mark]) -> Self {
        let mut shards = Self::default();
        for mark in marks {
            let (name, shard) = split_shard_name(&mark.lock);
            let Some(shard) = shard.filter(|_| name == lock) else { continue };
            shards.tokens.extend(mark.token.filter(|token| *token > 0).map(|token| (shard, token)));
            if mark.token.is_none() || mark.ended_claim.is_some() {
                let unmarking = Unmarking { claim: mark.ended_claim.clone(), lost: mark.was_lost };
                shards.ended.insert(shard, unmarking);
            }
        }
        shards
    }

    /// An annotation that cannot be read counts as shard 0 with the token 0. No grant has that
    /// token, so the annotation is written again.
    pub fn read_annotation(&mut self, text: &str) {
        let tokens = serde_json::from_str::<BTreeMap<u32, Token>>(text).ok();
        let tokens = tokens.filter(|tokens| tokens.keys().all(|shard| *shard < MAX_SHARDS));
        self.tokens = tokens.unwrap_or_else(|| [(0, 0)].into());
    }

    pub fn read_condition(&mut self, message: &str, at: WallTime) {
        let ended = message.strip_prefix(ENDED).and_then(|text| serde_json::from_str(text).ok());
        (self.ended, self.written_at) = (ended.unwrap_or_default(), at);
    }

    pub fn into_marks(self, lock: &str) -> impl Iterator<Item = Mark> {
        let mut marks = BTreeMap::<u32, Mark>::new();
        for (shard, token) in self.tokens {
            let mark = marks.entry(shard).or_default();
            (mark.label, mark.token, mark.condition) = (Some(true), Some(token), true);
        }
        for (shard, Unmarking { claim, lost }) in self.ended {
            let mark = marks.entry(shard).or_default();
            (mark.ended_claim, mark.was_lost, mark.unmarked_at) = (claim, lost, self.written_at);
        }
        marks.into_iter().map(move |(shard, mark)| Mark { lock: shard_name(lock, shard), ..mark })
    }

    pub fn set(&mut self, shard: u32, token: Token) {
        self.ended.remove(&shard);
        self.tokens.insert(shard, token);
    }

    pub fn clear(&mut self, shard: u32, claim: Option<CompactString>, lost: bool) {
        self.tokens.remove(&shard);
        self.ended.insert(shard, Unmarking { claim, lost });
    }

    /// The annotation's value, or `None` if the pod holds no shard.
    pub fn annotation(&self) -> Option<String> {
        (!self.tokens.is_empty()).then(|| to_json(&self.tokens))
    }

    pub fn condition(&self, lock: &str, now: WallTime) -> Value {
        let (status, reason) =
            if self.tokens.is_empty() { ("False", "NoShards") } else { ("True", "Acquired") };
        json!({
            "type": format!("{SHARDS}{lock}"),
            "status": status,
            "reason": reason,
            "message": format!("{ENDED}{}", to_json(&self.ended)),
            "lastTransitionTime": format!("{:.0}", now.timestamp()),
        })
    }
}

fn to_json(by_shard: &BTreeMap<u32, impl Serialize>) -> String {
    serde_json::to_string(by_shard).expect("JSON can have numbers as keys")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    fn read(annotation: Option<&str>, message: &str) -> Vec<Mark> {
        let mut shards = ShardMarks::default();
        annotation.into_iter().for_each(|text| shards.read_annotation(text));
        shards.read_condition(message, WallTime::default());
        shards.into_marks("web").collect()
    }

    fn write_and_read(shards: &ShardMarks) -> Vec<Mark> {
        let condition = shards.condition("web", WallTime::default());
        read(shards.annotation().as_deref(), condition["message"].as_str().unwrap())
    }

    #[test]
    fn a_write_for_one_shard_keeps_the_tokens_and_fences_of_the_others() {
        let mut shards = ShardMarks::of("web", &read(Some(r#"{"3": 812, "7": 815}"#), ""));
        shards.clear(7, Some("claim".into()), true);
        let mut shards = ShardMarks::of("web", &write_and_read(&shards));
        shards.set(10, 820);
        assert_eq!(shards.annotation().unwrap(), r#"{"3":812,"10":820}"#);
        let fence = &write_and_read(&shards)[1];
        assert_eq!((&*fence.lock, fence.ended_claim.as_deref()), ("web/7", Some("claim")));
        assert!(fence.was_lost && !fence.is_set());
        assert_eq!(ShardMarks::of("we", &write_and_read(&shards)).annotation(), None);
    }

    #[test]
    fn a_fuzzed_annotation_is_written_back_with_only_its_real_tokens() {
        fuzz::texts(&[r#"{"3":812,"1023":815}"#, r#"{"1024":1}"#], |text| {
            let mut marks = read(Some(text), "");
            let written = write_and_read(&ShardMarks::of("web", &marks));
            marks.retain(|mark| mark.token != Some(0));
            assert_eq!(written, marks);
        });
    }
}
