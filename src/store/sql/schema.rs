//! Making the tables, and upgrading them from schema version 1.
//!
//! MySQL cannot change a table within a transaction. So an upgrade is a series of steps, each of
//! which any process may repeat or carry on from:
//!
//! 1. The marker gets its new column. Then it gets the new schema version, which shuts earlier
//!    releases out, and the revision [`UPGRADING`], which keeps this release from using the tables
//!    yet.
//! 2. `dlock_records` gets its new columns. Each old record now has the position 0.
//! 3. Each old record is replaced by its entries, in the positions just above its version.
//! 4. The counter moves past those positions, and the marker gets an ordinary revision.

use super::dialect::SCRIPT_BYTES;
use super::survey::{SCHEMA_VERSION, ServerFacts, UPGRADING};
use super::{COLUMNS, Connection, Dialect, Fault, Marker, Row, describe};
use crate::lock::{Error, Result, Version};
use crate::store::Value;

const RECORDS_AT_ONCE: usize = 100;
/// More than the claims that one old record could hold.
const POSITIONS_PER_RECORD: u64 = 1 << 16;

/// Creates the tables, after checking that the server is a primary. A privileged user could
/// otherwise write to a read-only MySQL replica.
pub async fn create(dialect: &dyn Dialect, link: &mut dyn Connection) -> Result<(), Fault> {
    if !ServerFacts::take(dialect, link).await?.is_writable {
        return Err(ServerFacts::read_only());
    }
    link.run(dialect.create_schema()).await.map(drop).map_err(|fault| {
        name_remedy(fault, "create", "run `dlock init`, and grant this user access to them")
    })
}

/// Begins the upgrade, or carries on from wherever another process has got to.
pub async fn upgrade(dialect: &dyn Dialect, link: &mut dyn Connection) -> Result<(), Fault> {
    take_upgrade_steps(dialect, link).await.map_err(|fault| {
        name_remedy(fault, "upgrade", "run `dlock init`, which shuts earlier releases out")
    })
}

fn name_remedy(fault: Fault, work: &str, remedy: &str) -> Fault {
    match fault {
        Fault::Other(Error::Refused(why)) | Fault::Missing(why) => {
            Fault::Other(Error::Refused(why.reworded(format!(
                "cannot {work} dlock's tables ({why}): have an administrator {remedy}"
            ))))
        }
        fault => fault,
    }
}

async fn take_upgrade_steps(dialect: &dyn Dialect, link: &mut dyn Connection) -> Result<(), Fault> {
    if select(link, dialect.select_has_column("dlock_state", "history")).await?.is_empty() {
        let add = "ALTER TABLE dlock_state ADD history VARCHAR(2048) NOT NULL DEFAULT '';";
        link.run(dialect.transaction(add)).await?;
    }
    let shut_out = format!(
        "UPDATE dlock_state SET schema_version = {SCHEMA_VERSION}, revision = {UPGRADING} \
         WHERE schema_version = 1;"
    );
    let positions = select(link, dialect.select_has_column("dlock_records", "position")).await?;
    let script = match positions.is_empty() {
        true => dialect.alter_schema(&shut_out),
        false => dialect.transaction(&shut_out),
    };
    link.run(script).await?;

    let old_records = format!("WHERE position = 0 ORDER BY lock_key LIMIT {RECORDS_AT_ONCE}");
    loop {
        let mut statements = String::new();
        for row in select(link, dialect.select_entries(&old_records)).await? {
            if statements.len() < SCRIPT_BYTES {
                statements += &replace_record(dialect, &row)?;
            }
        }
        if statements.is_empty() {
            break;
        }
        link.run(dialect.transaction(&statements)).await?;
    }

    let finish = format!(
        "{}UPDATE dlock_state SET revision = {} WHERE revision = {UPGRADING};",
        dialect.skip_positions(POSITIONS_PER_RECORD),
        Marker::new_revision(),
    );
    link.run(dialect.transaction(&finish)).await.map(drop)
}

async fn select(link: &mut dyn Connection, script: String) -> Result<Vec<Row>, Fault> {
    Ok(link.run(script).await?.pop().unwrap_or_default().rows)
}

/// Statements that replace an old record by its entries, unless another process has done so.
fn replace_record(dialect: &dyn Dialect, row: &Row) -> Result<String> {
    let (key, version): (_, Version) = (dialect.bytes(&row.bytes(0)?), row.parse(2)?);
    let old = format!("lock_key = {key} AND position = 0 AND version = {version}");
    let columns = |(value, _): &(Value, bool)| {
        let (holder, mode) = describe(value);
        format!("{}, '{mode}', {}", dialect.text(&holder), dialect.bytes(&value.bytes))
    };
    let entries = match Value::from_format_1(&row.bytes(3)?, version) {
        Ok(values) => values.iter().map(columns).collect(),
        // A damaged record is kept as an unreadable entry, which blocks only its own key.
        Err(_) => vec!["'(damaged)', '', record".to_owned()],
    };
    // This update changes nothing, but locks the row. So if another process is replacing the same
    // record, the statements below either all find the row or all miss it.
    let mut statements = format!("UPDATE dlock_records SET version = version WHERE {old};");
    for (position, entry) in (version + 1..).zip(entries) {
        statements += &format!(
            "INSERT INTO dlock_records ({COLUMNS}) \
             SELECT lock_key, {position}, {position}, {entry} FROM dlock_records WHERE {old};"
        );
    }
    Ok(statements + &format!("DELETE FROM dlock_records WHERE {old};"))
}
