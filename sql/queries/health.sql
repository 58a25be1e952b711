-- What `scheduler check` and /metrics ask. They read only the views that a `read` role may.

-- name: health_limits
-- For the rest of this round trip, which is one transaction. $1 milliseconds
SELECT pg_catalog.set_config('statement_timeout', $1, true), pg_catalog.set_config('jit', 'off', true);

-- name: health
-- Each kind of problem: how many jobs have it, and the first few.
-- $1 seconds after which waiting is overdue, $2 how many to list
WITH waiting AS MATERIALIZED (
    SELECT name, state, invalid_reason, waiting_from FROM scheduler.job_status
    WHERE state = 'invalid'
       OR state IN ('active', 'pending') AND waiting_from < now() - make_interval(secs => $1)
          AND (SELECT frozen_at IS NULL FROM scheduler.overview)
), invalid AS (
    SELECT name, invalid_reason AS reason FROM waiting WHERE state = 'invalid'
), overdue AS (
    SELECT name, min(since) AS since
    FROM (SELECT name, waiting_from FROM waiting WHERE state <> 'invalid'
          UNION ALL
          SELECT job_name, requested_at FROM scheduler.fire_requests
          WHERE requested_at < now() - make_interval(secs => $1)) AS late (name, since)
    GROUP BY name
), failing AS (
    -- An invalid job's firing has failed too, but it is one problem.
    SELECT name FROM scheduler.troubled_jobs EXCEPT SELECT name FROM invalid
)
SELECT json_build_object(
    'jobs', (SELECT count(*) FROM scheduler.jobs),
    'frozen', (SELECT json_build_object('by', frozen_by, 'seconds', date_part('epoch', now() - frozen_at))
               FROM scheduler.overview WHERE frozen_at IS NOT NULL),
    'daemons', ARRAY(SELECT json_build_object('id', id, 'host', host, 'links', links)
                     FROM scheduler.daemons WHERE alive ORDER BY started_at),
    'counts', json_build_object('overdue', (SELECT count(*) FROM overdue),
                                'invalid', (SELECT count(*) FROM invalid),
                                'failing', (SELECT count(*) FROM failing)),
    'overdue', ARRAY(SELECT json_build_object('name', name, 'seconds', date_part('epoch', now() - since))
                     FROM (TABLE overdue ORDER BY since, name LIMIT $2) AS first),
    'invalid', ARRAY(SELECT to_json(first) FROM (TABLE invalid ORDER BY name LIMIT $2) AS first),
    'failing', ARRAY(SELECT json_build_object('name', name, 'status', last_status)
                     FROM scheduler.job_status
                     WHERE name = ANY (ARRAY(TABLE failing ORDER BY name LIMIT $2)) ORDER BY name));

-- name: last_successes
-- Of at most $1 jobs that are meant to fire: the troubled ones first, then by name. 0 is never.
SELECT json_object_agg(name, coalesce(date_part('epoch', last_success_at), 0) ORDER BY name)
FROM scheduler.job_status
WHERE name = ANY (ARRAY(
    SELECT name FROM (
        (SELECT name, 1 AS rank FROM scheduler.troubled_jobs JOIN scheduler.jobs USING (name)
         WHERE active ORDER BY name LIMIT $1)
        UNION ALL
        (SELECT name, 2 FROM scheduler.job_status WHERE state NOT IN ('paused', 'done')
         ORDER BY name LIMIT $1)) AS candidates
    GROUP BY name ORDER BY min(rank), name LIMIT $1));
