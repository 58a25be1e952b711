-- Seeing what happened, through the views that "read" opens. Firing ids follow time, so the newest
-- are found by id. docs/architecture.md explains the forms that are there for the planner.

-- name: newest_firings
-- Less those that ended before "since". Reading on for more could mean reading all.
SELECT * FROM scheduler.firings
WHERE id = ANY (ARRAY(
    SELECT id FROM scheduler.latest_firings(%(name)s, failed_only => %(failed)s, most => %(limit)s)
    WHERE %(since)s::float8 IS NULL OR coalesce(ended_at, now()) >= to_timestamp(%(since)s)))
ORDER BY id + 0 DESC;

-- name: firings_ended_since
-- It reads every match. The + 0 keeps the planner from walking all firings by id in search of them.
SELECT * FROM scheduler.firings
WHERE (ended_at >= to_timestamp(%(since)s) OR ended_at IS NULL AND now() >= to_timestamp(%(since)s))
  AND (%(name)s::text IS NULL OR job_name = %(name)s)
  AND (NOT %(failed)s OR status <> 'succeeded' AND status <> 'running')
ORDER BY id + 0 DESC LIMIT %(limit)s;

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
             WHERE status <> 'running' AND %(records)s AND job_name = coalesce(%(name)s, job_name)
               AND (NOT %(failed)s OR status <> 'succeeded')
             ORDER BY ended_at, id) AS firings;
