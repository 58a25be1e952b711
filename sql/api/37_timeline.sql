-- What `scheduler timeline` draws. It is summed up here, so that a busy day is not sent whole.

-- Below a second, twice the usual time is noise.
CREATE OR REPLACE FUNCTION scheduler.is_slow(seconds float8, usual float8) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (seconds >= 1 AND seconds > 2 * usual) IS TRUE;

-- The firings that were under way at some time of a period, in seconds since the epoch. One that
-- never started is a point. One whose daemon went silent ends when that was noticed, and so is not timed.
CREATE OR REPLACE FUNCTION scheduler.firing_spans(since timestamptz, until timestamptz)
RETURNS TABLE (id bigint, job_name text, tenant_id uuid, kind text, began float8, ended float8,
               due float8, started boolean, timed boolean)
LANGUAGE sql STABLE AS $$
    SELECT id, job_name, tenant_id,
           CASE WHEN status = 'succeeded' AND warnings > 0 THEN 'warned' ELSE status END,
           date_part('epoch', least(started_at, ended_at)), date_part('epoch', ended_at),
           date_part('epoch', coalesce(due_at, scheduled_for)), started_at IS NOT NULL,
           started_at IS NOT NULL AND status <> 'unknown'
    FROM scheduler.finished_between(since, until)
    UNION ALL
    SELECT id, job_name, tenant_id, status, date_part('epoch', started_at),
           date_part('epoch', greatest(started_at, now())),
           date_part('epoch', coalesce(due_at, scheduled_for)), true, true
    FROM scheduler.running WHERE started_at <= until
$$;

-- The shape of the answer is that of Survey in sql/store/timeline.py, and may change with any release.
CREATE OR REPLACE FUNCTION scheduler.timeline_survey(
    since timestamptz, until timestamptz, ahead_until timestamptz, first text, last text, regex text,
    most_jobs integer, most_compared integer, most_bars integer, step float8, with_errors boolean,
    caller scheduler.caller DEFAULT current_user
) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET jit = off SET plan_cache_mode = force_custom_plan SET work_mem = '64MB'
SET enable_seqscan = on SET enable_mergejoin = off AS $$
DECLARE
    own CONSTANT uuid[] := scheduler.confined_to(caller);
    left_edge CONSTANT float8 := date_part('epoch', since);
    right_edge CONSTANT float8 := date_part('epoch', until);
    origin CONSTANT float8 := left_edge - step;  -- step -1 has the starts of what was running already
    looks_ahead CONSTANT boolean := ahead_until > until;
    most_bars_of_a_job CONSTANT integer := 300;
    error_length CONSTANT integer := 200;
    microseconds CONSTANT float8 := 1e6;
BEGIN
    RETURN (
    WITH spans AS MATERIALIZED (
        SELECT f.id, f.job_name COLLATE "C" AS name, f.kind, f.began, f.ended, f.due, f.started, f.timed
        FROM scheduler.firing_spans(since, until) f
        WHERE scheduler.is_selected(f.job_name, first, last, regex) AND (own IS NULL OR f.tenant_id = ANY (own))
    ), fired AS MATERIALIZED (
        SELECT name, count(*) AS firings, max(ended - began) FILTER (WHERE timed) AS longest,
               count(*) FILTER (WHERE kind IN ('failed', 'unknown', 'skipped')) AS troubled
        FROM spans GROUP BY name
    ), totals AS MATERIALIZED (
        SELECT count(*) AS jobs, coalesce(sum(firings::integer), 0) AS firings,
               count(*) FILTER (WHERE troubled > 0) AS troubled,
               count(*) FILTER (WHERE scheduler.is_slow(longest, 0)) AS may_be_slow
        FROM fired
    ), idle AS MATERIALIZED (
        SELECT j.name, CASE WHEN looks_ahead AND j.active AND (j.pending OR j.next_at <= ahead_until)
                            THEN coalesce(j.next_at, until) END AS comes_at
        FROM scheduler.job j
        WHERE scheduler.is_selected(j.name, first, last, regex) AND (own IS NULL OR j.tenant_id = ANY (own))
          AND NOT EXISTS (SELECT FROM fired f WHERE f.name = j.name)
    ), candidates AS (
        -- Finding a usual duration takes twenty reads, so only these get one.
        (SELECT *, false AS comes FROM fired ORDER BY longest DESC NULLS LAST, name
         LIMIT (SELECT greatest(most_jobs, least(most_compared, may_be_slow)) FROM totals))
        UNION
        (SELECT *, false FROM fired WHERE troubled > 0 ORDER BY troubled DESC, name LIMIT most_jobs)
        UNION
        (SELECT name, 0, NULL, 0, comes_at IS NOT NULL FROM idle
         WHERE comes_at IS NOT NULL OR (SELECT jobs FROM totals) < most_jobs
         ORDER BY comes_at, name LIMIT most_jobs)
    ), compared AS MATERIALIZED (
        SELECT c.*, scheduler.usual_seconds(c.name, own) AS usual FROM candidates c
    ), measured AS (
        SELECT *, scheduler.is_slow(longest, usual) AS slow,
               coalesce(longest, CASE WHEN comes THEN coalesce(usual, 0) WHEN firings > 0 THEN 0 ELSE -1 END) AS size
        FROM compared
    ), chosen AS MATERIALIZED (
        -- The longest, the slow and the troubled take turns, so that no kind crowds out another.
        SELECT *, least(row_number() OVER (ORDER BY size DESC, name),
                        CASE WHEN slow THEN row_number() OVER (PARTITION BY slow ORDER BY size DESC, name) END,
                        CASE WHEN troubled > 0 THEN row_number() OVER (ORDER BY troubled DESC, name) END) AS turn
        FROM measured ORDER BY turn, slow DESC, troubled DESC, size DESC, name LIMIT most_jobs
    ), room AS (
        SELECT least(most_bars_of_a_job, most_bars / greatest(1, count(*))) AS bars
        FROM chosen WHERE firings > most_bars / most_jobs
    ), bars AS (
        -- A job with more firings than room has one bar for each stretch of time and kind. Its
        -- slowest firing is kept apart, since its start and what it overlapped are told in words.
        SELECT s.name, s.kind, s.timed AND scheduler.is_slow(s.ended - s.began, c.usual) AS slow,
               min(s.began) AS start, max(s.ended) AS "end", min(s.due) AS due, count(*) AS firings,
               sum(s.ended - s.began) AS busy, max(s.ended - s.began) AS longest, max(s.id) AS firing_id
        FROM spans s JOIN chosen c USING (name)
        GROUP BY 1, 2, 3, c.slow AND s.ended - s.began = c.longest,
                 CASE WHEN c.firings <= (SELECT bars FROM room) THEN s.id
                      ELSE floor((s.began - left_edge) * (SELECT bars FROM room) / (right_edge - left_edge)) END
    ), changes AS (
        -- Each start and end as one integer, which sorts fast: its time, and then 1 for a start.
        SELECT 2 * (greatest(0, began - origin) * microseconds)::bigint + 1 AS change FROM spans WHERE started
        UNION ALL
        SELECT 2 * greatest((ended - origin) * microseconds, (began - origin) * microseconds + 2)::bigint
        FROM spans WHERE started
    ), steps AS (
        SELECT step_number, max(level) AS most, min(level) AS least, sum(rise) AS rise
        FROM (SELECT change / (2 * step * microseconds)::bigint - 1 AS step_number, rise,
                     sum(rise) OVER (ORDER BY change ROWS UNBOUNDED PRECEDING) AS level
              FROM (SELECT change, (change & 1)::integer * 2 - 1 AS rise
                    FROM (SELECT change FROM changes ORDER BY change) sorted) rises) levels
        GROUP BY step_number
    ), planned AS MATERIALIZED (
        SELECT j.*, c.usual FROM chosen c, LATERAL (SELECT * FROM scheduler.job WHERE name = c.name LIMIT 1) j
        WHERE own IS NULL OR j.tenant_id = ANY (own)
    ), rivals AS (
        -- Not drawn, but they take places in the groups of those that are.
        SELECT j.*, scheduler.usual_seconds(j.name, own) FROM scheduler.job j
        WHERE looks_ahead AND EXISTS (SELECT FROM planned WHERE concurrency_group IS NOT NULL)
          AND j.concurrency_group IS NOT NULL AND j.name NOT IN (SELECT name FROM planned)
          AND scheduler.full_group(j.name, j.tenant_id, j.concurrency_group) IN (
              SELECT scheduler.full_group(name, tenant_id, concurrency_group) FROM planned)
        ORDER BY j.next_at, j.name LIMIT most_compared
    ), plans AS (
        SELECT j.name, j.schedule, j.timezone, j.overlap, date_part('epoch', j.grace) AS grace,
               date_part('epoch', j.timeout) AS timeout,
               (SELECT state FROM scheduler.job_status WHERE name = j.name) AS state,
               date_part('epoch', j.next_at) AS next_at,
               date_part('epoch', scheduler.start_offset(j.name, j.spread)) AS start_offset,
               g.name AS "group",
               (SELECT max_running FROM scheduler.capacity WHERE line = scheduler.group_line(g.name)) AS places,
               j.usual,
               ARRAY(SELECT date_part('epoch', started_at) FROM scheduler.running
                     WHERE job_name = j.name AND tenant_id IS NOT DISTINCT FROM j.tenant_id) AS running_since
        FROM (TABLE planned UNION ALL TABLE rivals) j,
             scheduler.full_group(j.name, j.tenant_id, j.concurrency_group) AS g (name)
    )
    SELECT json_build_object(
        'total_jobs', totals.jobs + (SELECT count(*) FROM idle),
        'total_firings', totals.firings,
        'troubled_jobs', totals.troubled,
        'slow_jobs', (SELECT count(*) FROM measured WHERE slow),
        'all_compared', totals.may_be_slow <= most_compared,
        'jobs', ARRAY(SELECT to_json(c) FROM (
            SELECT name, firings, longest, usual FROM chosen
            ORDER BY turn, slow DESC, troubled DESC, size DESC, name) c),
        'bars', ARRAY(SELECT to_json(b) FROM (
            SELECT *, CASE WHEN with_errors AND kind NOT IN ('succeeded', 'warned', 'running') THEN (
                          SELECT left(error, error_length) FROM scheduler.all_firings f
                          WHERE f.job_name = bars.name AND f.id = bars.firing_id) END AS error
            FROM bars ORDER BY start, firing_id) b),
        'steps', ARRAY(SELECT to_json(steps) FROM steps),
        'plans', ARRAY(SELECT to_json(plans) FROM plans))
    FROM totals);
END $$;
