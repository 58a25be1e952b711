-- Management over NATS. These run as the owner, so each must keep to the tenant that it is given.

-- name: service_session
SET client_encoding = 'UTF8'; SET statement_timeout = %(timeout)s;

-- name: tenant_keys
SELECT date_part('epoch', now()) AS now, scheduler.copy_id() IS NOT NULL AS is_copy,
       ARRAY(SELECT json_build_object('name', t.name, 'id', t.id, 'key', k.key, 'allow', t.allow)
             FROM scheduler.tenant t JOIN scheduler.tenant_key k ON k.tenant_id = t.id
             WHERE t.name = ANY (%(names)s::text[])) AS keys;

-- name: carry_out
SELECT refusal, problem, remedy, field, firing_id, (job).*,
       scheduler.start_offset((job).name, (job).spread) AS start_offset
FROM scheduler.carry_out(%(requests)s);

-- name: tenants_jobs
-- By name, from "first" on. Those that begin within so many bytes, and one more to show that there is.
WITH found AS MATERIALIZED (
    SELECT name, sum(size) OVER (ORDER BY name ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS before
    FROM (SELECT name, payload_size + coalesce(octet_length(description), 0) AS size FROM scheduler.job
          WHERE name BETWEEN %(first)s AND %(last)s AND name IS DISTINCT FROM %(after)s
            AND tenant_id = %(tenant_id)s::uuid
            AND (name ~ (SELECT scheduler.glob_regex(%(pattern)s) WHERE %(pattern)s::text IS NOT NULL)) IS NOT FALSE
          ORDER BY name LIMIT %(limit)s) AS page
)
SELECT j.*, s.state, s.next_at, s.running, s.invalid_reason, s.last_status, s.last_at, s.last_success_at,
       CASE WHEN s.last_status <> 'succeeded'
            THEN (SELECT error FROM scheduler.newest_of_job(j.name, true, 1)) END AS last_error
FROM found,
     LATERAL (SELECT * FROM scheduler.jobs WHERE name = found.name LIMIT 1) j,
     LATERAL (SELECT * FROM scheduler.job_status WHERE name = found.name LIMIT 1) s
WHERE (found.before < %(most_bytes)s) IS NOT FALSE
ORDER BY found.name;

-- name: tenants_firings
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error, detail,
       daemon, manual, warnings, tenant, due_at
FROM scheduler.newest_of_tenants(
    ARRAY[%(tenant_id)s::uuid], false, %(limit)s, %(before_id)s,
    (SELECT scheduler.glob_regex(%(pattern)s) WHERE %(pattern)s::text IS NOT NULL));

-- name: take_unannounced
SELECT id, job_name, action, status, NULL AS error, tenant_id IS NOT NULL AS has_tenant,
       date_part('epoch', scheduled_for) AS scheduled_for,
       (extract(epoch FROM started_at) * 1000000)::bigint AS started_us,
       (extract(epoch FROM ended_at) * 1000000)::bigint AS ended_us
FROM scheduler.finished WHERE id = ANY (ARRAY(SELECT scheduler.take_unannounced(%(limit)s))) ORDER BY id;
