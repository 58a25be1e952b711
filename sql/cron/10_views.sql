-- pg_cron's two tables, as views. Revoking USAGE on the schema scheduler closes them too.
-- docs/architecture.md explains the forms that are there for the planner.

-- Private: each version of an execute_sql job, in pg_cron's terms.
CREATE OR REPLACE VIEW cron.definition AS
SELECT v.name, v.version, v.tenant_id,
       CASE WHEN v.tenant_id IS NULL THEN v.name
            ELSE substr(v.name, strpos(v.name, '/') + 1) END COLLATE "default" AS jobname,
       CASE jsonb_typeof(v.payload -> 'statement')
            WHEN 'array' THEN array_to_string(
                ARRAY(SELECT jsonb_array_elements_text(v.payload -> 'statement')), E';\n')
            ELSE v.payload ->> 'statement' END AS command,
       coalesce(v.payload ->> 'database', current_database()::text COLLATE "default") AS database,
       CASE WHEN v.tenant_id IS NULL
            THEN (SELECT pg_get_userbyid(relowner)::text FROM pg_class WHERE oid = 'scheduler.job'::regclass)
            ELSE (SELECT t.allow #>> '{execute_sql,role}' FROM scheduler.tenant t WHERE t.id = v.tenant_id)
       END COLLATE "default" AS username
FROM scheduler.job_version v WHERE v.action = 'execute_sql';

-- Private, since it is no barrier.
CREATE OR REPLACE VIEW cron.present_job AS
SELECT i.jobid,
       CASE WHEN j.schedule = i.respelled THEN i.written ELSE j.schedule END COLLATE "default" AS schedule,
       d.command, 'localhost'::text AS nodename, current_setting('port')::integer AS nodeport,
       d.database, d.username, j.active, CASE WHEN NOT i.unnamed THEN d.jobname END AS jobname,
       j.name, j.tenant_id
FROM scheduler.visible_jobs j
     JOIN scheduler.cron_id i ON i.job_name = j.name AND i.last_version IS NULL
     JOIN cron.definition d ON d.name = j.name AND d.version = j.version
WHERE has_schema_privilege('scheduler', 'USAGE');

CREATE OR REPLACE VIEW cron.visible_job WITH (security_barrier) AS
SELECT jobid, schedule, command, nodename, nodeport, database, username, active, jobname
FROM cron.present_job;

-- The id of each job, removed or not, that has a firing.
CREATE OR REPLACE VIEW cron.visible_id WITH (security_barrier) AS
SELECT DISTINCT i.jobid FROM scheduler.cron_id i
WHERE has_schema_privilege('scheduler', 'USAGE')
  -- The name comes first, so that another tenant's job costs a member no probe of an index.
  -- With = for BETWEEN, the probe looks costly enough for a second of compiling.
  AND CASE WHEN (SELECT sees_all FROM scheduler.reader)
                OR split_part(i.job_name, '/', 1) IN (SELECT name FROM scheduler.member_tenants)
                   AND (SELECT v.tenant_id FROM scheduler.job_version v
                        WHERE v.name BETWEEN i.job_name AND i.job_name AND v.version = i.first_version
                        LIMIT 1)
                       = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[])
           THEN (SELECT true FROM scheduler.all_firings f WHERE f.job_name BETWEEN i.job_name AND i.job_name
                 ORDER BY f.job_name DESC, f.id DESC LIMIT 1) END;

-- Whoever may write to a view may LOCK it, and with it every table that it reads, which would stop
-- all firings. LOCK does not look into a function, while the planner looks into one like these two.
CREATE OR REPLACE FUNCTION cron.jobs() RETURNS SETOF cron.visible_job
LANGUAGE sql STABLE AS 'SELECT * FROM cron.visible_job';

CREATE OR REPLACE FUNCTION cron.ids() RETURNS SETOF cron.visible_id
LANGUAGE sql STABLE AS 'SELECT * FROM cron.visible_id';

-- A nested loop would read a job's firings once for each of its versions.
CREATE OR REPLACE FUNCTION cron.runs_of(job_id bigint, caller scheduler.caller DEFAULT current_user)
RETURNS TABLE (runid bigint, database text, username text, command text, status text,
               return_message text, start_time timestamptz, end_time timestamptz)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_nestloop = off SET plan_cache_mode = force_generic_plan
SET jit = off ROWS 100 AS $$
DECLARE
    i scheduler.cron_id;
BEGIN
    FOR i IN SELECT * FROM scheduler.cron_id WHERE jobid = job_id LOOP
        CONTINUE WHEN NOT has_schema_privilege(caller, 'scheduler', 'USAGE') OR NOT scheduler.reaches(
            caller, 'read', (SELECT v.tenant_id FROM scheduler.job_version v
                             WHERE v.name = i.job_name AND v.version = i.first_version));
        RETURN QUERY
        WITH d AS MATERIALIZED (
            SELECT *, (SELECT true FROM scheduler.former_allow a WHERE a.tenant_id = v.tenant_id LIMIT 1)
                      AS tenant_changed
            FROM cron.definition v
            WHERE name = i.job_name AND version >= i.first_version AND (version <= i.last_version) IS NOT FALSE
        )
        SELECT f.id, d.database,
               coalesce(CASE WHEN d.tenant_changed THEN (
                   SELECT a.allow #>> '{execute_sql,role}' FROM scheduler.former_allow a
                   WHERE a.tenant_id = d.tenant_id AND a.ended_at > coalesce(f.started_at, f.ended_at)
                   ORDER BY a.ended_at LIMIT 1) END, d.username),
               d.command,
               -- Applications look for 'failed', and must not miss what has no word in pg_cron.
               CASE WHEN f.status IN ('running', 'succeeded') THEN f.status ELSE 'failed' END,
               CASE WHEN f.status = 'failed' THEN f.error
                    WHEN f.status <> 'succeeded' THEN f.status || ': ' || f.error
                    WHEN f.tag = 'SELECT 1' THEN '1 row'
                    WHEN starts_with(f.tag, 'SELECT ') THEN split_part(f.tag, ' ', 2) || ' rows'
                    ELSE f.tag END,
               coalesce(f.started_at, f.ended_at), f.ended_at
        FROM (SELECT e.id, e.job_name, e.job_version, e.status, e.error, e.started_at, e.ended_at,
                     split_part(e.detail, E'\n', 1) AS tag FROM scheduler.finished e
              UNION ALL
              SELECT r.id, r.job_name, r.job_version, r.status, r.error, r.started_at, r.ended_at, NULL
              FROM scheduler.running r) f
             JOIN d ON d.version = f.job_version
        WHERE f.job_name = i.job_name;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW cron.job AS SELECT * FROM cron.jobs();

-- Job by job, so that a query for some jobs, or a member's, reads no other's firings.
CREATE OR REPLACE VIEW cron.job_run_details AS
SELECT i.jobid, r.runid, NULL::integer AS job_pid, r.database, r.username, r.command, r.status,
       r.return_message, r.start_time, r.end_time
FROM cron.ids() i, cron.runs_of(i.jobid) r;
