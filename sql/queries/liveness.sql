-- Which daemons are alive, and what becomes of one that is not.

-- name: beat
-- First in every transaction: while it holds the daemon's row, nobody declares the daemon dead.
INSERT INTO scheduler.daemon (id, host, pid, version, started_at, seen_at, links, draining)
VALUES (%(daemon)s::text, %(host)s::text, %(pid)s::integer, %(version)s::text,
        now() - make_interval(secs => %(age)s::float8), now(), %(links)s::jsonb, %(draining)s::boolean)
ON CONFLICT (id) DO UPDATE
SET seen_at = excluded.seen_at, links = excluded.links, draining = excluded.draining;

-- name: daemon_news
-- A statement of its own, so that it sees an upgrade that the heartbeat has waited for.
SELECT json_build_object(
    'now', date_part('epoch', now()),
    'schema_version', (SELECT max(version) FROM scheduler.migration),
    'backend_pid', pg_backend_pid(),
    'cancellations', (SELECT json_object_agg(firing_id, cancelled_by) FROM scheduler.cancellation));

-- name: sign_off
DELETE FROM scheduler.daemon WHERE id = %(daemon)s::text;

-- name: as_login
-- For the rest of the round trip. Only the role that logged in may end its sessions.
SELECT count(set_config('role', 'none', true));

-- name: end_lost_session
-- The connection that this daemon lost may live on in the server, holding locks.
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()
  AND usename = session_user;

-- name: silent_daemons
-- Those silent for `silence` seconds, both by the clock and by what the asker expects it to show:
-- a clock stepped forward silences nobody. A heartbeat from the future (the clock was stepped back)
-- is pulled to the present, or its daemon could never fall silent.
WITH pulled AS (
    UPDATE scheduler.daemon SET seen_at = now() WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.daemon WHERE seen_at > now() + interval '1 second'
        FOR UPDATE SKIP LOCKED))
)
SELECT coalesce(json_agg(id), '[]') FROM scheduler.daemon
WHERE seen_at < least(now(), to_timestamp(%(expected_now)s::float8))
                - make_interval(secs => %(silence)s::float8)
  AND abs(date_part('epoch', now() - pg_postmaster_start_time())) > %(silence)s::float8;

-- name: daemons_of_this_database
-- Among these. Another's row came with a copy, and its sessions are none of our business.
SELECT coalesce(json_agg(id), '[]') FROM scheduler.daemon
WHERE id IN (SELECT json_array_elements_text(%(daemons)s::json)) AND database = current_database();

-- name: end_idle_sessions
-- Ends the sessions of these silent daemons, except those that execute an action. So one that is
-- only hung holds no lock, and sends nothing more when it comes back. With track_activities off
-- a session has no state, but still shows that it waits for its client.
SELECT count(pg_terminate_backend(pid))
FROM pg_stat_activity, json_array_elements_text(%(daemons)s::json) AS daemon
WHERE usename = session_user AND starts_with(application_name, 'scheduler ' || daemon || ' ')
  AND (state LIKE 'idle%%' OR wait_event IN ('ClientRead', 'ClientWrite')
       OR application_name = 'scheduler ' || daemon || ' loop');

-- name: close_dead_daemons
-- Deletes the dead among these daemons: still silent, with no session executing. A trigger closes
-- their firings, which are returned. A session whose state we may not see counts as executing, and
-- one that a job has renamed is known by its record.
WITH dead AS (
    DELETE FROM scheduler.daemon WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.daemon d
        WHERE id IN (SELECT json_array_elements_text(%(daemons)s::json))
          AND seen_at < now() - make_interval(secs => %(silence)s::float8)
          AND (database <> current_database() OR NOT EXISTS (
              SELECT FROM pg_stat_activity a
              WHERE (a.state LIKE 'idle%%' OR a.state = 'disabled' AND a.wait_event = 'ClientRead') IS NOT TRUE
                AND (starts_with(a.application_name, 'scheduler ' || d.id || ' ')
                     OR a.pid IN (SELECT backend_pid FROM scheduler.running WHERE daemon = d.id))))
        FOR UPDATE SKIP LOCKED))
    RETURNING id
)
SELECT coalesce(json_agg(closed), '[]')
FROM (SELECT id, job_name, action, 'unknown' AS status, 'its daemon went silent' AS error
      FROM scheduler.running
      WHERE daemon = ANY (ARRAY(SELECT id FROM dead)) AND EXISTS (TABLE dead)) AS closed;
