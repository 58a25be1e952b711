-- What each level of ../api/90_access.sql opens here, as GRANT and REVOKE write it, and the object
-- that each privilege comes with.
CREATE OR REPLACE FUNCTION cron.privileges_of(levels text[]) RETURNS TABLE (privilege text, object oid)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH rule (level, verb, names) AS (VALUES
        ('read', 'SELECT', '{job, job_run_details, visible_job, visible_id}'::name[]),
        ('read', 'EXECUTE', '{jobs, ids, runs_of}'),
        ('manage', 'UPDATE', '{job}'),
        ('manage', 'DELETE', '{job, job_run_details}'),
        ('manage', 'EXECUTE', '{schedule, schedule_in_database, alter_job, unschedule, put, change, remove}')
    ), held AS (
        SELECT * FROM rule WHERE ARRAY[level, 'scoped ' || level] && levels
    )
    SELECT format('%s ON %s', verb, c.oid::regclass), c.oid
    FROM held JOIN pg_class c ON c.relname = ANY (names) AND c.relnamespace = 'cron'::regnamespace
    WHERE verb <> 'EXECUTE'
    UNION
    SELECT format('EXECUTE ON ROUTINE %s', p.oid::regprocedure), p.oid
    FROM held JOIN pg_proc p ON p.proname = ANY (names) AND p.pronamespace = 'cron'::regnamespace
    WHERE verb = 'EXECUTE'
    UNION
    SELECT 'USAGE ON SCHEMA cron', 'cron.job'::regclass FROM held
$$;
