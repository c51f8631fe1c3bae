//! What the API server showed, and when: the marks on pods, and `Acquired` on `holder` locks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;

use super::api_server::Kind;
use crate::history::Work;
use crate::machine::World;

#[derive(Default)]
pub struct Witness {
    spells: Mutex<Vec<ShownInterval>>,
    /// Whose grant had good cause to end, and when. No name stands for every pod.
    causes: Mutex<Vec<(Option<String>, Range<Duration>)>>,
    /// When the locks' backend may have lost writes.
    failovers: Mutex<Vec<Duration>>,
    /// When each `holder` lock, by its UID, said that it was not `Ready`.
    not_ready: Mutex<Vec<(String, Range<Duration>)>>,
}

/// The time for which one object showed one token.
#[derive(Clone)]
pub struct ShownInterval {
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    pub shard: Option<u32>,
    pub slot: Option<u32>,
    pub token: u64,
    pub from: Duration,
    pub to: Option<Duration>,
}

impl ShownInterval {
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.uid, self.shard, self.from) == (&other.uid, other.shard, other.from)
    }

    pub fn work(&self) -> Work {
        Work {
            token: self.token,
            first_write: self.from,
            last_write: self.to.unwrap_or(Duration::MAX),
        }
    }
}

/// A lock's `Acquired` condition.
pub fn acquired(lock: &Value) -> &Value {
    condition(lock, "Acquired")
}

fn condition<'a>(lock: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = lock["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn token(kind: Kind, object: &Value) -> Option<u64> {
    match kind {
        Kind::Pod => {
            let labels = &object["metadata"]["labels"];
            let lock = labels["app"].as_str()?;
            let token = &object["metadata"]["annotations"][format!("token.dlock.dev/{lock}")];
            (labels[format!("held.dlock.dev/{lock}")] == "true")
                .then(|| token.as_str().expect("a label with no token").parse().unwrap())
        }
        Kind::Lock
            if object["spec"]["holder"].is_string() && acquired(object)["status"] == "True" =>
        {
            Some(object["status"]["fencingToken"].as_u64().expect("Acquired with no token"))
        }
        _ => None,
    }
}

/// The tokens that the object shows, each with its shard if it has one.
fn tokens(kind: Kind, object: &Value) -> Vec<(Option<u32>, u64)> {
    let metadata = &object["metadata"];
    let lock = metadata["labels"]["app"].as_str().unwrap_or_default();
    let shards = metadata["annotations"][format!("shards.dlock.dev/{lock}")].as_str();
    let shards: BTreeMap<u32, u64> = serde_json::from_str(shards.unwrap_or("{}")).unwrap();
    let shards = shards.into_iter().map(|(shard, token)| (Some(shard), token));
    shards.chain(token(kind, object).map(|token| (None, token))).collect()
}

fn slot(object: &Value) -> Option<u32> {
    let labels = &object["metadata"]["labels"];
    let label = labels[format!("slot.dlock.dev/{}", labels["app"].as_str()?)].as_str();
    label.map(|slot| slot.parse().unwrap())
}

fn describe(shard: Option<u32>, token: u64) -> String {
    let shard = shard.map(|shard| format!(" for shard {shard}"));
    format!("token {token}{}", shard.unwrap_or_default())
}

impl Witness {
    pub fn see(&self, kind: Kind, object: &Value, exists: bool, world: &World) {
        let now = world.now();
        let [name, uid] = ["name", "uid"].map(|field| object["metadata"][field].as_str().unwrap());
        if kind == Kind::Lock {
            self.note_readiness(uid, condition(object, "Ready")["status"] != "False", now);
        }
        let mut spells = self.spells.lock();
        let mut shown = if exists { tokens(kind, object) } else { Vec::new() };
        for spell in spells.iter_mut().filter(|spell| spell.to.is_none() && spell.uid == uid) {
            if shown.extract_if(.., |new| *new == (spell.shard, spell.token)).count() == 0 {
                spell.to = Some(now);
                world.tell(&format!(
                    "  {name} no longer shows {}",
                    describe(spell.shard, spell.token)
                ));
            }
        }
        for (shard, token) in shown {
            world.tell(&format!("  {name} shows {}", describe(shard, token)));
            let (name, uid, slot) = (name.to_owned(), uid.to_owned(), slot(object));
            spells.push(ShownInterval { kind, name, uid, shard, slot, token, from: now, to: None });
        }
    }

    pub fn grants(&self) -> usize {
        self.spells.lock().len()
    }

    pub fn spells_of(&self, uid: &str) -> Vec<ShownInterval> {
        self.spells.lock().iter().filter(|spell| spell.uid == uid).cloned().collect()
    }

    pub fn marked(&self) -> Vec<ShownInterval> {
        let spells = self.spells.lock();
        spells
            .iter()
            .filter(|spell| spell.kind == Kind::Pod && spell.to.is_none())
            .cloned()
            .collect()
    }

    pub fn note_cause(&self, holder: Option<&str>, when: Range<Duration>) {
        self.causes.lock().push((holder.map(str::to_owned), when));
    }

    pub fn note_failover(&self, now: Duration) {
        self.failovers.lock().push(now);
    }

    fn note_readiness(&self, uid: &str, is_ready: bool, now: Duration) {
        let mut spans = self.not_ready.lock();
        match spans.iter_mut().find(|(of, span)| of == uid && span.end == Duration::MAX) {
            Some((_, span)) if is_ready => span.end = now,
            None if !is_ready => spans.push((uid.to_owned(), now..Duration::MAX)),
            _ => {}
        }
    }

    /// When the lock first said that it was not `Ready`, from `time` on.
    pub fn warned_after(&self, uid: &str, time: Duration) -> Option<Duration> {
        let spans = self.not_ready.lock();
        let mut later = spans.iter().filter(|(of, span)| of == uid && time < span.end);
        later.next().map(|(_, span)| span.start.max(time))
    }

    /// When the spell's holder was first given cause to lose its grant, up to `end`.
    pub fn first_cause(&self, spell: &ShownInterval, end: Duration) -> Option<Duration> {
        let causes = self.causes.lock();
        let own = causes.iter().filter(|(holder, when)| {
            let concerns = holder.as_ref().map_or(spell.kind == Kind::Pod, |h| *h == spell.name);
            concerns && when.start <= end && spell.from <= when.end
        });
        own.map(|(_, when)| when.start).min()
    }

    pub fn first_failover(&self, during: Range<Duration>) -> Option<Duration> {
        self.failovers.lock().iter().copied().find(|time| during.contains(time))
    }

    pub fn ended_without_cause(&self, spell: &ShownInterval) -> bool {
        spell.to.is_some_and(|end| self.first_cause(spell, end).is_none())
    }

    /// Whether another pod of the same election was marked next, though this one stayed healthy.
    /// A failover excuses that, since it can bring back the claim of an earlier successor.
    pub fn was_replaced_without_cause(&self, spell: &ShownInterval) -> bool {
        let election = |spell: &ShownInterval| spell.name.split('-').next().map(str::to_owned);
        let is_later = |other: &&ShownInterval| {
            other.kind == Kind::Pod && election(other) == election(spell) && other.from > spell.from
        };
        let next = self.spells.lock().iter().find(is_later).cloned();
        next.is_some_and(|next| {
            next.uid != spell.uid
                && self.first_cause(spell, next.from).is_none()
                && self.first_failover(spell.from..next.from).is_none()
        })
    }
}
