//! Compare-and-swap as plain statements, sent together.
//!
//! Versions come from an `AUTO_INCREMENT` counter, which nobody holds until a commit as they would
//! a row. They are even, so that a delete can take the odd one after its record's without drawing.

use std::collections::HashMap;

use itertools::Itertools;

use super::dialect::bytes;
use crate::lock::{Error, Result, Version};
use crate::store::Write;
use crate::store::sql::{Answer, Swap};

/// An error ends a script and leaves its transaction open. If the client is dead by then, only
/// this time-out frees its locks.
pub const BEGIN: &str = "SET autocommit = 0, wait_timeout = 2;";
/// Turning autocommit on commits.
pub const COMMIT: &str = "SET autocommit = 1, wait_timeout = 3600;";
/// Its value is the check of the marker. One that fails gives a null, which the column refuses.
const DRAW: &str = "INSERT INTO dlock_versions (checked)";
pub const VERSION_DRAWN: &str = "2 * LAST_INSERT_ID()";
pub const FORGET_DRAWN: &str = "DELETE FROM dlock_versions WHERE id = LAST_INSERT_ID();";

/// The script for writes that are sorted by key. `unchanged` is a condition on `dlock_state`.
pub fn script(unchanged: &str, writes: &[&Write]) -> String {
    let check = format!("(SELECT TRUE FROM dlock_state WHERE {unchanged})");
    let [write] = writes else { return batch(&check, writes) };
    let is_expected = format!("lock_key = {} AND version = {}", key(write), expected(write));
    let Some(value) = &write.value else {
        return format!("DELETE FROM dlock_records WHERE {is_expected} AND {check};");
    };
    // A write that misses draws nothing, and so has nothing to commit and no disk to wait for.
    let lock = if write.expected.is_none() { lock(writes) } else { String::new() };
    format!(
        "{BEGIN}{lock}{DRAW} SELECT {check} FROM dlock_records WHERE {is_expected} FOR UPDATE;\
         UPDATE dlock_records SET version = {VERSION_DRAWN}, record = {} \
           WHERE {is_expected} AND ROW_COUNT() = 1;\
         {FORGET_DRAWN}{COMMIT}",
        bytes(value),
    )
}

/// Locks each key, with a row of version 0 where there is none. No such row is ever committed.
///
/// Without it a create could draw its version, stall, and land after another session has created
/// and deleted the key with a higher one.
fn lock(writes: &[&Write]) -> String {
    format!(
        "INSERT INTO dlock_records VALUES {} ON DUPLICATE KEY UPDATE version = version;",
        writes.iter().map(|write| format!("({},0,'')", key(write))).format(","),
    )
}

fn batch(check: &str, writes: &[&Write]) -> String {
    let mut script = format!(
        "{BEGIN}{}{DRAW} VALUES ({check});\
         SELECT HEX(lock_key), version FROM dlock_records WHERE lock_key IN ({});",
        lock(writes),
        writes.iter().map(|write| key(write)).format(","),
    );
    let row = |write: &&Write| {
        Some(format!("({},{},{})", key(write), expected(write), bytes(write.value.as_ref()?)))
    };
    let rows = writes.iter().filter_map(row).join(",");
    if !rows.is_empty() {
        script += &format!(
            "INSERT INTO dlock_records VALUES {rows} ON DUPLICATE KEY UPDATE \
               record = IF(version = VALUES(version), VALUES(record), record), \
               version = IF(version = VALUES(version), {VERSION_DRAWN}, version);"
        );
    }
    // What is to be deleted, and the rows of version 0 that no create has filled in.
    let doomed = |write: &&Write| match (&write.value, write.expected) {
        (Some(_), None) => None,
        (Some(_), Some(_)) => Some(format!("lock_key = {} AND version = 0", key(write))),
        (None, _) => {
            Some(format!("lock_key = {} AND version IN (0,{})", key(write), expected(write)))
        }
    };
    let doomed = writes.iter().filter_map(doomed).join(" OR ");
    if !doomed.is_empty() {
        // A scan, which a small table invites, would wait for other sessions' rows.
        script += &format!(
            "DELETE dlock_records FROM dlock_records FORCE INDEX (PRIMARY) WHERE {doomed};"
        );
    }
    script + FORGET_DRAWN + COMMIT
}

/// Reads the answers to [`script`].
pub fn swaps(writes: &[&Write], answers: &[Answer]) -> Result<Vec<Swap>> {
    let answer = |index: usize| {
        answers.get(index).ok_or_else(|| Error::Refused("a statement got no answer".into()))
    };
    let made = |write: &Write, draw: usize| match write.value {
        Some(_) => answer(draw).map(|draw| Swap::Made(2 * draw.insert_id)),
        None => Ok(Swap::Made(expected(write) + 1)),
    };
    if let [write] = writes {
        let draw = 1 + usize::from(write.expected.is_none());
        let change = answer(if write.value.is_some() { draw + 1 } else { 0 })?;
        return Ok(vec![if change.rows_affected == 1 { made(write, draw)? } else { Swap::Missed }]);
    }
    let (draw, select) = (2, 3);
    let found = answer(select)?.rows.iter().map(|row| Ok((row.bytes(0)?, row.parse(1).ok())));
    let found: HashMap<Vec<u8>, Option<Version>> = found.collect::<Result<_>>()?;
    let swap = |write: &&Write| match found.get(write.key.as_stored().as_bytes()) {
        Some(Some(0)) if write.expected.is_some() || write.value.is_none() => Ok(Swap::Found(None)),
        Some(&version) if version == Some(expected(write)) => made(write, draw),
        _ => Ok(Swap::Missed),
    };
    writes.iter().map(swap).collect()
}

fn key(write: &Write) -> String {
    bytes(write.key.as_stored())
}

fn expected(write: &Write) -> Version {
    write.expected.unwrap_or(0)
}
