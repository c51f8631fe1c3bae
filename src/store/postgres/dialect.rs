//! PostgreSQL's scripts.

use async_trait::async_trait;
use itertools::Itertools;

use super::SCHEMA;
use super::connect::Servers;
use crate::lock::{Key, Result, Version};
use crate::store::sql::{Answer, Connection, Dialect, Fault, Host, Marker, Survey, Swap, hex};
use crate::store::{Stored, Write};

/// A stricter default would check the marker as it was before the keys were locked.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;";
/// A primary changes neither its system identifier nor its timeline without a restart,
/// so this one cheap value vouches for both.
const BOOT: &str = "extract(epoch FROM pg_postmaster_start_time())::numeric";
const RECORD: &str = "encode(lock_key, 'hex'), version, encode(record, 'hex')";

impl Servers {
    /// A statement that selects the URL's schema until the transaction ends, or nothing.
    pub fn enter_schema(&self) -> String {
        let enter = |path| {
            let path = format!("convert_from({}, 'UTF8')", bytes(path));
            format!("SELECT set_config('search_path', {path}, true);")
        };
        self.search_path.as_ref().map(enter).unwrap_or_default()
    }
}

#[async_trait]
impl Dialect for Servers {
    fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        Servers::connect(self, host).await
    }

    fn create_schema(&self) -> String {
        SCHEMA.replacen(BEGIN, &format!("{BEGIN}{}", self.enter_schema()), 1)
    }

    fn select_facts(&self) -> String {
        // The control file's own timeline lags behind a promotion.
        format!(
            "{}SELECT timeline IS NOT NULL AND current_setting('transaction_read_only') = 'off', \
               'PostgreSQL ' || split_part(current_setting('server_version'), ' ', 1), \
               (pg_control_system()).system_identifier || '-' || timeline, {BOOT}, \
               (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, \
               current_setting('fsync') = 'on', timeline <> '00000001', \
               EXISTS (SELECT FROM pg_stat_get_wal_senders()) \
                 OR EXISTS (SELECT FROM pg_get_replication_slots()) \
             FROM (SELECT CASE WHEN NOT pg_is_in_recovery() \
               THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END AS timeline) AS wal;",
            self.enter_schema()
        )
    }

    fn select_marker(&self) -> String {
        format!("SELECT {}, EXISTS (SELECT FROM dlock_records) FROM dlock_state;", Marker::COLUMNS)
    }

    fn replace_marker(&self, survey: &Survey, marker: &Marker, floor: Option<Version>) -> String {
        // An offset commits with the marker, which `setval` would not.
        let lift = floor.map(|floor| {
            format!(
                ", (epoch_start, version_offset) = (SELECT start, start - drawn FROM \
                   nextval('dlock_versions') AS drawn, \
                   greatest({floor}, epoch_start + 1, version_offset + drawn) AS start)"
            )
        });
        format!(
            "{BEGIN}{}SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '5s';\
             UPDATE dlock_state SET {}{} WHERE {}; COMMIT;",
            self.enter_schema(),
            marker.assignments(),
            lift.unwrap_or_default(),
            is_unchanged(survey),
        )
    }

    fn write(&self, survey: &Survey, writes: &[&Write]) -> String {
        let lock_id =
            |write: &&Write| crc32fast::hash(write.key.as_stored().as_bytes()).cast_signed();
        let record = |write: &&Write| match &write.value {
            Some(value) => format!("\"{}\"", hex(value)),
            None => "NULL".into(),
        };
        format!(
            "{BEGIN}{}SELECT * FROM dlock_swap({}, {}, '{{{}}}', '{{{}}}', '{{{}}}', '{{{}}}');\
             COMMIT;",
            self.enter_schema(),
            survey.marker.revision,
            survey.facts.boot,
            writes.iter().map(lock_id).sorted_unstable().format(","),
            writes.iter().map(|write| hex(write.key.as_stored())).format(","),
            writes.iter().map(|write| write.expected.unwrap_or(0)).format(","),
            writes.iter().map(record).format(","),
        )
    }

    fn swaps(&self, writes: &[&Write], answers: &[Answer]) -> Result<Vec<Swap>> {
        let mut swaps = vec![Swap::Missed; writes.len()];
        let call = answers.get(1 + usize::from(self.search_path.is_some()));
        for row in call.iter().flat_map(|answer| &answer.rows) {
            let swap = match row.parse(1)? {
                version if !row.is_null(2) => {
                    Swap::Found(Some(Stored { version, value: row.bytes(2)?.into() }))
                }
                0 => Swap::Found(None),
                version => Swap::Made(version),
            };
            if let Some(place) = swaps.get_mut(row.parse::<usize>(0)?.wrapping_sub(1)) {
                *place = swap;
            }
        }
        Ok(swaps)
    }

    fn read(&self, survey: &Survey, keys: &[&Key]) -> String {
        format!(
            "{}SELECT {RECORD} FROM dlock_state LEFT JOIN dlock_records ON lock_key IN ({}) \
             WHERE {};",
            self.enter_schema(),
            keys.iter().map(|key| bytes(key.as_stored())).format(","),
            is_unchanged(survey),
        )
    }

    fn page(&self, from: &[u8], to: &[u8], limit: usize) -> String {
        format!(
            "{}SELECT {RECORD} FROM dlock_records WHERE lock_key >= {} AND lock_key < {} \
             ORDER BY lock_key LIMIT {limit};",
            self.enter_schema(),
            bytes(from),
            bytes(to),
        )
    }

    fn select_fenced(&self) -> &'static str {
        "SELECT WHERE current_setting('synchronous_standby_names') <> '';"
    }

    fn fencing_advice(&self) -> &'static str {
        "set synchronous_standby_names"
    }

    fn durability_advice(&self) -> &'static str {
        "set fsync = on"
    }
}

fn is_unchanged(survey: &Survey) -> String {
    format!("{} AND {BOOT} = {}", survey.marker.is_unchanged(), survey.facts.boot)
}

fn bytes(bytes: impl AsRef<[u8]>) -> String {
    format!(r"E'\\x{}'::bytea", hex(bytes))
}
