//! Encodes a batch of steps as one call of `batch.lua`, and decodes the reply into outcomes.

use std::sync::LazyLock;

use redis::{Cmd, Script, Value, cmd};

use super::connection::{Connection, unreachable};
use super::layout::{self, HASH, KEY_PREFIX};
use super::server_info::primary_state;
use crate::lock::{Error, Result, Version};
use crate::store::{Action, Entry, EntryId, Notify, Outcome, Read, Step};

/// A batch's fields go into one Redis command, to which Lua can pass at most 8,000 arguments.
pub(super) const MAX_BATCH: usize = 256;

const SOURCE: &str = concat!(include_str!("queue.lua"), include_str!("batch.lua"));
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
/// Enough for a step's field, its id and a typical claim.
const TYPICAL_STEP_BYTES: usize = 224;

/// A batch of steps, and the conditions under which the server may run them.
pub struct RedisBatch<'a> {
    pub steps: &'a [Step],
    /// The stamp that the server's marker must still have. None for a listing, which skips the
    /// check.
    pub stamp: Option<&'a str>,
    /// The replication state that the server must still have. Empty skips the check.
    pub replication: &'a str,
    /// How many replicas must acknowledge the batch.
    pub replicas: u32,
    pub channel_prefix: &'a str,
}

/// The server's reply to a batch.
pub struct BatchReply {
    /// No version above this has been given out.
    pub last_version: Version,
    /// How many replicas have the batch's writes, and every earlier write that the batch read.
    pub acks: u32,
    pub outcomes: Vec<Result<Outcome>>,
}

impl RedisBatch<'_> {
    /// Runs the batch. Returns `None`, with nothing written, if the marker or the replication state
    /// has changed.
    pub async fn send(&self, connection: &mut Connection) -> Result<Option<BatchReply>> {
        let mut sent = self.call(connection, false).await?;
        if matches!(&sent.0, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            sent = self.call(connection, true).await?;
        }
        match sent {
            (Value::Nil, _) => Ok(None),
            (error @ Value::ServerError(_), _) => connection.parse::<()>(error).map(|()| None),
            (answer, acks) => {
                self.reply(answer, acks).map(Some).ok_or_else(|| connection.unexpected())
            }
        }
    }

    /// Calls the script once. `with_source` sends its text, for a server that has not cached it.
    async fn call(&self, connection: &mut Connection, with_source: bool) -> Result<(Value, u32)> {
        if !connection.keeps_info_from_scripts || self.replication.is_empty() {
            let command = self.command(with_source, self.replication);
            return connection.call_and_wait(&command, self.replicas).await;
        }
        // This server does not let a script call INFO, so the replication state is checked just
        // after the script. A primary never returns to an earlier replication id, so an id that is
        // unchanged then was also unchanged during the script. If the state has changed, the batch
        // may have run, and fails as if its reply had been lost.
        connection.queue_with_wait(&self.command(with_source, ""), self.replicas);
        connection.queue(cmd("INFO").arg("replication"));
        let sent = connection.receive_with_acks(self.replicas).await?;
        let info: String = connection.receive_as().await?;
        if primary_state(&info).as_deref() != Some(self.replication) {
            return Err(unreachable(&connection.address, "changed its replication during a write"));
        }
        Ok(sent)
    }

    fn command(&self, with_source: bool, replication: &str) -> Cmd {
        let count = self.steps.len();
        let mut command = Cmd::with_capacity(12 + 3 * count, 256 + TYPICAL_STEP_BYTES * count);
        match with_source {
            true => command.arg("EVAL").arg(SOURCE),
            false => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        };
        let mode = match self.stamp {
            None => "list",
            // WAIT covers only this connection's own writes and what came before them, so the
            // script is made to write even in a batch of reads. The replicas then also acknowledge
            // the removals that those reads saw, on which a grant may depend.
            Some(_) if self.replicas > 0 => "write",
            Some(_) => "",
        };
        let (kinds, tells): (Vec<u8>, Vec<u8>) = self
            .steps
            .chunk_by(|a, b| a.key == b.key)
            .flat_map(|steps| steps.iter().map(|step| letters(step, steps.len() == 1)))
            .unzip();
        command.arg(1).arg(HASH).arg(self.stamp.unwrap_or("")).arg(replication).arg(mode);
        command.arg(self.channel_prefix).arg(kinds).arg(tells).arg("stamp").arg("version");
        let mut field = String::from(KEY_PREFIX);
        for step in self.steps {
            field.truncate(KEY_PREFIX.len());
            field.push_str(step.key.as_stored());
            command.arg(&field);
        }
        for step in self.steps {
            match &step.action {
                Action::Append { value, ahead_after: Some(0) } => command.arg(&value.bytes[..]),
                Action::Append { value, ahead_after } => {
                    let after = layout::digits(ahead_after.unwrap_or(Read::END));
                    command.arg(&after[..]).arg(&value.bytes[..])
                }
                Action::Update(id, value) | Action::MoveBack(id, value) => {
                    command.arg(&layout::encode_id(id)[..]).arg(&value.bytes[..])
                }
                Action::Remove(id) => command.arg(&layout::encode_id(id)[..]),
                Action::Read(read) => command.arg(range(read)),
            };
        }
        command
    }

    /// Decodes the script's answer. Returns `None` if the answer is malformed.
    fn reply(&self, answer: Value, acks: u32) -> Option<BatchReply> {
        let steps = self.steps.iter();
        let (last_version, outcomes) = match answer {
            Value::Int(before) => {
                let before: Version = before.try_into().ok()?;
                let outcomes = steps.map(|step| outcome(&step.action, before, Value::Int(1)));
                (before + 1, outcomes.collect::<Option<_>>()?)
            }
            Value::Array(answers) if answers.len() == steps.len() + 2 => {
                let mut answers = answers.into_iter();
                let mut version = || redis::from_redis_value::<Version>(answers.next()?).ok();
                let (before, after) = (version()?, version()?);
                let outcomes =
                    steps.zip(answers).map(|(step, answer)| outcome(&step.action, before, answer));
                (after, outcomes.collect::<Option<_>>()?)
            }
            _ => return None,
        };
        Some(BatchReply { last_version, acks, outcomes })
    }
}

/// The two letters that `batch.lua` takes for a step: its action, and when to publish the change.
/// `is_alone` says that the batch has no other step on the same key.
fn letters(step: &Step, is_alone: bool) -> (u8, u8) {
    let kind = match step.action {
        Action::Append { ahead_after: Some(0), .. } => b'a',
        Action::Append { .. } => b'b',
        Action::Update(..) => b'u',
        Action::MoveBack(..) => b'm',
        Action::Remove(_) => b'd',
        Action::Read(_) => b'r',
    };
    let tells = match step.notify {
        Notify::No => b'n',
        Notify::IfQueued => b'q',
        Notify::Always => b'a',
    };
    let is_simple = is_alone && step.notify != Notify::Always;
    (if is_simple { kind.to_ascii_uppercase() } else { kind }, tells)
}

fn range(read: &Read) -> Vec<u8> {
    let bounds = [read.after, read.up_to, read.limit.map_or(Read::END, |limit| limit as u64)];
    let mut range = bounds.map(|bound| layout::digits(bound.min(Read::END))).concat();
    if let Some(known) = &read.known {
        range.push(b'k');
        range.extend(known.iter().flat_map(|id| layout::digits(id.position)));
    }
    range
}

/// Decodes the answer to one step. `before` is the last version given out before the batch.
fn outcome(action: &Action, before: Version, answer: Value) -> Option<Result<Outcome>> {
    let (offset, ahead) = match (action, answer) {
        (_, Value::Int(-1)) => return Some(Err(damaged())),
        (Action::Read(_), Value::Array(found)) => return Some(entries(found).map(Outcome::Read)),
        (_, Value::Int(0)) => return Some(Ok(Outcome::Missed)),
        (_, Value::Int(offset)) => (offset, Vec::new()),
        (_, Value::Array(parts)) => match <[_; 2]>::try_from(parts).ok()? {
            [Value::Int(offset), Value::Array(ahead)] => (offset, ahead),
            _ => return None,
        },
        _ => return None,
    };
    let version = before.checked_add(offset.try_into().ok()?)?;
    let position = match action {
        Action::Read(_) => return None,
        Action::Remove(_) => return Some(Ok(Outcome::Removed)),
        Action::Update(id, _) => id.position,
        Action::Append { .. } | Action::MoveBack(..) => version,
    };
    let id = EntryId { position, version, ..EntryId::default() };
    let was_read = matches!(action, Action::Append { ahead_after: Some(_), .. });
    Some(entries(ahead).map(|ahead| Outcome::Written(id, was_read.then_some(ahead))))
}

fn entries(found: Vec<Value>) -> Result<Vec<Entry>> {
    let decode = |entry| match entry {
        Value::BulkString(bytes) => layout::decode_entry(bytes),
        _ => None,
    };
    found.into_iter().map(decode).collect::<Option<_>>().ok_or_else(damaged)
}

fn damaged() -> Error {
    Error::Corrupt(format!("the key's queue in the Redis hash {HASH} is damaged"))
}
