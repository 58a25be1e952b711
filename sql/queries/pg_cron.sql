-- Reading pg_cron. Nothing here writes.

-- name: pg_cron_extension
-- The library that runs is that of default_version, even before ALTER EXTENSION ... UPDATE.
SELECT installed_version, default_version FROM pg_available_extensions
WHERE name = 'pg_cron' AND installed_version IS NOT NULL;

-- name: pg_cron_access
SELECT current_user AS role, row_security_active('cron.job') AS hidden,
       coalesce(has_function_privilege(
           to_regprocedure('cron.alter_job(bigint,text,text,text,text,boolean)'), 'EXECUTE'),
           false) AS may_alter;

-- name: pg_cron_timezone
SELECT coalesce(current_setting('cron.timezone', true), '') AS timezone;

-- name: pg_cron_jobs
-- Whole rows: the columns differ between versions.
SELECT * FROM cron.job ORDER BY jobid;

-- name: imported_jobs
-- Today's jobs that have had one of these descriptions, even if it was edited since.
SELECT v.description, v.name, v.payload ->> 'statement' AS statement
FROM scheduler.job_versions v
WHERE v.description IN (SELECT unnest(%(descriptions)s::text[]))
  AND NOT EXISTS (SELECT FROM scheduler.job_versions later
                  WHERE later.name = v.name AND later.version >= v.version AND later.removed)
ORDER BY v.name;

-- name: which_server
SELECT %(address)s::text AS address, pg_postmaster_start_time() AS started_at,
       current_setting('port')::integer AS port, current_database() AS database;

-- name: daemon_identity
-- The role that owns the scheduler's tables, and the databases that it may connect to.
SELECT pg_get_userbyid(c.relowner) AS role,
       ARRAY(SELECT datname FROM pg_database d
             WHERE datallowconn AND has_database_privilege(c.relowner, d.oid, 'CONNECT')) AS databases
FROM pg_class c WHERE c.oid = 'scheduler.overview'::regclass;
