-- Searching history by a period or a pattern, and how long a job takes.

-- The jobs of a selection, removed or not, in these tenants or in all.
CREATE OR REPLACE FUNCTION scheduler.names_ever(
    first text, last text, regex text, tenant_ids uuid[], most integer
) RETURNS text[] LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    IF tenant_ids IS NOT NULL THEN
        SELECT greatest(first, min(t.name || '/')), least(last, max(t.name || '0')) INTO first, last
        FROM scheduler.tenant t WHERE t.id = ANY (tenant_ids);
    END IF;
    RETURN ARRAY(SELECT DISTINCT v.name FROM scheduler.job_version v
                 WHERE scheduler.is_selected(v.name, first, last, regex)
                   AND (tenant_ids IS NULL OR v.tenant_id = ANY (tenant_ids))
                 ORDER BY v.name LIMIT most);
END $$;

-- As latest_firings(), for a pattern.
CREATE OR REPLACE FUNCTION scheduler.latest_matching(
    first text, last text, regex text, failed_only boolean, most bigint,
    caller scheduler.caller DEFAULT current_user
) RETURNS SETOF scheduler.all_firings
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    own CONSTANT uuid[] := scheduler.confined_to(caller);
    few_jobs CONSTANT integer := 2000;
    recent_firings CONSTANT integer := 100000;
    names text[] := scheduler.names_ever(first, last, regex, own, few_jobs + 1);
    ids bigint[];
BEGIN
    -- Asking each of many jobs takes long, and as a rule some of them have fired lately.
    IF cardinality(names) > few_jobs THEN
        ids := ARRAY(
            SELECT f.id
            FROM (SELECT id, job_name, tenant_id FROM scheduler.all_firings
                  WHERE NOT failed_only OR status <> 'succeeded' AND status <> 'running'
                  ORDER BY id DESC LIMIT recent_firings) f
            WHERE scheduler.is_selected(f.job_name, first, last, regex) AND (own IS NULL OR f.tenant_id = ANY (own))
            ORDER BY f.id DESC LIMIT most);
        IF cardinality(ids) = most THEN
            RETURN QUERY SELECT * FROM scheduler.all_firings WHERE id = ANY (ids) ORDER BY id DESC;
            RETURN;
        END IF;
        names := scheduler.names_ever(first, last, regex, own, NULL);
    END IF;
    RETURN QUERY SELECT * FROM scheduler.newest_of_jobs(names, own, failed_only, most);
END $$;

-- What firings_between() asks of a record. The planner copies this into it, and drops what is null.
CREATE OR REPLACE FUNCTION scheduler.is_sought(
    job_name text, tenant_id uuid, status text,
    names text[], first text, last text, regex text, tenant_ids uuid[], failed_only boolean
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN names IS NULL THEN scheduler.is_selected(job_name, first, last, regex)
                ELSE job_name = ANY (names) END
           AND (tenant_ids IS NULL OR tenant_id = ANY (tenant_ids))
           AND (NOT failed_only OR status <> 'succeeded' AND status <> 'running')
$$;

-- The newest firings of a selection that were under way at some time of a period, whose ends may be
-- null. With "until", the newest are those that began last: no index says which ids had begun by then.
CREATE OR REPLACE FUNCTION scheduler.firings_between(
    since timestamptz, until timestamptz, first text, last text, regex text, failed_only boolean,
    most bigint, caller scheduler.caller DEFAULT current_user
) RETURNS SETOF scheduler.all_firings
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    own CONSTANT uuid[] := scheduler.confined_to(caller);
    brief CONSTANT interval := '1 minute';  -- as in finished_between()
    by_start CONSTANT boolean := until IS NOT NULL;
    few_jobs CONSTANT integer := 2000;
    names text[];
    ended_from timestamptz := coalesce(since, '-infinity');
    ids bigint[];
BEGIN
    until := coalesce(until, 'infinity');
    -- Given the names, the planner knows whether to go by job or by time.
    IF regex IS NOT NULL OR own IS NOT NULL THEN
        names := scheduler.names_ever(first, last, regex, own, few_jobs + 1);
        names := CASE WHEN cardinality(names) <= few_jobs THEN names END;
    END IF;
    -- Once enough brief ones have been found, what ended before they began need not be read.
    IF by_start AND most > 0 THEN
        ended_from := greatest(ended_from, (
            SELECT f.ended_at - brief FROM scheduler.finished f
            WHERE f.ended_at BETWEEN ended_from AND until
              AND (f.ended_at - f.started_at > brief) IS NOT TRUE
              AND scheduler.is_sought(f.job_name, f.tenant_id, f.status, names, first, last, regex, own, failed_only)
            ORDER BY f.ended_at DESC OFFSET most - 1 LIMIT 1));
    END IF;
    ids := ARRAY(
        SELECT f.id
        FROM (SELECT id, job_name, tenant_id, status, started_at, ended_at
              FROM scheduler.finished_between(ended_from, until)
              UNION ALL
              SELECT id, job_name, tenant_id, status, started_at, ended_at FROM scheduler.running
              WHERE started_at <= until AND (coalesce(ended_at, now()) >= since) IS NOT FALSE) f
        WHERE scheduler.is_sought(f.job_name, f.tenant_id, f.status, names, first, last, regex, own, failed_only)
        ORDER BY CASE WHEN by_start THEN least(f.started_at, f.ended_at) END DESC, f.id + 0 DESC LIMIT most);
    RETURN QUERY SELECT * FROM scheduler.all_firings f WHERE f.id = ANY (ids)
                 ORDER BY CASE WHEN by_start THEN least(f.started_at, f.ended_at) END DESC, f.id + 0 DESC;
END $$;

CREATE OR REPLACE FUNCTION scheduler.usual_duration(job_name text, caller scheduler.caller DEFAULT current_user)
RETURNS interval LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN make_interval(secs => scheduler.usual_seconds(scheduler.meant_name(job_name, caller),
                                                         scheduler.confined_to(caller)));
END $$;
