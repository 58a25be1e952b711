-- What is there before anything changes. The upgrade drops its upgrade_* relations when it ends;
-- they are not temporary ones, since the owner may lack the right to make those.

-- The schema cron is ours if it is being added, or has the trigger that has_cron_schema() looks for.
CREATE UNLOGGED TABLE scheduler.upgrade_schema AS
SELECT unnest(ARRAY['scheduler', 'scheduler_mq']) AS name
UNION ALL
SELECT 'cron' WHERE {adding_cron} OR EXISTS (
    SELECT FROM pg_trigger WHERE tgrelid = to_regclass('scheduler.job_version') AND tgname = 'keep_jobids');

CREATE VIEW scheduler.upgrade_object AS
WITH our_schema AS (
    SELECT oid, nspname FROM pg_namespace WHERE nspname IN (SELECT name FROM scheduler.upgrade_schema)
)
SELECT 'ROUTINE' AS kind, p.oid, p.proname::text AS short_name,
       format('%s.%s', s.nspname, p.proname) AS name,
       format('%s.%s(%s)', s.nspname, p.proname, oidvectortypes(p.proargtypes)) AS signature,
       p.oid::regprocedure::text AS sql_name,
       -- CREATE OR REPLACE can add to the end of a shape, and can add defaults.
       format('%s (%s) %s;', p.prokind, pg_get_function_identity_arguments(p.oid),
              pg_get_function_result(p.oid)) AS shape,
       p.pronargdefaults AS defaults,
       p.xmin::text AS written_by, p.proacl AS acl
FROM pg_proc p JOIN our_schema s ON s.oid = p.pronamespace
UNION ALL
SELECT CASE c.relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END, c.oid, c.relname,
       format('%s.%s', s.nspname, c.relname), format('%s.%s', s.nspname, c.relname),
       c.oid::regclass::text,
       (SELECT string_agg(format('%I %s %s;', a.attname, format_type(a.atttypid, a.atttypmod),
                                 a.attcollation), '' ORDER BY a.attnum)
        FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0),
       0,
       (SELECT r.xmin::text FROM pg_rewrite r WHERE r.ev_class = c.oid AND r.rulename = '_RETURN'),
       c.relacl
FROM pg_class c JOIN our_schema s ON s.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'S')
UNION ALL
SELECT 'TRIGGER', t.oid, t.tgname, t.tgname, format('%s on %s.%s', t.tgname, s.nspname, c.relname),
       format('%I ON %s', t.tgname, c.oid::regclass), '', 0, t.xmin::text, NULL
FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN our_schema s ON s.oid = c.relnamespace
WHERE NOT t.tgisinternal;

CREATE UNLOGGED TABLE scheduler.upgrade_old_object AS
SELECT oid, name FROM scheduler.upgrade_object;

CREATE UNLOGGED TABLE scheduler.upgrade_old_grant AS
SELECT o.kind, o.oid, o.name, NULL::name AS column_name, g.grantee, g.privilege_type, g.is_grantable
FROM scheduler.upgrade_object o, aclexplode(o.acl) g
UNION ALL
SELECT o.kind, o.oid, o.name, a.attname, g.grantee, g.privilege_type, g.is_grantable
FROM scheduler.upgrade_object o JOIN pg_attribute a ON a.attrelid = o.oid, aclexplode(a.attacl) g
WHERE o.kind IN ('VIEW', 'TABLE');
