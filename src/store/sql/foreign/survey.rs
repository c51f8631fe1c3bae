//! Finding out how another program's table is made, and refusing one that cannot be shared.

use jiff::SignedDuration;

use super::Table;
use super::flavor::Flavor;
use super::layout::{IdType, TableLayout, TimeColumn};
use super::setting::Zone;
use super::statements::Statements;
use crate::lock::{Error, Result, printable};
use crate::store::Compatibility;
use crate::store::sql::Row;

pub(super) struct Column {
    pub(super) name: String,
    /// As the server spells it, such as `varchar(64)`.
    pub(super) kind: String,
    pub(super) needs_value: bool,
    /// The name of a unique index on this column alone.
    pub(super) unique_index: Option<String>,
}

impl Column {
    fn is_text(&self) -> bool {
        ["char", "text"].iter().any(|word| self.kind.contains(word))
    }

    pub(super) fn length(&self) -> Option<usize> {
        self.kind.split(['(', ')']).nth(1)?.parse().ok()
    }
}

impl Table {
    pub(super) async fn survey(&self) -> Result<TableLayout> {
        let (table, columns) = match self.flavor {
            Flavor::Postgres(_) => self.postgres_columns().await?,
            Flavor::MySql => self.mysql_columns().await?,
        };
        let layout = self.read_layout(table, &columns)?;
        if let Some(zone) = layout.until.zone.as_ref().or(layout.since.zone.as_ref())
            && self.select(&self.flavor.select_zone(zone)).await?.is_empty()
        {
            let (Zone::Named(zone) | Zone::Offset(zone)) = zone;
            return Err(self.refuse(&format!(
                "has the zone {zone}, which the server does not know: give an offset such as \
                 +08:00, or load the server's time zone tables"
            )));
        }
        // If the configured zone is too far west, ShedLock would see dlock's rows as expired.
        // ShedLock's recent rows then seem to come from the future, which reveals the mistake
        // before dlock takes any lock.
        let rows = Statements { flavor: &self.flavor, layout: &layout, locks: &[] };
        if let Some(statement) = rows.select_any_ahead()
            && let Some(row) = self.select(&statement).await?.first()
        {
            return Err(self.refuse_zone(SignedDuration::from_millis(row.parse(0)?)));
        }
        Ok(layout)
    }

    pub(super) fn refuse(&self, fault: &str) -> Error {
        let name = self.setting.path.join(".");
        Error::refused(
            printable(&format!("the {} table \"{name}\" {fault}", self.kind)).into_owned(),
        )
    }

    fn read_layout(&self, table: String, columns: &[Column]) -> Result<TableLayout> {
        let plain = |name: &str| name.replace('_', "").to_lowercase();
        let find = |wanted: &str| {
            let found = columns.iter().find(|column| plain(&column.name) == plain(wanted));
            found.ok_or_else(|| self.refuse(&format!("has no column {wanted}")))
        };
        let quoted = |column: &Column| self.flavor.identifier(&column.name);
        let mistyped = |column: &Column, needed: &str| {
            self.refuse(&format!("has {} of type {}, and not {needed}", column.name, column.kind))
        };
        let time = |column: &Column| {
            if !column.kind.starts_with("timestamp") && !column.kind.starts_with("datetime") {
                return Err(mistyped(column, "a timestamp"));
            }
            let is_instant = column.kind.ends_with("with time zone");
            if !is_instant && self.setting.zone.is_none() {
                return Err(self.refuse(&format!(
                    "keeps {} without a time zone: give the zone in which the other program \
                     writes it, as in {}?zone=UTC{}",
                    column.name,
                    self.setting.path.join("."),
                    self.zone_advice(),
                )));
            }
            let zone = self.setting.zone.clone().filter(|_| !is_instant);
            Ok(TimeColumn { column: quoted(column), zone })
        };
        let (name, since, until, owner) = match self.kind {
            Compatibility::ShedLock => {
                (find("name")?, find("locked_at")?, find("lock_until")?, Some(find("locked_by")?))
            }
            _ => (find("tag")?, find("create_at")?, find("expire_at")?, None),
        };
        if let Some(column) = [Some(name), owner].into_iter().flatten().find(|c| !c.is_text()) {
            return Err(mistyped(column, "text"));
        }
        let Some(index) = &name.unique_index else {
            return Err(self.refuse(&format!("has no unique index on {} alone", name.name)));
        };
        let id = find("id").ok().filter(|id| id.needs_value).map(|id| {
            let is_integer = id.kind.starts_with("int") || id.kind.starts_with("bigint");
            let values = match is_integer {
                true if id.kind.contains("unsigned") => IdType::Unsigned,
                true => IdType::Signed,
                false if id.is_text() || id.kind == "uuid" => IdType::Text,
                false => return Err(mistyped(id, "an integer, a UUID or text")),
            };
            Ok((quoted(id), values))
        });
        Ok(TableLayout {
            table,
            name: quoted(name),
            longest_name: name.length(),
            pads_names: name.kind.starts_with("character("),
            index: self.flavor.identifier(index),
            since: time(since)?,
            until: time(until)?,
            owner: owner.map(quoted),
            id: id.transpose()?,
        })
    }

    async fn postgres_columns(&self) -> Result<(String, Vec<Column>)> {
        // A name that was not quoted when the table was made is in lower case.
        let path = self.flavor.path(&self.setting.path);
        let (exact, folded) = (self.flavor.text(&path), self.flavor.text(&path.to_lowercase()));
        let statement = format!(
            "SELECT attname, format_type(atttypid, atttypmod), \
               attnotnull AND NOT atthasdef AND attidentity = '', \
               (SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = attrelid \
                 AND indisunique AND indisvalid AND indnkeyatts = 1 AND indkey[0] = attnum \
                 AND indpred IS NULL LIMIT 1), \
               attrelid::regclass::text \
             FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped \
               AND attrelid = coalesce(to_regclass({exact}), to_regclass({folded}));"
        );
        let rows = self.select(&statement).await?;
        let table = rows.first().ok_or_else(|| self.refuse("does not exist"))?.text(4)?;
        let read = |row: &Row| {
            let (name, kind) = (row.parse(0)?, row.parse(1)?);
            Ok(Column { name, kind, needs_value: row.flag(2)?, unique_index: row.parse(3).ok() })
        };
        Ok((table.to_owned(), rows.iter().map(read).collect::<Result<_>>()?))
    }

    async fn mysql_columns(&self) -> Result<(String, Vec<Column>)> {
        let table = self.flavor.path(&self.setting.path);
        let rows = self.select(&format!("SHOW COLUMNS FROM {table};")).await?;
        let parts = self.select(&format!("SHOW INDEX FROM {table} WHERE Non_unique = 0;")).await?;
        let is_alone =
            |part: &Row| parts.iter().filter(|other| other.text(2) == part.text(2)).count() == 1;
        let read = |row: &Row| {
            Ok(Column {
                name: row.parse(0)?,
                kind: row.text(1)?.to_lowercase(),
                needs_value: row.text(2)? == "NO"
                    && row.is_null(4)
                    && !row.text(5).is_ok_and(|extra| extra.contains("auto_increment")),
                // An index on a prefix does not count, since it would treat different names as the
                // same.
                unique_index: parts
                    .iter()
                    .find(|part| part.text(4) == row.text(0) && part.is_null(7) && is_alone(part))
                    .map(|part| part.parse(2))
                    .transpose()?,
            })
        };
        Ok((table, rows.iter().map(read).collect::<Result<_>>()?))
    }
}
