-- dlock's schema for PostgreSQL, version 1. It is safe to run again.
-- A user who does not own it needs:
--   GRANT SELECT, INSERT, UPDATE, DELETE ON dlock_records, dlock_state TO the_user;
--   GRANT USAGE ON SEQUENCE dlock_versions TO the_user;
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL client_min_messages = warning;

-- IF NOT EXISTS alone fails when two sessions race.
DO $$ BEGIN PERFORM pg_advisory_xact_lock(1684828002, 0); END $$;

-- One row for each key that has claims.
CREATE TABLE IF NOT EXISTS dlock_records (
    lock_key bytea PRIMARY KEY,
    version  bigint NOT NULL,
    record   bytea NOT NULL
) WITH (
    fillfactor = 50,
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 1000,
    vacuum_truncate = false
);

-- With a cache, sessions would draw fencing tokens out of order.
CREATE SEQUENCE IF NOT EXISTS dlock_versions CACHE 1;

-- One row, which dlock fills in at first use.
CREATE TABLE IF NOT EXISTS dlock_state (
    id               integer PRIMARY KEY CHECK (id = 1),
    schema_version   integer NOT NULL,
    revision         bigint NOT NULL DEFAULT 0,
    storage_id       text NOT NULL DEFAULT '',
    server           text NOT NULL DEFAULT '',
    boot             text NOT NULL DEFAULT '',
    epoch_start      bigint NOT NULL DEFAULT 0,
    version_offset   bigint NOT NULL DEFAULT 0,
    paused           boolean NOT NULL DEFAULT false,
    max_lease_ms     bigint NOT NULL DEFAULT 0,
    longest_lease_ms bigint NOT NULL DEFAULT 0
);
INSERT INTO dlock_state (id, schema_version) VALUES (1, 1) ON CONFLICT DO NOTHING;

-- Compare-and-swap for a batch. Keys and records are in hexadecimal. An expected version of 0
-- creates, and a null record deletes. Each row of the result is one of:
--   (step, version, null)    written
--   (step, version, record)  not written, because this record is there
--   (step, 0, null)          not written, because no record is there
-- A step without a row was not written either.
CREATE OR REPLACE FUNCTION dlock_swap(
    known_revision bigint, known_boot numeric,
    lock_ids integer[], keys text[], expected bigint[], records text[]
) RETURNS TABLE (step integer, step_version bigint, step_record text)
LANGUAGE plpgsql
SET lock_timeout = '2s'
-- A plan made while the table was empty is kept when it has grown.
SET enable_seqscan = off
SET jit = off
AS $$
DECLARE
    lock_id integer;
    this_key bytea;
    base bigint;
BEGIN
    -- Lock before drawing. Otherwise a write could draw its version, stall, and land after
    -- another session has created and deleted the key with a higher one.
    FOREACH lock_id IN ARRAY lock_ids LOOP
        PERFORM pg_advisory_xact_lock(1684828003, lock_id);
    END LOOP;

    SELECT version_offset INTO base FROM dlock_state
    WHERE id = 1 AND schema_version = 1 AND revision = known_revision;
    IF NOT FOUND OR extract(epoch FROM pg_postmaster_start_time())::numeric <> known_boot THEN
        RAISE EXCEPTION 'the server or dlock_state has changed' USING ERRCODE = '40001';
    END IF;

    IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;

    FOR i IN 1 .. cardinality(keys) LOOP
        step := i;
        step_version := base + nextval('dlock_versions');
        step_record := NULL;
        this_key := decode(keys[i], 'hex');
        IF records[i] IS NULL THEN
            DELETE FROM dlock_records WHERE lock_key = this_key AND version = expected[i];
        ELSIF expected[i] = 0 THEN
            INSERT INTO dlock_records VALUES (this_key, step_version, decode(records[i], 'hex'))
            ON CONFLICT DO NOTHING;
        ELSE
            UPDATE dlock_records SET version = step_version, record = decode(records[i], 'hex')
            WHERE lock_key = this_key AND version = expected[i];
        END IF;
        IF NOT FOUND THEN
            SELECT version, encode(record, 'hex') INTO step_version, step_record
            FROM dlock_records WHERE lock_key = this_key;
            step_version := coalesce(step_version, 0);
            -- The result is sent before the commit. It must fit in the socket's buffer, or a
            -- client that stops reading would keep its locks.
            CONTINUE WHEN octet_length(step_record) > 32768 / cardinality(keys);
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;

COMMIT;
