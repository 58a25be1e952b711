-- Installing and upgrading the schema.

-- name: schema_exists
SELECT EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
               WHERE n.nspname = 'scheduler' AND c.relname = 'overview');

-- name: schema_version
SELECT schema_version FROM scheduler.overview;

-- name: begin_migration
-- Read committed, so that whoever waited for the lock sees what its holder installed.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL search_path = pg_catalog, pg_temp;
SELECT pg_advisory_xact_lock(7306916068917079330);

-- name: note_migration
INSERT INTO scheduler.migration (version) VALUES ({version});

-- name: commit
COMMIT;
