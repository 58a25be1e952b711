-- Deleting what has passed the retention.

-- name: prune
-- Deletes the old firings in one page of ids, except each job's latest. Answers with the id to go
-- on after, and whether more may be old.
WITH page AS MATERIALIZED (
    SELECT id, job_name, ended_at < now() - make_interval(secs => %(retention)s::float8) AS old,
           -- One dated in the future, by a clock that was wrong, must not stop the sweep for good.
           least(started_at, ended_at) BETWEEN now() - make_interval(secs => %(retention)s::float8)
                                           AND now() + interval '1 minute' AS young
    FROM scheduler.finished WHERE id > %(after_id)s::bigint ORDER BY id LIMIT %(page_size)s::integer
), superfluous AS (
    -- Its job has a later firing, which is then the next entry of the index; or its job is gone.
    SELECT id FROM page p
    WHERE old AND ((SELECT f.job_name = p.job_name FROM scheduler.finished f
                    WHERE (f.job_name, f.id) > (p.job_name, p.id) ORDER BY f.job_name, f.id LIMIT 1)
                   OR (SELECT true FROM scheduler.job j WHERE j.name = p.job_name) IS NULL)
), gone AS (
    DELETE FROM scheduler.finished WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.finished WHERE id = ANY (ARRAY(TABLE superfluous))
        FOR UPDATE SKIP LOCKED))
    RETURNING job_name, status, warnings, greatest(scheduled_for, ended_at) AS dated
), noted AS (
    -- By the records' own dates, since the clock that finds them old may be ahead.
    UPDATE scheduler.setting SET pruned_until = (SELECT max(dated) FROM gone)
    WHERE pruned_until < (SELECT max(dated) FROM gone)
), forgotten AS (
    DELETE FROM scheduler.trouble WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM scheduler.trouble WHERE job_name = ANY (ARRAY(
            SELECT job_name FROM gone g WHERE (status <> 'succeeded' OR warnings IS NOT NULL)
               AND (SELECT true FROM scheduler.job j WHERE j.name = g.job_name) IS NULL))
        FOR UPDATE SKIP LOCKED))
)
SELECT json_build_object(
    'after_id', coalesce(min(id) FILTER (WHERE young) - 1, max(id), %(after_id)s::bigint),
    'more', count(*) = %(page_size)s::integer AND NOT bool_or(young))
FROM page;

-- name: remove_done_jobs
-- A page of those with remove_when_done whose records are all old, with every trace of them.
WITH done AS (
    DELETE FROM scheduler.job WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM scheduler.job j
        WHERE remove_when_done AND next_at IS NULL AND active AND NOT pending AND invalid IS NULL
          AND last_claimed < now() - make_interval(secs => %(retention)s::float8)
          AND (SELECT true FROM scheduler.finished WHERE job_name = j.name
                  AND ended_at >= now() - make_interval(secs => %(retention)s::float8) LIMIT 1) IS NULL
          AND (SELECT true FROM scheduler.running WHERE job_name = j.name LIMIT 1) IS NULL
          AND (SELECT true FROM scheduler.request WHERE job_name = j.name LIMIT 1) IS NULL
        ORDER BY last_claimed LIMIT %(page_size)s::integer FOR UPDATE SKIP LOCKED))
    RETURNING name
), versions AS (
    DELETE FROM scheduler.job_version WHERE name = ANY (ARRAY(TABLE done))
), jobids AS (
    DELETE FROM scheduler.cron_id WHERE job_name = ANY (ARRAY(TABLE done))
), records AS (
    DELETE FROM scheduler.finished WHERE job_name = ANY (ARRAY(TABLE done))
), forgotten AS (
    DELETE FROM scheduler.trouble WHERE job_name = ANY (ARRAY(TABLE done))
)
SELECT count(*) FROM done;
