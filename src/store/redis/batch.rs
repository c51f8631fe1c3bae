//! A batch of steps as one call of `batch.lua`, and its answer as outcomes.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script, Value};

use super::layout::{self, HASH, RECORD_PREFIX};
use crate::lock::{Result, Version};
use crate::store::{Outcome, Step, Write, Written};

pub const SOURCE: &str = include_str!("batch.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Steps, and the conditions on which the server may do them.
pub struct Batch<'a> {
    pub steps: &'a [Step],
    /// Names the marker that `paused_for` and `written` come from.
    pub stamp: &'a str,
    /// The replication state to insist on; empty for any.
    pub replication: &'a str,
    pub proof: Proof,
    pub channel_prefix: &'a str,
    pub paused_for: Option<Duration>,
    /// What each write reports, but for its version.
    pub written: Written,
}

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

impl Batch<'_> {
    /// `with_source` is for a server that does not have the script yet.
    pub fn command(&self, with_source: bool) -> Cmd {
        let writes = || self.steps.iter().filter_map(|step| self.write(step));
        let record_bytes: usize = writes().flat_map(|write| &write.value).map(|v| v.len()).sum();
        let count = self.steps.len();
        let mut command = Cmd::with_capacity(12 + 3 * count, 256 + 96 * count + record_bytes);
        match with_source {
            true => command.arg("EVAL").arg(SOURCE),
            false => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        };
        let flags = match self.proof {
            // Only here is a write final as it is made. A waiter must not act on one that is not.
            Proof::Unneeded => "p",
            // WAIT proves nothing unless the connection has just written.
            Proof::Replicas(_) => "b",
            Proof::Witnesses => "",
        };
        let letters: Vec<u8> = self.steps.iter().map(|step| letter(self.write(step))).collect();
        command.arg(1).arg(HASH).arg(self.stamp).arg(self.replication).arg(flags);
        command.arg(self.channel_prefix).arg(letters).arg("stamp").arg("version");
        let mut field = String::from(RECORD_PREFIX);
        for step in self.steps {
            field.truncate(RECORD_PREFIX.len());
            field.push_str(step.key().as_stored());
            command.arg(&field);
        }
        for write in writes() {
            // None adds no argument.
            command.arg(write.expected.map(layout::digits).as_ref()).arg(write.value.as_deref());
        }
        command
    }

    /// The batch's version and each step's outcome; none if the answer is not the script's.
    pub fn outcomes(&self, answer: Value) -> Option<(Version, Vec<Result<Outcome>>)> {
        let written = |version| Ok(Outcome::Written(Written { version, ..self.written }));
        let mut answers = match answer {
            Value::Int(version) => {
                let version = version.try_into().ok()?;
                return Some((version, vec![written(version); self.steps.len()]));
            }
            Value::Array(answers) if answers.len() == self.steps.len() + 2 => answers.into_iter(),
            _ => return None,
        };
        let version: Version = redis::from_redis_value(answers.next()?).ok()?;
        let outcomes = self.steps.iter().zip(answers.skip(1)).map(|(step, answer)| {
            let found = match answer {
                Value::Int(1) => return Some(written(version)),
                Value::Nil => Ok(None),
                Value::BulkString(bytes) => layout::decode(bytes).map(Some),
                _ => return None,
            };
            Some(found.map(|found| match (step, self.paused_for) {
                (Step::Write(write), Some(left))
                    if write.expected == found.as_ref().map(|found| found.version) =>
                {
                    Outcome::Paused(left)
                }
                _ => Outcome::Current(found),
            }))
        });
        Some((version, outcomes.collect::<Option<_>>()?))
    }

    /// During a pause, a write that grants is sent as a read.
    fn write<'s>(&self, step: &'s Step) -> Option<&'s Write> {
        match step {
            Step::Write(write) if !(write.grants && self.paused_for.is_some()) => Some(write),
            _ => None,
        }
    }
}

/// What the script is to do: a write, or else a read.
fn letter(write: Option<&Write>) -> u8 {
    let Some(write) = write else { return b'r' };
    let letter = match (write.expected, &write.value) {
        (None, Some(_)) => b'c',
        (Some(_), Some(_)) => b'u',
        (Some(_), None) => b'd',
        (None, None) => b'e',
    };
    if write.notify { letter.to_ascii_uppercase() } else { letter }
}
