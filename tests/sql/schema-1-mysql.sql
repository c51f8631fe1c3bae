-- dlock's schema for MySQL and MariaDB, version 1. It is safe to run again.
-- A user needs SELECT, INSERT, UPDATE and DELETE on these three tables.

-- One row for each key that has claims.
CREATE TABLE IF NOT EXISTS dlock_records (
    lock_key VARBINARY(1024) NOT NULL PRIMARY KEY,
    version  BIGINT NOT NULL,
    record   MEDIUMBLOB NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Always empty. Its counter is the source of fencing tokens, so never truncate it.
CREATE TABLE IF NOT EXISTS dlock_versions (
    id      BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    checked BOOLEAN NOT NULL
) ENGINE = InnoDB;

-- One row, which dlock fills in at first use.
CREATE TABLE IF NOT EXISTS dlock_state (
    id               INTEGER NOT NULL PRIMARY KEY CHECK (id = 1),
    schema_version   INTEGER NOT NULL,
    revision         BIGINT NOT NULL DEFAULT 0,
    storage_id       VARCHAR(64) NOT NULL DEFAULT '',
    server           VARCHAR(64) NOT NULL DEFAULT '',
    boot             VARCHAR(64) NOT NULL DEFAULT '',
    epoch_start      BIGINT NOT NULL DEFAULT 0,
    paused           BOOLEAN NOT NULL DEFAULT FALSE,
    max_lease_ms     BIGINT NOT NULL DEFAULT 0,
    longest_lease_ms BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB CHARACTER SET = ascii;
INSERT INTO dlock_state (id, schema_version) VALUES (1, 1) ON DUPLICATE KEY UPDATE id = id;
