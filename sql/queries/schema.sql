-- Installing and upgrading the schema. The upgrade itself is in ../upgrade/.

-- name: schema_exists
SELECT EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
               WHERE n.nspname = 'scheduler' AND c.relname = 'overview');

-- name: schema_version
SELECT schema_version FROM scheduler.overview;

-- name: has_cron_schema
SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger t JOIN pg_catalog.pg_proc p ON p.oid = t.tgfoid
               WHERE t.tgname = 'keep_jobids' AND p.pronamespace = pg_catalog.to_regnamespace('cron'));

-- name: begin_migration
-- Read committed, so that whoever waited for the lock sees what its holder installed.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL statement_timeout = 0;
SET LOCAL lock_timeout = 0;
SET LOCAL client_min_messages = warning;
DO $$ BEGIN SET LOCAL client_connection_check_interval = '1s';
      EXCEPTION WHEN OTHERS THEN NULL; END $$;  -- not every server allows it
SET LOCAL jit = off;
SELECT pg_advisory_xact_lock(7306916068917079330);

-- name: create_schema
CREATE SCHEMA IF NOT EXISTS scheduler;

-- name: note_migration
INSERT INTO scheduler.migration (version) VALUES ({version});

-- name: commit
COMMIT;
