-- Tenants, for the command line. A member's view has only its own.

-- name: all_tenants
SELECT name, allow, max_jobs, max_running, jobs, created_at FROM scheduler.tenants ORDER BY name;

-- name: named_tenants
SELECT name, allow, max_jobs, max_running FROM scheduler.tenants WHERE name = ANY (%(names)s::text[]);

-- name: put_tenants
SELECT count(scheduler.put_tenant(name, allow, max_jobs => max_jobs, max_running => max_running))
FROM json_to_recordset(%(tenants)s) AS t (name text, allow jsonb, max_jobs integer, max_running integer);

-- name: remove_tenant
SELECT scheduler.remove_tenant(%(name)s);

-- name: tenant_key
SELECT scheduler.tenant_key_for(%(name)s) AS key;

-- name: set_tenant_key
SELECT scheduler.set_tenant_key(%(name)s, %(key)s);
