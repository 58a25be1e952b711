-- Which daemons are alive, and what becomes of one that is not.

-- name: beat
-- First in every transaction: while it holds the daemon's row, nobody declares the daemon dead.
-- Answers whether the row lacks the daemon's backends, as a new one does.
INSERT INTO scheduler.daemon (id, host, pid, version, started_at, seen_at, links, draining, loop_backend)
VALUES (%(daemon)s::text, %(host)s::text, %(pid)s::integer, %(version)s::text,
        now() - make_interval(secs => %(age)s::float8), now(), %(links)s::jsonb, %(draining)s::boolean,
        %(loop_backend)s::jsonb)
ON CONFLICT (id) DO UPDATE
SET seen_at = excluded.seen_at, links = excluded.links, draining = excluded.draining,
    loop_backend = excluded.loop_backend, hung = false
RETURNING to_json(backends IS NULL);

-- name: store_backends
UPDATE scheduler.daemon SET backends = %(backends)s::jsonb WHERE id = %(daemon)s::text;

-- name: daemon_news
-- A statement of its own, so that it sees an upgrade that the heartbeat has waited for.
SELECT json_build_object(
    'now', date_part('epoch', now()),
    'claiming_for', date_part('epoch', scheduler.claiming_for(%(lead)s)),
    'schema_version', (SELECT max(version) FROM scheduler.migration),
    'backend_pid', pg_backend_pid(),
    'cancellations', (SELECT json_object_agg(firing_id, cancelled_by) FROM scheduler.cancellation));

-- name: sign_off
DELETE FROM scheduler.daemon WHERE id = %(daemon)s::text;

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

-- name: backends_of_silent_daemons
-- All are to be ended, so that a daemon that is only hung holds no lock, and sends nothing more
-- when it comes back. A statement is left to finish, unless it is a tenant's and its daemon is gone:
-- then it has switched off the check that would have ended it.
-- The row of another database's daemon came with a copy, and its sessions are none of our business.
WITH silent AS MATERIALIZED (
    SELECT *, id IN (SELECT id FROM scheduler.connected_daemons) AS connected FROM scheduler.daemon
    WHERE id IN (SELECT json_array_elements_text(%(daemons)s::json)) AND database = current_database()
      AND seen_at < now() - make_interval(secs => %(silence)s::float8)
), noted AS (
    UPDATE scheduler.daemon SET hung = true WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.daemon
        WHERE id IN (SELECT id FROM silent WHERE connected AND NOT hung) FOR UPDATE SKIP LOCKED))
)
SELECT coalesce(json_agg(json_build_object(
           'backend', backend, 'even_at_work', even_at_work,
           'daemon', id, 'seen_at', date_part('epoch', seen_at))), '[]')
FROM silent, LATERAL (
    SELECT loop_backend, true WHERE connected
    UNION ALL
    SELECT value, value ->> 'tenant' IS NOT NULL AND NOT (connected OR hung)
    FROM jsonb_array_elements(backends)) AS each (backend, even_at_work);

-- name: as_overseer
-- For the rest of the round trip: a role that may see and end the sessions of this one, if we have
-- any. That is our login, unless it is a member that inherits nothing, or the role is a superuser.
SELECT count(set_config('role', coalesce((
    SELECT rolname FROM pg_roles
    WHERE oid = %(role)s::oid AND pg_has_role(session_user, oid, 'MEMBER')
      AND (rolsuper OR NOT pg_has_role(session_user, oid, 'USAGE'))), 'none'), true));

-- name: end_backends
-- Ends those that are idle, and others if it is told to. Answers with those that were at work.
-- One whose state we may not see counts as at work, and is left alone. With track_activities off a
-- session has no state, but still shows that it waits for its client.
WITH found AS MATERIALIZED (
    SELECT a.pid, b.daemon, b.tenant,
           (a.state LIKE 'idle%%' OR a.state = 'disabled' AND a.wait_event = 'ClientRead') IS NOT TRUE
               AS at_work,
           a.backend_start IS NOT NULL AND (
               b.even_at_work OR a.state LIKE 'idle%%' OR a.wait_event IN ('ClientRead', 'ClientWrite'))
               AS to_end
    FROM json_to_recordset(%(backends)s::json) AS b(pid integer, started bigint, role oid, tenant text,
             mark oid, even_at_work boolean, daemon text, seen_at float8),
         pg_stat_get_activity(b.pid) a
    WHERE a.usesysid = b.role AND a.pid <> pg_backend_pid()
      AND (a.backend_start IS NULL OR extract(epoch FROM a.backend_start) * 1000000 = b.started)
      -- A statement can drop the mark, but not hide that it began while the session was the daemon's.
      AND (b.mark IS NULL OR a.query_start < to_timestamp(b.seen_at) OR EXISTS (
          SELECT FROM pg_locks l WHERE l.locktype = 'advisory' AND l.pid = b.pid AND l.classid = b.mark))
)
SELECT coalesce(json_agg(json_build_object('daemon', daemon, 'tenant', tenant)) FILTER (WHERE at_work), '[]'),
       count(CASE WHEN to_end AND %(may_signal)s::boolean THEN pg_terminate_backend(pid) END)
FROM found;

-- name: close_dead_daemons
-- Closes and returns the firings of those daemons that are still silent. A statement at work keeps
-- open those of its own tenant, or those with none. A daemon with no statement at work is dead.
WITH silent AS MATERIALIZED (
    SELECT id, ARRAY(SELECT w.tenant
                     FROM json_to_recordset(%(at_work)s::json) AS w(daemon text, tenant text)
                     WHERE w.daemon = d.id) AS at_work
    FROM scheduler.daemon d
    WHERE id IN (SELECT json_array_elements_text(%(daemons)s::json))
      AND seen_at < now() - make_interval(secs => %(silence)s::float8)
    FOR UPDATE SKIP LOCKED
), dead AS (
    DELETE FROM scheduler.daemon WHERE id = ANY (ARRAY(SELECT id FROM silent WHERE at_work = '{}'))
)
SELECT coalesce(json_agg(closed), '[]')
FROM (SELECT f.id, f.job_name, f.action, 'unknown' AS status, 'its daemon went silent' AS error
      FROM silent, scheduler.close_firings_of(silent.id, but_of_tenants => silent.at_work) f) AS closed;
