//! The scripts of MySQL and MariaDB. Only MySQL runs what is in `/*!80000 */`, and only MariaDB
//! what is in `/*M! */`.

use async_trait::async_trait;
use itertools::Itertools;

use super::write::{self, BEGIN, COMMIT, FORGET_DRAWN, VERSION_DRAWN};
use super::{SCHEMA, Servers};
use crate::lock::{Key, Result, Version};
use crate::store::Write;
use crate::store::sql::{Answer, Connection, Dialect, Fault, Host, Marker, Survey, Swap, hex};

/// MariaDB has no UUID, but the servers that replicate together differ in their ids.
const SERVER: &str =
    "/*!80000 @@server_uuid */ /*M! CONCAT(@@server_id, '-', CRC32(@@hostname)) */";
const RECORD: &str = "HEX(lock_key), version, HEX(record)";

/// READ COMMITTED takes no gap locks, on which the first claims of a key would deadlock.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;\
    SET autocommit = 1, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', \
      time_zone = '+00:00', sql_safe_updates = 0, sql_select_limit = 1000000, \
      innodb_lock_wait_timeout = 2, lock_wait_timeout = 10, net_write_timeout = 2;";

#[async_trait]
impl Dialect for Servers {
    fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        Servers::connect(self, host).await
    }

    fn create_schema(&self) -> String {
        SCHEMA.trim_end().to_owned()
    }

    fn select_facts(&self) -> String {
        // Uptime counts to the start of the statement, as UNIX_TIMESTAMP does, so the boot is exact.
        format!(
            "{SESSION}SELECT NOT @@read_only, \
               CONCAT(IF(VERSION() LIKE '%MariaDB%', 'MariaDB ', 'MySQL '), \
                 SUBSTRING_INDEX(VERSION(), '-', 1)), \
               {SERVER}, \
               (SELECT UNIX_TIMESTAMP() - CAST(variable_value AS SIGNED) \
                 FROM /*!80000 performance_schema */ /*M! information_schema */.global_status \
                 WHERE variable_name = 'Uptime'), \
               CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED), \
               @@innodb_flush_log_at_trx_commit IN (1, 3) AND (NOT @@log_bin OR @@sync_binlog = 1), \
               /*!80000 GTID_SUBTRACT(@@global.gtid_executed, \
                 CONCAT(@@server_uuid, ':1-9223372036854775806')) */ /*M! @@gtid_slave_pos */ <> '', \
               EXISTS (SELECT 1 FROM information_schema.processlist \
                 WHERE command LIKE 'Binlog Dump%');"
        )
    }

    fn select_marker(&self) -> String {
        format!(
            "SELECT {}, EXISTS (SELECT 1 FROM dlock_records) FROM dlock_state;",
            Marker::COLUMNS
        )
    }

    fn replace_marker(&self, survey: &Survey, marker: &Marker, floor: Option<Version>) -> String {
        let (assignments, unchanged) = (marker.assignments(), is_unchanged(survey));
        let Some(floor) = floor else {
            return format!("UPDATE dlock_state SET {assignments} WHERE {unchanged};");
        };
        // Inserting an id lifts the counter above it, and never lowers it.
        let id = floor.max(survey.marker.epoch_start).div_ceil(2);
        format!(
            "{BEGIN}INSERT IGNORE INTO dlock_versions VALUES ({id}, TRUE);\
             DELETE FROM dlock_versions WHERE id = {id};\
             INSERT INTO dlock_versions (checked) VALUES (TRUE);\
             UPDATE dlock_state SET {assignments}, epoch_start = {VERSION_DRAWN} WHERE {unchanged};\
             {FORGET_DRAWN}{COMMIT}"
        )
    }

    fn write(&self, survey: &Survey, writes: &[&Write]) -> String {
        write::script(&is_unchanged(survey), writes)
    }

    fn swaps(&self, writes: &[&Write], answers: &[Answer]) -> Result<Vec<Swap>> {
        write::swaps(writes, answers)
    }

    fn read(&self, survey: &Survey, keys: &[&Key]) -> String {
        format!(
            "SELECT {RECORD} FROM dlock_state LEFT JOIN dlock_records ON lock_key IN ({}) WHERE {};",
            keys.iter().map(|key| bytes(key.as_stored())).format(","),
            is_unchanged(survey),
        )
    }

    fn page(&self, from: &[u8], to: &[u8], limit: usize) -> String {
        format!(
            "SELECT {RECORD} FROM dlock_records WHERE lock_key >= {} AND lock_key < {} \
             ORDER BY lock_key LIMIT {limit};",
            bytes(from),
            bytes(to),
        )
    }

    fn select_fenced(&self) -> &'static str {
        // Semi-synchronous replication fences only if it never falls back to asynchronous.
        "SELECT COUNT(*) \
         FROM /*!80000 performance_schema */ /*M! information_schema */.global_variables \
         WHERE LOWER(variable_name) REGEXP '^rpl_semi_sync_(master|source)_(enabled|wait_no_)' \
             AND variable_value = 'ON' \
           OR LOWER(variable_name) REGEXP '^rpl_semi_sync_(master|source)_timeout' \
             AND variable_value + 0 >= 4294967295 \
         HAVING COUNT(*) = 3;"
    }

    fn fencing_advice(&self) -> &'static str {
        "use semi-synchronous replication with a time-out of 4294967295"
    }

    fn durability_advice(&self) -> &'static str {
        "set innodb_flush_log_at_trx_commit = 1 and sync_binlog = 1"
    }
}

/// `read_only` is checked because it does not bind privileged users.
fn is_unchanged(Survey { facts, marker, .. }: &Survey) -> String {
    format!(
        "id = 1 AND {} AND NOT @@read_only AND {SERVER} = '{}'",
        marker.is_unchanged(),
        facts.server
    )
}

pub(super) fn bytes(bytes: impl AsRef<[u8]>) -> String {
    format!("x'{}'", hex(bytes))
}
