//! What the API server showed, and when: the marks on pods, and `Acquired` on `holder` locks.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;

use super::api_server::Kind;
use crate::history::Work;
use crate::machine::World;

#[derive(Default)]
pub struct Witness {
    spells: Mutex<Vec<Spell>>,
    /// Whose grant had good cause to end, and when. No name stands for every pod.
    causes: Mutex<Vec<(Option<String>, Range<Duration>)>>,
}

/// The time for which one object showed one token.
#[derive(Clone)]
pub struct Spell {
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    pub token: u64,
    pub from: Duration,
    pub to: Option<Duration>,
}

impl Spell {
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
    let mut conditions = lock["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == "Acquired").unwrap_or(&Value::Null)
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

impl Witness {
    pub fn see(&self, kind: Kind, object: &Value, exists: bool, world: &World) {
        let now = world.now();
        let [name, uid] = ["name", "uid"].map(|field| object["metadata"][field].as_str().unwrap());
        let (mut spells, token) = (self.spells.lock(), token(kind, object).filter(|_| exists));
        match spells.iter_mut().find(|spell| spell.to.is_none() && spell.uid == uid) {
            Some(spell) if Some(spell.token) == token => return,
            Some(spell) => {
                spell.to = Some(now);
                world.tell(&format!("  {name} no longer shows token {}", spell.token));
            }
            None => {}
        }
        token.inspect(|token| world.tell(&format!("  {name} shows token {token}")));
        let (name, uid) = (name.to_owned(), uid.to_owned());
        spells.extend(token.map(|token| Spell { kind, name, uid, token, from: now, to: None }));
    }

    pub fn grants(&self) -> usize {
        self.spells.lock().len()
    }

    pub fn spells_of(&self, uid: &str) -> Vec<Spell> {
        self.spells.lock().iter().filter(|spell| spell.uid == uid).cloned().collect()
    }

    pub fn marked(&self) -> Vec<Spell> {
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

    pub fn ended_without_cause(&self, spell: &Spell) -> bool {
        let Some(end) = spell.to else { return false };
        !self.causes.lock().iter().any(|(holder, when)| {
            let concerns = holder.as_ref().map_or(spell.kind == Kind::Pod, |h| *h == spell.name);
            concerns && when.start <= end && spell.from <= when.end
        })
    }
}
