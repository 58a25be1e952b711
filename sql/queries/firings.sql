-- Seeing what happened, through the views that "read" opens. Firing ids follow time, so the newest
-- are found by id. docs/architecture.md explains the forms that are there for the planner.

-- name: newest_firings
-- Less those that ended before "since". Reading on for more could mean reading all.
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error, detail,
       daemon, manual, warnings, tenant, due_at
FROM (SELECT * FROM scheduler.latest_firings(%(name)s, failed_only => %(failed)s, most => %(limit)s)
      WHERE %(regex)s::text IS NULL
      UNION ALL
      SELECT * FROM scheduler.latest_matching(%(first)s, %(last)s, %(regex)s, %(failed)s, %(limit)s)
      WHERE %(regex)s::text IS NOT NULL) AS newest
WHERE %(since)s::float8 IS NULL OR coalesce(ended_at, now()) >= to_timestamp(%(since)s)
ORDER BY id DESC;

-- name: firings_between
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error, detail,
       daemon, manual, warnings, tenant, due_at
FROM scheduler.firings_between(to_timestamp(%(since)s), to_timestamp(%(until)s),
                               %(first)s, %(last)s, %(regex)s, %(failed)s, %(limit)s);

-- name: usual_duration
SELECT scheduler.usual_duration(%(name)s);

-- name: longest_firing
-- A record that says "unknown" ended when someone gave up on it, which is no duration.
SELECT * FROM scheduler.firings
WHERE job_name = %(name)s AND id = (
    SELECT id FROM scheduler.latest_firings(%(name)s, most => %(among)s)
    WHERE status IN ('succeeded', 'failed') AND started_at IS NOT NULL
    ORDER BY ended_at - started_at DESC, id DESC LIMIT 1);

-- name: last_error
SELECT * FROM scheduler.firings
WHERE job_name = %(name)s AND id = (SELECT id FROM scheduler.last_error(%(name)s));

-- name: known_outcomes
SELECT * FROM scheduler.firings
WHERE id = ANY (%(ids)s::bigint[]) AND status IN ('succeeded', 'failed') ORDER BY ended_at, id;

-- name: running_firings
-- The planner knows that a finished record has an end, and so reads none of them.
SELECT * FROM scheduler.firings WHERE job_name = %(name)s AND ended_at IS NULL ORDER BY id;

-- name: one_firing
SELECT * FROM scheduler.firings WHERE job_name = %(name)s AND id = %(id)s;

-- name: is_requested
SELECT EXISTS (SELECT FROM scheduler.fire_requests WHERE id = %(id)s);

-- name: newest_firing
SELECT id FROM scheduler.latest_firings(most => 1);

-- name: firings_since
-- For --follow, in one snapshot: what became of the ids above "after" and of those still "awaited",
-- and which transactions are under way.
WITH seen AS MATERIALIZED (
    SELECT * FROM scheduler.firings WHERE id > %(after)s
    UNION ALL
    SELECT * FROM scheduler.firings WHERE id = ANY (%(awaited)s::bigint[])
)
SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS oldest_transaction,
       pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS next_transaction,
       ARRAY(SELECT id FROM seen WHERE status <> 'running') AS ended,
       ARRAY(SELECT id FROM scheduler.firings WHERE ended_at IS NULL
             UNION ALL SELECT id FROM scheduler.fire_requests) AS unfinished,
       ARRAY(SELECT to_json(seen) FROM seen
             WHERE status <> 'running' AND %(records)s
               AND scheduler.is_selected(job_name, %(first)s, %(last)s, %(regex)s)
               AND (NOT %(failed)s OR status <> 'succeeded')
             ORDER BY ended_at, id) AS firings;
