-- What users read. Add a column at the end of its view: any other change makes it a new view, and
-- users must then drop their own views on it to upgrade.
-- docs/architecture.md explains the forms that are there for the planner.

CREATE OR REPLACE VIEW scheduler.jobs AS
SELECT name, schedule, timezone, action, payload, active, timeout, overlap, grace, description,
       version
FROM scheduler.job;

CREATE OR REPLACE VIEW scheduler.firings AS
SELECT id, job_name, job_version, action, scheduled_for, started_at, ended_at, status, error,
       nullif(concat_ws(E'\n',
           'due since ' || to_char(due_since AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
           detail), '') AS detail,
       daemon, manual, warnings
FROM (SELECT id, job_name, job_version, action, scheduled_for, due_since, started_at, ended_at,
             status, error, detail, daemon, manual, warnings
      FROM scheduler.finished
      UNION ALL
      SELECT id, job_name, job_version, action, scheduled_for, due_since, started_at, ended_at,
             status, error, detail, daemon, manual, NULL::integer
      FROM scheduler.running) AS f;

-- Subqueries, not joins: each costs only when its column is read, and only for the rows shown.
CREATE OR REPLACE VIEW scheduler.job_status AS
SELECT j.name,
       CASE WHEN NOT j.active THEN 'paused'
            WHEN j.pending THEN 'pending'
            WHEN j.invalid IS NOT NULL THEN 'invalid'
            WHEN j.next_at IS NULL THEN 'done'
            ELSE 'active' END AS state,
       j.next_at,
       (SELECT f.status FROM scheduler.firings f
        WHERE f.job_name BETWEEN j.name AND j.name AND f.status <> 'running'
        ORDER BY f.job_name DESC, f.id DESC LIMIT 1) AS last_status,
       (SELECT f.ended_at FROM scheduler.firings f
        WHERE f.job_name BETWEEN j.name AND j.name AND f.status <> 'running'
        ORDER BY f.job_name DESC, f.id DESC LIMIT 1) AS last_at,
       CASE WHEN (SELECT true FROM scheduler.trouble t WHERE t.job_name = j.name LIMIT 1)
            THEN (SELECT max(s.last_success_at) FROM scheduler.trouble_success s
                  WHERE s.job_name = j.name)
            ELSE (SELECT f.ended_at FROM scheduler.finished f
                  WHERE f.job_name BETWEEN j.name AND j.name AND f.status = 'succeeded'
                  ORDER BY f.job_name DESC, f.id DESC LIMIT 1) END AS last_success_at,
       EXISTS (SELECT FROM scheduler.running r WHERE r.job_name = j.name) AS running,
       j.invalid AS invalid_reason,
       j.schedule, j.timezone, j.action,
       -- What a daemon should have acted on by now, if this is in the past.
       CASE WHEN j.pending THEN j.planned_from ELSE j.next_at END AS waiting_from
FROM scheduler.job j;

-- The names of the jobs whose latest firing failed, was skipped or has an unknown outcome.
CREATE OR REPLACE VIEW scheduler.troubled_jobs AS
SELECT name FROM scheduler.latest_trouble WHERE NOT warned
UNION
SELECT r.job_name FROM scheduler.running r
WHERE r.status = 'unknown' AND EXISTS (SELECT FROM scheduler.job j WHERE j.name = r.job_name);

-- The jobs whose latest firing succeeded with warnings, and how many it gave.
CREATE OR REPLACE VIEW scheduler.warned_jobs AS
SELECT name, warnings FROM scheduler.latest_trouble WHERE warned;

-- Those that came with a copy are not waiting: the first daemon or thaw() gives them their records.
CREATE OR REPLACE VIEW scheduler.fire_requests AS
SELECT id, job_name, requested_at FROM scheduler.request
WHERE made_on_copy IS NOT NULL OR NOT (SELECT is_copy FROM scheduler.origin);

CREATE OR REPLACE VIEW scheduler.daemons AS
SELECT id, host, pid, version, started_at, seen_at, links,
       -- A killed daemon's heartbeat looks fresh for a while, but its session ends at once.
       seen_at > clock_timestamp() - interval '15 seconds' AND EXISTS (
           SELECT FROM pg_stat_activity a
           WHERE a.application_name = 'scheduler ' || d.id || ' loop' AND a.datname = current_database()
       ) AS alive,
       draining
FROM scheduler.daemon d;

CREATE OR REPLACE VIEW scheduler.overview AS
SELECT id AS installation, (SELECT max(version) FROM scheduler.migration) AS schema_version,
       -- A copy is frozen before anyone has stored that.
       coalesce(frozen_at, CASE WHEN is_copy THEN now() END) AS frozen_at, frozen_by,
       -- Counts an action that outlived its timeout too: it is still at work.
       (SELECT count(*) FROM scheduler.running) AS running,
       (SELECT retention FROM scheduler.setting) AS retention,
       is_copy
FROM scheduler.installation, scheduler.origin;
