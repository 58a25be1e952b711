-- Making jobs pending again, a page of names at a time. Each answers with the page's last name, how
-- many jobs it changed, and whether it had to leave some that were locked.

-- name: rewind_jobs
-- Those that were planned or claimed by a clock that has since been put back.
WITH page AS MATERIALIZED (
    SELECT name, planned_from, last_claimed FROM scheduler.job
    WHERE name > %(after_name)s::text ORDER BY name LIMIT %(page_size)s::integer
), ahead AS MATERIALIZED (
    SELECT * FROM (
        SELECT p.*, CASE WHEN last_claimed > now() THEN scheduler.history_whole_from(name)
                         ELSE now() END AS rewind_to
        FROM page p
        WHERE greatest(planned_from, last_claimed) > now() + make_interval(secs => %(slack)s::float8)
        OFFSET 0) p
    WHERE planned_from > now() OR last_claimed > rewind_to
), locked AS MATERIALIZED (
    SELECT j.job, a.name, a.rewind_to FROM ahead a, LATERAL (
        SELECT ctid AS job FROM scheduler.job WHERE name = a.name
           AND last_claimed IS NOT DISTINCT FROM a.last_claimed
        LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) j
), noted AS (
    INSERT INTO scheduler.fired_early (scheduled_for, job_name)
    SELECT scheduler.occurrences_fired_early(name), name FROM locked
    ON CONFLICT DO NOTHING
), rewound AS (
    UPDATE scheduler.job j
    SET planned_from = least(j.planned_from, now()),
        last_claimed = CASE WHEN j.last_claimed > l.rewind_to THEN l.rewind_to ELSE j.last_claimed END,
        pending = j.active AND j.invalid IS NULL, next_at = NULL
    FROM locked l WHERE j.ctid = l.job
)
SELECT json_build_object('last_name', (SELECT max(name) FROM page), 'changed', count(*),
                         'locked', count(*) < (SELECT count(*) FROM ahead)),
       CASE WHEN count(*) > 0 THEN pg_notify('scheduler', '') END
FROM locked;

-- name: rezone_jobs
-- New rules move an occurrence by less than the margin. So the one that a job has just fired must
-- not be found again at its new instant, and a job that fires often is left to correct itself.
WITH page AS MATERIALIZED (
    SELECT name, timezone, next_at, last_claimed + interval '3 hours' AS clear_from
    FROM scheduler.job WHERE name > %(after_name)s::text ORDER BY name LIMIT %(page_size)s::integer
), stale AS MATERIALIZED (
    SELECT * FROM page
    WHERE timezone <> 'UTC' AND next_at > now()
      AND (clear_from IS NULL OR clear_from <= now() AND next_at > clear_from + interval '3 hours')
), replanned AS (
    UPDATE scheduler.job j
    SET pending = true, next_at = NULL, planned_from = greatest(j.planned_from, s.clear_from)
    FROM stale s, LATERAL (SELECT ctid FROM scheduler.job WHERE name = s.name AND next_at = s.next_at
                           LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) found
    WHERE j.ctid = found.ctid
    RETURNING j.name
)
SELECT json_build_object('last_name', (SELECT max(name) FROM page), 'changed', count(*),
                         'locked', count(*) < (SELECT count(*) FROM stale)),
       CASE WHEN count(*) > 0 THEN pg_notify('scheduler', '') END
FROM replanned;

-- name: prune_fired_early
-- Not at once: an occurrence that passes in an outage is still claimed after it.
DELETE FROM scheduler.fired_early WHERE scheduled_for < now() - interval '30 days';
