-- How the installation and its jobs are now, through the views that "read" opens.
-- docs/architecture.md explains the forms that are there for the planner.

-- name: situation
SELECT frozen_at, frozen_by, is_copy,
       CASE WHEN %(every_job)s THEN running
            ELSE (SELECT count(*) FROM scheduler.firings
                  WHERE ended_at IS NULL AND scheduler.is_selected(job_name, %(first)s, %(last)s, %(regex)s))
       END AS running,
       (SELECT count(*) FROM scheduler.fire_requests
        WHERE scheduler.is_selected(job_name, %(first)s, %(last)s, %(regex)s)) AS requested,
       (SELECT count(*) FROM scheduler.daemons WHERE alive) AS daemons,
       (SELECT count(*) FROM scheduler.daemons WHERE alive AND draining) AS draining
FROM scheduler.overview;

-- name: now
SELECT date_part('epoch', now());

-- name: job_counts
SELECT (SELECT count(*) FROM scheduler.jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)) AS total,
       (SELECT count(*) FROM scheduler.troubled_jobs
        WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)) AS troubled,
       (SELECT count(*) FROM scheduler.warned_jobs
        WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)) AS warned;

-- name: job_states
-- Troubled jobs first. If they fall short of the limit, "troubled" holds them all.
WITH troubled AS MATERIALIZED (
    SELECT name FROM scheduler.troubled_jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)
    ORDER BY name LIMIT %(limit)s
), shown AS MATERIALIZED (
    SELECT name, true AS troubled FROM troubled
    UNION ALL
    (SELECT name, false FROM scheduler.jobs
     WHERE name NOT IN (TABLE troubled) AND scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s)
     ORDER BY name LIMIT %(limit)s - (SELECT count(*) FROM troubled))
)
SELECT s.name, s.tenant, s.state, shown.troubled, s.schedule, s.timezone, s.action, s.next_at, s.running,
       r.last_status, r.last_at, r.last_warnings, coalesce(r.outcomes, '{}') AS outcomes,
       coalesce(r.warnings, '{}') AS warnings
FROM shown,
     LATERAL (SELECT * FROM scheduler.job_status WHERE name = shown.name LIMIT 1) s,
     LATERAL (SELECT array_agg(status ORDER BY id) AS outcomes, array_agg(warnings ORDER BY id) AS warnings,
                     (array_agg(warnings ORDER BY id DESC) FILTER (WHERE status <> 'running'))[1] AS last_warnings,
                     (array_agg(status ORDER BY id DESC) FILTER (WHERE status <> 'running'))[1] AS last_status,
                     (array_agg(ended_at ORDER BY id DESC) FILTER (WHERE status <> 'running'))[1] AS last_at
              FROM scheduler.latest_firings(shown.name, most => %(outcomes)s)) r
ORDER BY shown.troubled DESC, shown.name;

-- name: job_state
SELECT state, next_at, running, invalid_reason, last_success_at
FROM scheduler.job_status WHERE name = %(name)s;
