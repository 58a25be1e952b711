-- Setting up and cleaning the daemon's connections.

-- name: backend_pid
SELECT pg_catalog.pg_backend_pid();

-- name: own_search_path
-- For the rest of the round trip, in a session whose role may have put its own functions first.
SELECT pg_catalog.count(pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true));

-- name: as_login
-- For the rest of the round trip. Only the role that logged in may see and end its sessions.
SELECT count(set_config('role', 'none', true));

-- name: own_backend
SELECT json_build_object('pid', pid, 'role', usesysid::bigint,
                         'started', (extract(epoch FROM backend_start) * 1000000)::bigint)
FROM pg_stat_get_activity(pg_backend_pid());

-- name: mark_session
SELECT pg_catalog.count(pg_catalog.pg_try_advisory_lock_shared(%(mark)s, %(salt)s));

-- name: login_rights
SELECT json_build_object(
    'role', session_user,
    'daemon_is_member', pg_has_role(%(daemons_role)s::name, session_user, 'MEMBER'),
    'grant', format('GRANT %%I TO %%I', session_user, %(daemons_role)s));

-- name: in_recovery
SELECT pg_catalog.pg_is_in_recovery();

-- name: own_session
-- For the scheduler's own queries, whatever the role's defaults are. A daemon that freezes inside
-- a transaction loses it after idle_ms.
SELECT count(pg_catalog.set_config(name, value, false)) FROM (VALUES
    ('search_path', 'pg_catalog, pg_temp'),
    ('client_encoding', pg_catalog.current_setting('server_encoding')),
    ('DateStyle', 'ISO'),
    ('extra_float_digits', '1'),
    ('default_transaction_isolation', 'read committed'),
    ('synchronous_commit', CASE pg_catalog.current_setting('synchronous_commit')
        WHEN 'off' THEN 'on' ELSE pg_catalog.current_setting('synchronous_commit') END),
    ('statement_timeout', '0'),
    ('lock_timeout', '0'),
    ('idle_session_timeout', '0'),
    ('idle_in_transaction_session_timeout', %(idle_ms)s),
    ('jit', 'off')
) AS setting (name, value);

-- name: loop_session
-- Leaves the planner one way to run each of the loop's queries: see docs/architecture.md.
SELECT count(set_config(name, value, false)) FROM (VALUES
    ('enable_seqscan', 'off'),
    ('enable_bitmapscan', 'off'),
    ('enable_hashjoin', 'off'),
    ('enable_mergejoin', 'off'),
    ('enable_material', 'off'),
    ('enable_memoize', 'off'),
    ('plan_cache_mode', 'force_generic_plan'),
    ('max_parallel_workers_per_gather', '0'),
    ('work_mem', '32MB')
) AS setting (name, value);

-- name: listen
LISTEN scheduler;

-- name: installation
SELECT json_build_object('id', id, 'superuser', current_setting('is_superuser') = 'on',
                         'role', session_user)
FROM scheduler.installation;

-- name: apply_settings
SELECT pg_catalog.count(pg_catalog.set_config(key, value, false))
FROM pg_catalog.json_each_text(%(settings)s);

-- name: label
-- Not SET, of which pg_stat_statements would keep one entry for each firing. The answer is the first
-- column, and is JSON.
SELECT pg_catalog.set_config('scheduler.firing_id', %(firing_id)s, false),
       pg_catalog.set_config('scheduler.job_name', %(job_name)s, false),
       pg_catalog.set_config('scheduler.scheduled_for', %(scheduled_for)s, false),
       pg_catalog.set_config('application_name', %(application_name)s, false);

-- name: discard
DISCARD ALL;

-- name: discard_in_steps
-- DISCARD ALL must travel alone, so this is what PostgreSQL defines it as. The first line keeps a
-- job's default_transaction_deferrable from making it wait.
SET TRANSACTION NOT DEFERRABLE;
CLOSE ALL;
SET SESSION AUTHORIZATION DEFAULT;
RESET ALL;
DEALLOCATE ALL;
UNLISTEN *;
SELECT pg_catalog.pg_advisory_unlock_all();
DISCARD PLANS;
DISCARD TEMP;
DISCARD SEQUENCES;

-- name: begin
BEGIN;

-- name: rollback
ROLLBACK;
