-- When firings ran, and for how long. These are private, and the planner copies the first into its caller.

-- Those that were under way at some time of a period, without reading all that ended after it.
-- The range of durations is that of the index "finished_long".
CREATE OR REPLACE FUNCTION scheduler.finished_between(since timestamptz, until timestamptz)
RETURNS SETOF scheduler.finished LANGUAGE sql STABLE AS $$
    SELECT * FROM scheduler.finished
    WHERE ended_at BETWEEN since AND until + interval '1 minute' AND least(started_at, ended_at) <= until
    UNION ALL
    SELECT * FROM scheduler.finished
    WHERE ended_at > until + interval '1 minute' AND started_at <= until
      AND ended_at - started_at BETWEEN interval '1 minute' AND interval '1000 years'
$$;

-- A job's usual duration: the median of its latest 20 successes. "tenant_ids" is null for one who may read all.
CREATE OR REPLACE FUNCTION scheduler.usual_seconds(name text, tenant_ids uuid[]) RETURNS float8
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT percentile_cont(0.5) WITHIN GROUP (
                ORDER BY greatest(0, date_part('epoch', ended_at - started_at)))
            FROM (SELECT started_at, ended_at, tenant_id FROM scheduler.finished
                  WHERE job_name BETWEEN name AND name AND status = 'succeeded'
                  ORDER BY job_name DESC, id DESC LIMIT 20) latest
            WHERE tenant_ids IS NULL OR tenant_id = ANY (tenant_ids));
END $$;
