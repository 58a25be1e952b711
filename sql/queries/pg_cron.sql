-- Importing from pg_cron. Its own database is only read.

-- name: pg_cron_extension
-- The library that runs is that of default_version, even before ALTER EXTENSION ... UPDATE.
SELECT installed_version, default_version FROM pg_available_extensions
WHERE name = 'pg_cron' AND installed_version IS NOT NULL;

-- name: pg_cron_access
SELECT current_user AS role, row_security_active('cron.job') AS hidden,
       coalesce(has_function_privilege(
           to_regprocedure('cron.alter_job(bigint,text,text,text,text,boolean)'), 'EXECUTE'),
           false) AS may_alter,
       ARRAY(SELECT r.rolname FROM pg_namespace n, aclexplode(n.nspacl) g, pg_roles r
             WHERE n.nspname = 'cron' AND g.privilege_type = 'USAGE' AND r.oid = g.grantee
               AND NOT r.rolsuper ORDER BY r.rolname) AS users;

-- name: pg_cron_setting
SELECT coalesce(current_setting(%(name)s, true), '') AS value;

-- name: pg_cron_jobs
-- Whole rows: the columns differ between versions.
SELECT * FROM cron.job ORDER BY jobid;

-- name: pg_cron_dependents
WITH own AS (
    SELECT d.classid, d.objid FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
    WHERE d.deptype = 'e' AND e.extname = 'pg_cron'
)
SELECT DISTINCT CASE WHEN r.oid IS NULL THEN pg_describe_object(d.classid, d.objid, 0)
                     ELSE pg_describe_object('pg_class'::regclass, r.ev_class, 0) END AS dependent
FROM pg_depend d LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
WHERE (d.refclassid, d.refobjid) IN (TABLE own) AND (d.classid, d.objid) NOT IN (TABLE own)
  AND d.classid IN ('pg_rewrite'::regclass, 'pg_proc'::regclass)
ORDER BY 1;

-- name: pg_cron_last_jobid
SELECT coalesce(max(last_value), 0) AS jobid FROM pg_sequences
WHERE schemaname = 'cron' AND sequencename = 'jobid_seq';

-- name: role_traits
-- Only the names of settings: a value may be a secret.
SELECT ARRAY(SELECT DISTINCT split_part(setting, '=', 1)
             FROM pg_db_role_setting s LEFT JOIN pg_database d ON d.oid = s.setdatabase,
                  unnest(s.setconfig) AS setting
             WHERE s.setrole = r.oid AND (d.datname IS NULL OR d.datname = current_database())
             ORDER BY 1) AS settings,
       EXISTS (SELECT FROM pg_namespace WHERE nspname = r.rolname) AS has_schema,
       ARRAY(SELECT format('%%s.%%I', relnamespace::regnamespace, relname) FROM pg_class c
             WHERE relrowsecurity AND relnamespace IS DISTINCT FROM to_regnamespace('cron')
               AND has_table_privilege(r.oid, c.oid, 'SELECT, INSERT, UPDATE, DELETE')
             ORDER BY 1 LIMIT 5) AS secured_tables
FROM (VALUES (%(role)s::name)) AS wanted (name) LEFT JOIN pg_roles r ON r.rolname = wanted.name;

-- name: which_server
SELECT %(address)s::text AS address, pg_postmaster_start_time() AS started_at,
       current_setting('port')::integer AS port, current_database() AS database;

-- name: daemon_role
-- It is taken to be the one that owns the scheduler's schema.
SELECT pg_get_userbyid(relowner) AS role FROM pg_class WHERE oid = 'scheduler.overview'::regclass;

-- name: acts_as_owner
SELECT pg_has_role(relowner, 'USAGE') AS yes FROM pg_class WHERE oid = 'scheduler.overview'::regclass;

-- name: import_roles
SELECT r.rolname AS name, quote_ident(r.rolname) AS sql_name, r.rolcanlogin AS can_log_in,
       r.rolsuper AS is_superuser, pg_has_role(c.relowner, r.oid, 'MEMBER') AS daemon_is_member,
       EXISTS (SELECT FROM pg_auth_members m
               WHERE m.roleid = c.relowner AND m.member = r.oid) AS is_member_of_daemon,
       ARRAY(SELECT datname FROM pg_database d
             WHERE datallowconn AND has_database_privilege(r.oid, d.oid, 'CONNECT')) AS databases
FROM pg_roles r, pg_class c
WHERE r.rolname = ANY (%(names)s::name[]) AND c.oid = 'scheduler.overview'::regclass;

-- name: tenant_roles
SELECT name AS tenant, allow -> 'execute_sql' ->> 'role' AS role FROM scheduler.tenants;

-- name: job_prefixes
SELECT DISTINCT split_part(name, '/', 1) AS prefix FROM scheduler.jobs WHERE strpos(name, '/') > 0;

-- name: imported_jobs
-- Today's jobs that have had one of these descriptions, even if it was edited since.
SELECT v.description, v.name, substr(v.name, coalesce(length(v.tenant) + 2, 1)) AS short_name,
       v.tenant, v.payload ->> 'statement' AS statement
FROM scheduler.job_versions v
WHERE v.description IN (SELECT unnest(%(descriptions)s::text[]))
  AND NOT EXISTS (SELECT FROM scheduler.job_versions later
                  WHERE later.name = v.name AND later.version >= v.version AND later.removed)
ORDER BY v.name;

-- name: respell_pg_cron
SELECT r.schedule, r.never_runs
FROM unnest(%(schedules)s::text[]) WITH ORDINALITY AS s (written, place),
     scheduler.from_pg_cron(s.written, %(match_dom_and_dow)s) r
ORDER BY s.place;

-- name: set_cron_defaults
SELECT scheduler.set_cron_defaults(%(timezone)s, %(match_dom_and_dow)s)
WHERE %(replace)s OR NOT EXISTS (SELECT FROM scheduler.cron_setting);

-- name: skip_jobids
SELECT scheduler.skip_jobids(%(up_to)s);

-- name: keep_jobid
SELECT scheduler.keep_jobid(%(name)s, %(jobid)s, %(unnamed)s, %(written)s, %(respelled)s) AS kept;
