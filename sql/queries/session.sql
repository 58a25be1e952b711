-- Setting up the daemon's connections, and what its handlers ask.

-- name: backend_pid
SELECT pg_catalog.pg_backend_pid();

-- name: own_session
-- For the scheduler's own queries, whatever the role's defaults are. A daemon that freezes inside
-- a transaction loses it after $1 ms.
SELECT pg_catalog.set_config(name, value, false) FROM (VALUES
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
    ('idle_in_transaction_session_timeout', $1),
    ('client_connection_check_interval', '1000'),
    ('jit', 'off')
) AS setting (name, value);

-- name: job_session
-- Behind a pooler, in place of start-up options: PgBouncer refuses some, and DISCARD undoes the rest.
SET application_name = $1; SET client_encoding = 'UTF8'; SET client_connection_check_interval = 1000;

-- name: discard
DISCARD ALL;

-- name: begin
BEGIN;

-- name: as_login
-- For the rest of the round trip. Only the role that logged in may end its sessions.
SET LOCAL ROLE NONE;

-- name: rollback
ROLLBACK;

-- name: apply_settings
SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text($1);

-- name: send_messages
SELECT to_json(scheduler_mq.send_many(ARRAY(SELECT json_array_elements_text($1)),
                                      ARRAY(SELECT json_array_elements_text($2)),
                                      ARRAY(SELECT json_array_elements_text($3))));

-- name: receiver_keys
SELECT json_object_agg(name, scheduler.key_for(name)) FROM json_array_elements_text($1) AS name;
