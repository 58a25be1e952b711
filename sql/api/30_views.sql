-- What users read. Add a column at the end of its view: any other change makes it a new view, and
-- users must then drop their own views on it to upgrade.
-- docs/architecture.md explains the forms that are there for the planner.

-- The first three are private.
CREATE OR REPLACE VIEW scheduler.member_tenants AS
SELECT name FROM scheduler.tenant WHERE id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]);

CREATE OR REPLACE VIEW scheduler.visible_jobs AS
SELECT CASE WHEN tenant_id IS NOT NULL THEN split_part(name, '/', 1) END AS tenant, j.*,
       j.line <> '' AND j.next_at IS NOT NULL
       AND (starts_with(j.line, E'\tjob ')
            OR (SELECT true FROM scheduler.capacity c WHERE c.line = j.line) IS TRUE) AS waits_for_a_place
FROM scheduler.job j
WHERE (SELECT sees_all FROM scheduler.reader)
   OR tenant_id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]);

CREATE OR REPLACE VIEW scheduler.all_firings AS
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error,
       nullif(concat_ws(E'\n',
           'due since ' || to_char(due_since AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
           detail), '') AS detail,
       daemon, manual, warnings,
       CASE WHEN tenant_id IS NOT NULL THEN split_part(job_name, '/', 1) END AS tenant,
       coalesce(due_at, scheduled_for) AS due_at, tenant_id
FROM (SELECT id, job_name, job_version, action, scheduled_for, due_since, started_at, ended_at,
             status, error, detail, daemon, manual, warnings, due_at, tenant_id
      FROM scheduler.finished
      UNION ALL
      SELECT id, job_name, job_version, action, scheduled_for, due_since, started_at, ended_at,
             status, error, detail, daemon, manual, NULL::integer, due_at, tenant_id
      FROM scheduler.running) AS f;

CREATE OR REPLACE VIEW scheduler.tenants AS
SELECT t.name, t.allow, t.max_jobs,
       (SELECT c.max_running FROM scheduler.capacity c
        WHERE c.tenant_id = t.id AND c.group_name IS NULL) AS max_running,
       (SELECT count(*) FROM scheduler.job j
        WHERE j.name >= t.name || '/' AND j.name < t.name || '0') AS jobs,
       t.created_at
FROM scheduler.tenant t
WHERE (SELECT sees_all FROM scheduler.reader)
   OR t.id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]);

-- Those that have jobs, firings or a limit of their own.
CREATE OR REPLACE VIEW scheduler.groups AS
SELECT c.group_name AS name, c.max_running, coalesce(members.jobs, 0) AS jobs,
       coalesce(taken.places, 0) AS running,
       CASE WHEN c.tenant_id IS NOT NULL THEN split_part(c.group_name, '/', 1) END AS tenant
FROM scheduler.capacity c
     LEFT JOIN (SELECT concat(tenant || '/', concurrency_group) AS name, count(*) AS jobs
                FROM scheduler.visible_jobs WHERE concurrency_group IS NOT NULL GROUP BY 1) members
            ON members.name = c.group_name
     LEFT JOIN (SELECT unnest(places) AS line, count(*) AS places
                FROM scheduler.running WHERE places IS NOT NULL GROUP BY 1) taken ON taken.line = c.line
WHERE c.group_name IS NOT NULL AND (c.max_running <> 1 OR members.jobs > 0 OR taken.places > 0)
  AND ((SELECT sees_all FROM scheduler.reader)
       OR c.tenant_id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]));

CREATE OR REPLACE VIEW scheduler.jobs AS
SELECT name, schedule, timezone, action, payload, active, timeout, overlap, grace, description,
       version, tenant, concurrency_group, spread, remove_when_done
FROM scheduler.visible_jobs;

CREATE OR REPLACE VIEW scheduler.job_versions AS
SELECT name, schedule, timezone, action, payload, active, timeout, overlap, grace, description,
       version, removed, changed_at, changed_by,
       CASE WHEN tenant_id IS NOT NULL THEN split_part(name, '/', 1) END AS tenant,
       concurrency_group, spread, remove_when_done
FROM scheduler.job_version
WHERE (SELECT sees_all FROM scheduler.reader)
   OR tenant_id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]);

-- Private. Two halves, of which one is run, so that a member's half can use the index of names.
CREATE OR REPLACE VIEW scheduler.visible_firings AS
SELECT *
FROM (SELECT true AS for_all, * FROM scheduler.all_firings
      UNION ALL
      SELECT false, * FROM scheduler.all_firings) AS f
WHERE CASE WHEN for_all THEN (SELECT sees_all FROM scheduler.reader)
           ELSE NOT (SELECT sees_all FROM scheduler.reader)
                AND job_name >= (SELECT min(name || '/') FROM scheduler.member_tenants)
                AND job_name < (SELECT max(name || '0') FROM scheduler.member_tenants)
                AND tenant_id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[]) END;

CREATE OR REPLACE VIEW scheduler.firings AS
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error, detail,
       daemon, manual, warnings, tenant, due_at
FROM scheduler.visible_firings;

-- For when it becomes a barrier. A query's ORDER BY then reaches no index, but can use the view's own
-- order. The member's half is ordered by name first, or it would walk everyone's firings by id.
CREATE OR REPLACE FUNCTION scheduler.order_firings() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    CREATE OR REPLACE VIEW scheduler.firings AS
    SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error, detail,
           daemon, manual, warnings, tenant, due_at
    FROM ((SELECT * FROM scheduler.visible_firings WHERE for_all ORDER BY id DESC)
          UNION ALL
          (SELECT * FROM scheduler.visible_firings WHERE NOT for_all ORDER BY job_name)) AS f
    ORDER BY id DESC;
END $$;

-- Subqueries, not joins: each costs only when its column is read, and only for the rows shown.
-- What an earlier tenant or job of the same name left is not this job's.
CREATE OR REPLACE VIEW scheduler.job_status AS
SELECT j.name,
       CASE WHEN NOT j.active THEN 'paused'
            WHEN j.pending THEN 'pending'
            WHEN j.invalid IS NOT NULL THEN 'invalid'
            WHEN j.waits_for_a_place THEN 'waiting'
            WHEN j.name IN (SELECT r.job_name FROM scheduler.request r
                            WHERE starts_with(r.line, E'\tjob ')
                               OR r.line IN (SELECT c.line FROM scheduler.capacity c)) THEN 'waiting'
            WHEN j.next_at IS NULL AND j.schedule NOT ILIKE '%@trouble%' THEN 'done'
            ELSE 'active' END AS state,
       j.next_at,
       (SELECT CASE WHEN f.tenant_id IS NOT DISTINCT FROM j.tenant_id THEN f.status END
        FROM scheduler.all_firings f
        WHERE f.job_name BETWEEN j.name AND j.name AND f.status <> 'running'
        ORDER BY f.job_name DESC, f.id DESC LIMIT 1) AS last_status,
       (SELECT CASE WHEN f.tenant_id IS NOT DISTINCT FROM j.tenant_id THEN f.ended_at END
        FROM scheduler.all_firings f
        WHERE f.job_name BETWEEN j.name AND j.name AND f.status <> 'running'
        ORDER BY f.job_name DESC, f.id DESC LIMIT 1) AS last_at,
       CASE WHEN (SELECT true FROM scheduler.trouble t WHERE t.job_name = j.name LIMIT 1)
            THEN (SELECT max(s.last_success_at) FROM scheduler.trouble_success s
                  WHERE s.job_name = j.name)
            ELSE (SELECT CASE WHEN f.tenant_id IS NOT DISTINCT FROM j.tenant_id THEN f.ended_at END
                  FROM scheduler.finished f
                  WHERE f.job_name BETWEEN j.name AND j.name AND f.status = 'succeeded'
                  ORDER BY f.job_name DESC, f.id DESC LIMIT 1) END AS last_success_at,
       EXISTS (SELECT FROM scheduler.running r WHERE r.job_name = j.name) AS running,
       j.invalid AS invalid_reason,
       j.schedule, j.timezone, j.action,
       -- What a daemon should have acted on by now, if this is in the past.
       CASE WHEN j.pending THEN j.planned_from
            WHEN NOT j.waits_for_a_place THEN j.next_at END AS waiting_from,
       j.tenant
FROM scheduler.visible_jobs j;

-- The names of the jobs whose latest firing failed, was skipped or has an unknown outcome.
CREATE OR REPLACE VIEW scheduler.troubled_jobs AS
SELECT j.name, j.tenant
FROM scheduler.latest_trouble t JOIN scheduler.visible_jobs j USING (name) WHERE NOT t.warned
UNION
SELECT j.name, j.tenant
FROM scheduler.running r JOIN scheduler.visible_jobs j ON j.name = r.job_name WHERE r.status = 'unknown';

-- The jobs whose latest firing succeeded with warnings, and how many it gave.
CREATE OR REPLACE VIEW scheduler.warned_jobs AS
SELECT j.name, t.warnings, j.tenant
FROM scheduler.latest_trouble t JOIN scheduler.visible_jobs j USING (name) WHERE t.warned;

-- Those that came with a copy are not waiting: the first daemon or thaw() gives them their records.
CREATE OR REPLACE VIEW scheduler.fire_requests AS
SELECT r.id, r.job_name, r.requested_at, j.tenant,
       coalesce(r.scheduled_for, r.requested_at) AS scheduled_for,
       starts_with(r.line, E'\tjob ')
           OR (SELECT true FROM scheduler.capacity c WHERE c.line = r.line) IS TRUE AS waiting
FROM scheduler.request r JOIN scheduler.visible_jobs j ON j.name = r.job_name
WHERE r.made_on_copy IS NOT NULL OR NOT (SELECT is_copy FROM scheduler.origin);

-- Those whose loop has its session. Every role may see locks, and behind a pooler this one goes with
-- the client.
CREATE OR REPLACE VIEW scheduler.connected_daemons AS
SELECT d.id FROM scheduler.daemon d
WHERE d.database = current_database() AND EXISTS (
    SELECT FROM pg_locks l
    WHERE l.locktype = 'advisory' AND l.pid = (d.loop_backend ->> 'pid')::integer
      AND l.classid = (d.loop_backend ->> 'mark')::oid);

CREATE OR REPLACE VIEW scheduler.daemons AS
SELECT id, host, pid, version, started_at, seen_at, links,
       -- A killed daemon's heartbeat looks fresh for a while, but its session ends at once.
       seen_at > clock_timestamp() - interval '15 seconds'
           AND id IN (SELECT id FROM scheduler.connected_daemons) AS alive,
       draining
FROM scheduler.daemon d;

CREATE OR REPLACE VIEW scheduler.overview AS
SELECT id AS installation, (SELECT max(version) FROM scheduler.migration) AS schema_version,
       -- A copy is frozen before anyone has stored that.
       coalesce(frozen_at, CASE WHEN is_copy THEN now() END) AS frozen_at, frozen_by,
       -- Counts an action that outlived its timeout too: it is still at work.
       (SELECT count(*) FROM scheduler.running
        WHERE (SELECT sees_all FROM scheduler.reader)
           OR tenant_id = ANY ((SELECT tenant_ids FROM scheduler.reader)::uuid[])) AS running,
       (SELECT retention FROM scheduler.setting) AS retention,
       is_copy, (SELECT pruned_until FROM scheduler.setting) AS pruned_until
FROM scheduler.installation, scheduler.origin;
