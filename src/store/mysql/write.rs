//! A batch of writes as plain statements, sent together.
//!
//! Positions come from an `AUTO_INCREMENT` counter, because a counter in a row would stay locked
//! until each commit. A transaction draws one number, and all of its keys get that position.

use std::collections::HashSet;

use itertools::Itertools;

use super::literals::{bytes, text};
use crate::lock::{Error, Result, Token};
use crate::store::EntryId;
use crate::store::sql::{COLUMNS, Effect, StatementResult, Write, describe};

/// Begins a transaction, with a short idle time-out. An error ends a script and leaves its
/// transaction open. If the client has died by then, only this time-out frees its locks.
pub const BEGIN: &str = "SET autocommit = 0, wait_timeout = 2;";
/// Commits by turning autocommit back on, and restores a long idle time-out.
pub const COMMIT: &str = "SET autocommit = 1, wait_timeout = 3600;";
/// The position that the transaction drew. It is twice the counter, because schema version 1
/// doubled the counter and new tokens must stay above those.
pub const POSITION_DRAWN: &str = "2 * LAST_INSERT_ID()";
pub const FORGET_DRAWN: &str = "DELETE FROM dlock_versions WHERE id = LAST_INSERT_ID();";
/// Keys are hashed onto this many lock rows, which is enough that two batches seldom need the same
/// one.
const LOCK_ROWS: u32 = 1 << 16;
/// The index is forced because the optimizer would scan a small table, and a scan waits for rows
/// that other sessions have locked.
const TABLE: &str = "dlock_records FORCE INDEX (PRIMARY)";

/// The script for the writes. `unchanged` is a condition on `dlock_state`.
pub fn script(unchanged: &str, epoch_start: Token, writes: &[Write]) -> String {
    let check = format!("(SELECT TRUE FROM dlock_state WHERE {unchanged})");
    let next_version = format!("GREATEST(version + 1, {epoch_start})");
    if let Some(write) = lone_change(writes) {
        let change = match write.value {
            Some(value) => format!(
                "UPDATE dlock_records SET version = {next_version}, record = {}",
                bytes(&value.bytes)
            ),
            None => "DELETE FROM dlock_records".into(),
        };
        return format!("{change} WHERE {} AND {check};", any_of(writes));
    }

    let mut script = format!("{BEGIN}{}", lock_keys_and_draw(&check, writes));
    // This locks the rows in order, and its answer says which of them are as expected.
    let old = any_of(writes);
    if !old.is_empty() {
        script += &format!("SELECT HEX(lock_key), position FROM {TABLE} WHERE {old} FOR UPDATE;");
    }
    // If the counter was reset, this gives a null. The column refuses it, which aborts the script.
    let position = format!("IF({POSITION_DRAWN} > {epoch_start}, {POSITION_DRAWN}, NULL)");
    let (mut new_rows, mut records) = (Vec::new(), String::new());
    let (mut updates, mut removals) = (Vec::new(), Vec::new());
    for write in writes {
        let Some(value) = write.value else {
            removals.push(*write);
            continue;
        };
        let record = bytes(&value.bytes);
        match (write.old, write.draw) {
            (None, _) => {
                let (key, (holder, mode)) = (bytes(write.key.as_stored()), describe(value));
                let holder = text(&holder);
                new_rows.push(format!(
                    "({key},{position},{POSITION_DRAWN},{holder},'{mode}',{record})"
                ));
            }
            (Some(old), None) => {
                records += &format!(" WHEN {} THEN {record}", is_row(write, old));
                updates.push(*write);
            }
            (Some(old), Some(_)) => {
                script += &format!(
                    "UPDATE dlock_records SET position = {position}, record = {record}, \
                       version = GREATEST(version + 1, {POSITION_DRAWN}) WHERE {};",
                    is_row(write, old)
                );
            }
        }
    }
    if !new_rows.is_empty() {
        script += &format!("INSERT INTO dlock_records ({COLUMNS}) VALUES {};", new_rows.join(","));
    }
    if !updates.is_empty() {
        script += &format!(
            "UPDATE {TABLE} SET record = CASE{records} END, version = {next_version} WHERE {};",
            any_of(&updates)
        );
    }
    if !removals.is_empty() {
        script += &format!("DELETE dlock_records FROM {TABLE} WHERE {};", any_of(&removals));
    }
    script + FORGET_DRAWN + COMMIT
}

/// The batch's only write, if that is a renewal or a removal. One statement is enough for it.
fn lone_change<'a>(writes: &'a [Write<'a>]) -> Option<&'a Write<'a>> {
    writes.iter().exactly_one().ok().filter(|write| write.draw.is_none())
}

/// Draws the transaction's position. Each key that gets it stays locked until the commit, so that
/// the key's positions become visible in order. An empty key has no row to lock, so its lock is a
/// row of `dlock_versions`, which is created when first needed.
///
/// The server inserts the rows in order, and draws a number only for the last, when it holds every
/// lock. That row's value is the check of the marker. A failed check gives a null, which the column
/// refuses, and that aborts the script.
fn lock_keys_and_draw(check: &str, writes: &[Write]) -> String {
    let drawing = writes.iter().filter(|write| write.draw.is_some());
    let ids = drawing.map(|write| 1 + write.key_lock() % LOCK_ROWS);
    let locks = ids.sorted_unstable().dedup().map(|id| format!("(-{id},TRUE),")).join("");
    format!(
        "INSERT INTO dlock_versions VALUES {locks}(NULL,{check}) \
         ON DUPLICATE KEY UPDATE checked = TRUE;"
    )
}

fn is_row(write: &Write, EntryId { position, version, .. }: &EntryId) -> String {
    let key = bytes(write.key.as_stored());
    format!("position = {position} AND lock_key = {key} AND version = {version}")
}

/// The condition that a row is one that the writes expect.
fn any_of(writes: &[Write]) -> String {
    writes.iter().filter_map(|write| Some(is_row(write, write.old?))).join(" OR ")
}

/// Reads the answers to [`script`].
pub fn effects(
    epoch_start: Token,
    writes: &[Write],
    answers: &[StatementResult],
) -> Result<Vec<Effect>> {
    let answer = |index: usize| {
        answers.get(index).ok_or_else(|| Error::Refused("a statement got no answer".into()))
    };
    let made = |write: &Write, drawn: Token| {
        let position = write.old.filter(|_| write.draw.is_none()).map_or(drawn, |old| old.position);
        let version = write.old.map_or(0, |old| old.version + 1).max(epoch_start).max(position);
        Effect::Made { position, version, queued: false }
    };
    if let Some(write) = lone_change(writes) {
        let was_made = answer(0)?.rows_affected == 1;
        return Ok(vec![if was_made { made(write, 0) } else { Effect::NotMade }]);
    }
    let (draw, select) = (answer(1)?, answer(2)?);
    let found = select.rows.iter().map(|row| Ok((row.bytes(0)?, row.parse(1)?)));
    let found: HashSet<(Vec<u8>, Token)> = found.collect::<Result<_>>()?;
    let effect = |write: &Write| match write.old {
        Some(old) if !found.contains(&(write.key.as_stored().into(), old.position)) => {
            Effect::Missed
        }
        _ => made(write, 2 * draw.insert_id),
    };
    Ok(writes.iter().map(effect).collect())
}
