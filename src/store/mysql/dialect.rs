//! The scripts of MySQL and MariaDB. Only MySQL runs what is in `/*!80000 */`, and only MariaDB
//! what is in `/*M! */`.

use async_trait::async_trait;
use itertools::Itertools;

use super::literals::{bytes, text};
use super::write::{self, BEGIN, COMMIT, FORGET_DRAWN, POSITION_DRAWN};
use super::{SCHEMA, Servers};
use crate::lock::{Result, Token};
use crate::store::Read;
use crate::store::sql::{
    Connection, Dialect, Effect, Fault, HostPort, Marker, PositionRange, StatementResult, Survey,
    Write,
};

/// An expression that identifies the server. MariaDB has no UUID, but servers that replicate from
/// each other must have different ids.
const SERVER: &str =
    "/*!80000 @@server_uuid */ /*M! CONCAT(@@server_id, '-', CRC32(@@hostname)) */";
/// A suffix that identifies an Aurora instance, since those of one cluster may share a UUID. The
/// host name tells apart instances of the same name in different regions.
const AURORA_INSTANCE: &str = "COALESCE((SELECT \
      CONCAT('-aurora-', CRC32(variable_value), '-', CRC32(@@hostname) % 100000) \
    FROM /*!80000 performance_schema */ /*M! information_schema */.global_variables \
    WHERE variable_name = 'aurora_server_id'), '')";
/// The product's version, followed by a word such as `+galera` if several servers take writes.
const DESCRIPTION: &str = "CONCAT_WS(' ', VERSION(), @@version_comment, \
    (SELECT '+galera' FROM /*!80000 performance_schema */ /*M! information_schema */.global_status \
      WHERE variable_name = 'wsrep_cluster_size' AND variable_value <> '0') \
    /*!80000 , (SELECT IF(COUNT(*) = 2, '+multi-primary', NULL) \
      FROM performance_schema.global_variables \
      WHERE variable_name = 'group_replication_single_primary_mode' AND variable_value = 'OFF' \
        OR variable_name = 'group_replication_group_name' AND variable_value <> '') */)";
/// Semi-synchronous replication counts only if it never falls back to asynchronous.
const IS_SYNCHRONOUS: &str = "(SELECT COUNT(*) = 3 \
    FROM /*!80000 performance_schema */ /*M! information_schema */.global_variables \
    WHERE variable_name LIKE 'rpl_semi_sync%' AND ( \
      LOWER(variable_name) REGEXP '_(master|source)_(enabled|wait_no_)' AND variable_value = 'ON' \
      OR LOWER(variable_name) REGEXP '_(master|source)_timeout' \
        AND variable_value + 0 >= 4294967295))";
const SELECT_ENTRIES: &str =
    "SELECT HEX(lock_key), position, version, HEX(record) FROM dlock_records FORCE INDEX (PRIMARY)";

/// The session's settings. READ COMMITTED avoids gap locks, on which concurrent first claims of a
/// key would deadlock.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;\
    SET autocommit = 1, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', \
      time_zone = '+00:00', sql_safe_updates = 0, sql_select_limit = 1000000, \
      innodb_lock_wait_timeout = 2, lock_wait_timeout = 10, net_write_timeout = 2;";

#[async_trait]
impl Dialect for Servers {
    fn hosts(&self) -> &[HostPort] {
        &self.hosts
    }

    fn external_fencing(&self) -> Option<bool> {
        self.external_fencing
    }

    async fn connect(&self, host: usize) -> Result<Box<dyn Connection>, Fault> {
        Servers::connect(self, host).await
    }

    fn bytes(&self, value: &[u8]) -> String {
        bytes(value)
    }

    fn text(&self, value: &str) -> String {
        text(value)
    }

    fn transaction(&self, statements: &str) -> String {
        format!("{BEGIN}{statements}{COMMIT}")
    }

    fn roll_back(&self) -> String {
        format!("ROLLBACK;{COMMIT}")
    }

    fn create_schema(&self) -> String {
        SCHEMA.trim_end().to_owned()
    }

    fn select_has_column(&self, table: &str, column: &str) -> String {
        format!("SHOW COLUMNS FROM {table} LIKE '{column}';")
    }

    fn alter_schema(&self, shut_out: &str) -> String {
        // The first ALTER only checks the privilege, so that a user who lacks it shuts nobody out.
        // The last waits for every transaction that checked the marker before `shut_out`.
        format!(
            "ALTER TABLE dlock_records COMMENT = '';{shut_out}\
             ALTER TABLE dlock_records ADD position BIGINT NOT NULL AFTER lock_key, \
               ADD holder VARCHAR(253) CHARACTER SET utf8mb4 NOT NULL AFTER version, \
               ADD mode VARCHAR(9) CHARACTER SET ascii NOT NULL AFTER holder, \
               DROP PRIMARY KEY, ADD PRIMARY KEY (lock_key, position);"
        )
    }

    fn skip_positions(&self, count: u64) -> String {
        // Inserting an explicit id raises the counter above that id, and never lowers it.
        let id = format!("LAST_INSERT_ID() + {count}");
        format!(
            "INSERT INTO dlock_versions (checked) VALUES (TRUE);{FORGET_DRAWN}\
             INSERT IGNORE INTO dlock_versions VALUES ({id}, TRUE);\
             DELETE FROM dlock_versions WHERE id = {id};"
        )
    }

    fn select_facts(&self) -> String {
        // Uptime and UNIX_TIMESTAMP both count to the start of the statement, so their difference
        // gives the same boot time in every survey.
        format!(
            "{SESSION}SELECT NOT (@@read_only OR @@innodb_read_only), \
               CONCAT(IF(VERSION() LIKE '%MariaDB%', 'MariaDB ', 'MySQL '), \
                 SUBSTRING_INDEX(VERSION(), '-', 1)), \
               CONCAT({SERVER}, {AURORA_INSTANCE}), \
               (SELECT UNIX_TIMESTAMP() - CAST(variable_value AS SIGNED) \
                 FROM /*!80000 performance_schema */ /*M! information_schema */.global_status \
                 WHERE variable_name = 'Uptime'), \
               CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED), \
               @@innodb_flush_log_at_trx_commit IN (1, 3) AND (NOT @@log_bin OR @@sync_binlog = 1), \
               /*!80000 GTID_SUBTRACT(@@global.gtid_executed, \
                 CONCAT(@@server_uuid, ':1-9223372036854775806')) */ /*M! @@gtid_slave_pos */ <> '', \
               EXISTS (SELECT 1 FROM information_schema.processlist \
                 WHERE command LIKE 'Binlog Dump%'), \
               {IS_SYNCHRONOUS}, {SERVER}, \
               (SELECT COALESCE(MAX(CAST(UNIX_TIMESTAMP(create_time) AS SIGNED)), 0) \
                 FROM information_schema.tables \
                 WHERE table_schema = DATABASE() AND table_name = 'dlock_state'), \
               {DESCRIPTION};"
        )
    }

    fn select_version(&self) -> &'static str {
        "SELECT CONCAT(VERSION(), ' ', @@version_comment);"
    }

    fn replace_marker(&self, survey: &Survey, marker: &Marker, floor: Option<Token>) -> String {
        let (assignments, unchanged) = (marker.assignments(), is_unchanged(survey));
        let replace = format!("UPDATE dlock_state SET {assignments} WHERE {unchanged};");
        let Some(floor) = floor else { return replace };
        // If several processes race to replace the marker, only the winner matches this condition.
        // The others write nothing, and so do not wait for the disk.
        let won = format!("id = 1 AND revision = {}", marker.revision);
        let id = floor.max(survey.marker.epoch_start).div_ceil(2);
        self.transaction(&format!(
            "{replace}INSERT IGNORE INTO dlock_versions SELECT {id}, TRUE FROM dlock_state WHERE {won};\
             DELETE FROM dlock_versions WHERE id = {id};\
             INSERT INTO dlock_versions (checked) SELECT TRUE FROM dlock_state WHERE {won};\
             UPDATE dlock_state SET epoch_start = {POSITION_DRAWN} WHERE {won};{FORGET_DRAWN}"
        ))
    }

    fn max_positions(&self) -> usize {
        1
    }

    fn write(&self, survey: &Survey, writes: &[Write], _reads_follow: bool) -> String {
        write::script(&is_unchanged(survey), survey.marker.epoch_start, writes)
    }

    fn effects(
        &self,
        survey: &Survey,
        writes: &[Write],
        answers: &[StatementResult],
    ) -> Result<Vec<Effect>> {
        write::effects(survey.marker.epoch_start, writes, answers)
    }

    fn read(&self, survey: &Survey, ranges: &[PositionRange]) -> String {
        let within = |range: &PositionRange| {
            let mut condition = format!("lock_key = {}", bytes(range.key.as_stored()));
            if range.after > 0 || range.up_to < Read::END {
                condition += &format!(" AND position > {}", range.after);
                condition += &format!(" AND position <= {}", range.up_to);
            }
            condition
        };
        let mut selects = Vec::new();
        // Ranges with no limit share a SELECT, which costs far less than one for each.
        let whole = ranges.iter().filter(|range| range.limit.is_none()).map(within).join(" OR ");
        if !whole.is_empty() {
            selects.push(format!("{SELECT_ENTRIES} WHERE {whole}"));
        }
        selects.extend(ranges.iter().filter_map(|range| {
            let (limit, within) = (range.limit?, within(range));
            Some(format!("({SELECT_ENTRIES} WHERE {within} ORDER BY position LIMIT {limit})"))
        }));
        let unchanged = is_unchanged(survey);
        selects.push(format!("SELECT NULL, NULL, NULL, NULL FROM dlock_state WHERE {unchanged};"));
        selects.join(" UNION ALL ")
    }

    fn select_entries(&self, clauses: &str) -> String {
        format!("{SELECT_ENTRIES} {clauses};")
    }

    fn fencing_advice(&self) -> &'static str {
        "use semi-synchronous replication with a time-out of 4294967295"
    }

    fn durability_advice(&self) -> &'static str {
        "set innodb_flush_log_at_trx_commit = 1 and sync_binlog = 1"
    }
}

/// The condition that the marker and the server are as surveyed, and that the server is writable.
/// `read_only` must be checked here, because the server does not enforce it on privileged users. An
/// Aurora reader sets only `innodb_read_only`.
fn is_unchanged(Survey { facts, marker, .. }: &Survey) -> String {
    format!(
        "id = 1 AND {} AND NOT (@@read_only OR @@innodb_read_only) AND {SERVER} = '{}'",
        marker.is_unchanged(),
        facts.node
    )
}
