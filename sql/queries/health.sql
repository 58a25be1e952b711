-- What `scheduler check` and /metrics ask. They read only the views that a `read` role may.

-- name: health
-- Each kind of problem: how many jobs have it, and the first few.
-- "overdue" is the seconds that a job may wait, and "listed" how many to name.
WITH waiting AS MATERIALIZED (
    SELECT name, state, invalid_reason, waiting_from FROM scheduler.job_status
    WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)
      AND (state = 'invalid'
           OR state IN ('active', 'pending', 'waiting') AND waiting_from < now() - make_interval(secs => %(overdue)s)
              AND (SELECT frozen_at IS NULL FROM scheduler.overview))
), invalid AS (
    SELECT name, invalid_reason AS reason FROM waiting WHERE state = 'invalid'
), overdue AS (
    SELECT name, min(since) AS since
    FROM (SELECT name, waiting_from FROM waiting WHERE state <> 'invalid'
          UNION ALL
          SELECT job_name, requested_at FROM scheduler.fire_requests
          WHERE requested_at < now() - make_interval(secs => %(overdue)s)
            AND scheduler.is_selected(job_name, %(first)s, %(last)s, %(regex)s)
            AND NOT fire_requests.waiting) AS late (name, since)
    GROUP BY name
), failing AS (
    -- An invalid job's firing has failed too, but it is one problem.
    SELECT name FROM scheduler.troubled_jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)
    EXCEPT SELECT name FROM invalid
), warned AS (
    SELECT name, warnings FROM scheduler.warned_jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)
)
SELECT (SELECT count(*) FROM scheduler.jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)) AS jobs,
       frozen_by, date_part('epoch', now() - frozen_at) AS frozen_seconds, is_copy,
       ARRAY(SELECT json_build_object('id', id, 'host', host, 'links', links, 'draining', draining)
             FROM scheduler.daemons WHERE alive ORDER BY started_at) AS daemons,
       (SELECT count(*) FROM overdue) AS overdue_count,
       (SELECT count(*) FROM invalid) AS invalid_count,
       (SELECT count(*) FROM failing) AS failing_count,
       (SELECT count(*) FROM warned) AS warned_count,
       ARRAY(SELECT json_build_object('name', name, 'seconds', date_part('epoch', now() - since))
             FROM (TABLE overdue ORDER BY since, name LIMIT %(listed)s) AS first) AS overdue,
       ARRAY(SELECT to_json(first) FROM (TABLE invalid ORDER BY name LIMIT %(listed)s) AS first) AS invalid,
       ARRAY(SELECT to_json(first) FROM (TABLE warned ORDER BY name LIMIT %(listed)s) AS first) AS warned,
       ARRAY(SELECT json_build_object('name', name, 'status', last_status)
             FROM scheduler.job_status
             WHERE name = ANY (ARRAY(TABLE failing ORDER BY name LIMIT %(listed)s)) ORDER BY name) AS failing
FROM scheduler.overview;

-- name: last_successes
-- Of at most "limit" jobs that are meant to fire: the troubled ones first, then by name. 0 is never.
SELECT name, coalesce(date_part('epoch', last_success_at), 0) AS epoch
FROM scheduler.job_status
WHERE name = ANY (ARRAY(
    SELECT name FROM (
        (SELECT name, 1 AS rank FROM scheduler.troubled_jobs JOIN scheduler.jobs USING (name)
         WHERE active ORDER BY name LIMIT %(limit)s)
        UNION ALL
        (SELECT name, 2 FROM scheduler.job_status WHERE state NOT IN ('paused', 'done')
         ORDER BY name LIMIT %(limit)s)) AS candidates
    GROUP BY name ORDER BY min(rank), name LIMIT %(limit)s))
ORDER BY name;
