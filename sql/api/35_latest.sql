-- The newest records. Through a barrier view, ORDER BY and LIMIT would read all that match.

-- The planner copies this into its caller, and then runs one half.
CREATE OR REPLACE FUNCTION scheduler.newest_of_job(
    name text, failed_only boolean, most bigint, before_id bigint DEFAULT 9223372036854775807
) RETURNS SETOF scheduler.all_firings LANGUAGE sql STABLE AS $$
    (SELECT * FROM scheduler.all_firings
     WHERE NOT failed_only AND job_name >= name AND (job_name, id) < (name, before_id)
     ORDER BY job_name DESC, id DESC LIMIT most)
    UNION ALL
    (SELECT * FROM scheduler.all_firings
     WHERE failed_only AND job_name >= name AND (job_name, id) < (name, before_id)
       AND status <> 'succeeded' AND status <> 'running'
     ORDER BY job_name DESC, id DESC LIMIT most)
$$;

-- They are among the newest of the jobs that fired last. With no "tenant_ids", of any tenant or none.
CREATE OR REPLACE FUNCTION scheduler.newest_of_jobs(
    names text[], tenant_ids uuid[], failed_only boolean, most bigint,
    before_id bigint DEFAULT 9223372036854775807
) RETURNS SETOF scheduler.all_firings LANGUAGE sql STABLE AS $$
    SELECT f.*
    FROM (SELECT name
          FROM unnest(names) AS name, LATERAL scheduler.newest_of_job(name, failed_only, 1, before_id) newest
          WHERE tenant_ids IS NULL OR newest.tenant_id = ANY (tenant_ids)
          ORDER BY newest.id DESC LIMIT most) AS recent,
         LATERAL scheduler.newest_of_job(recent.name, failed_only, most, before_id) f
    WHERE tenant_ids IS NULL OR f.tenant_id = ANY (tenant_ids) ORDER BY f.id DESC LIMIT most
$$;

CREATE OR REPLACE FUNCTION scheduler.newest_of_tenants(
    tenant_ids uuid[], failed_only boolean, most bigint, before_id bigint DEFAULT 9223372036854775807,
    name_regex text DEFAULT NULL
) RETURNS SETOF scheduler.all_firings LANGUAGE sql STABLE AS $$
    SELECT f.*
    FROM (SELECT array_agg(ever.name) AS names
          FROM scheduler.tenant t,
               LATERAL (SELECT DISTINCT v.name FROM scheduler.job_version v
                        WHERE v.name >= t.name || '/' AND v.name < t.name || '0'
                          AND (v.name ~ name_regex) IS NOT FALSE) ever
          WHERE t.id = ANY (tenant_ids)) AS theirs,
         LATERAL scheduler.newest_of_jobs(theirs.names, tenant_ids, failed_only, most, before_id) f
    ORDER BY f.id DESC
$$;

-- Of one job or of all, the newest first. "failed_only": those that ended and did not succeed.
CREATE OR REPLACE FUNCTION scheduler.latest_firings(
    job_name text DEFAULT NULL, failed_only boolean DEFAULT false, most bigint DEFAULT 20,
    caller scheduler.caller DEFAULT current_user
) RETURNS SETOF scheduler.all_firings
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    wanted CONSTANT text := scheduler.meant_name(job_name, caller);
    own CONSTANT uuid[] := scheduler.confined_to(caller);
BEGIN
    IF wanted IS NOT NULL THEN
        -- What an earlier job of that name left is older, so it can be dropped after the limit.
        RETURN QUERY SELECT * FROM scheduler.newest_of_job(wanted, failed_only, most) f
                     WHERE own IS NULL OR f.tenant_id = ANY (own);
    ELSIF own IS NULL AND failed_only THEN
        RETURN QUERY SELECT * FROM scheduler.all_firings f
                     WHERE f.status <> 'succeeded' AND f.status <> 'running' ORDER BY f.id DESC LIMIT most;
    ELSIF own IS NULL THEN
        RETURN QUERY SELECT * FROM scheduler.all_firings f ORDER BY f.id DESC LIMIT most;
    ELSE
        RETURN QUERY SELECT * FROM scheduler.newest_of_tenants(own, failed_only, most);
    END IF;
END $$;

-- The one that ended last: a long firing has a lower id than the skips that it causes.
CREATE OR REPLACE FUNCTION scheduler.last_error(job_name text, caller scheduler.caller DEFAULT current_user)
RETURNS SETOF scheduler.all_firings
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    name CONSTANT text := scheduler.meant_name(job_name, caller);
BEGIN
    RETURN QUERY
    SELECT * FROM (SELECT * FROM scheduler.all_firings f
                   WHERE f.job_name BETWEEN name AND name AND f.status <> 'succeeded' AND f.status <> 'running'
                   ORDER BY f.job_name DESC, f.ended_at DESC, f.id DESC LIMIT 1) AS latest
    WHERE scheduler.reaches(caller, 'read', latest.tenant_id);
END $$;
