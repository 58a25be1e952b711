-- Tenants, for the command line. A member's view has only its own.

-- name: all_tenants
SELECT name, allow, max_jobs, max_running, jobs, created_at FROM scheduler.tenants ORDER BY name;

-- name: named_tenants
SELECT name, allow, max_jobs, max_running FROM scheduler.tenants WHERE name = ANY (%(names)s::text[]);

-- name: role_powers
SELECT r.oid = c.relowner AS is_owner, r.rolsuper AS is_superuser,
       (SELECT min(other.rolname::text) FROM pg_roles other
        WHERE (other.rolsuper OR other.oid = c.relowner) AND pg_has_role(r.oid, other.oid, 'MEMBER')) AS may_become
FROM pg_roles r, pg_class c WHERE r.rolname = %(name)s AND c.oid = 'scheduler.overview'::regclass;

-- name: put_tenants
SELECT count(scheduler.put_tenant(name, allow, max_jobs => max_jobs, max_running => max_running))
FROM json_to_recordset(%(tenants)s) AS t (name text, allow jsonb, max_jobs integer, max_running integer);

-- name: remove_tenant
SELECT scheduler.remove_tenant(%(name)s);

-- name: tenant_key
SELECT scheduler.tenant_key_for(%(name)s) AS key;

-- name: set_tenant_key
SELECT scheduler.set_tenant_key(%(name)s, %(key)s);
