-- Defining jobs and acting on them. All go through the public views and functions, so a role that
-- was granted "manage" can run them. Durations travel as seconds.

-- name: stored_jobs
-- One job, or with no name all.
SELECT name, schedule, timezone, action, payload, active, date_part('epoch', timeout) AS timeout,
       overlap, date_part('epoch', grace) AS grace, description, version
FROM scheduler.jobs WHERE %(name)s::text IS NULL OR name = %(name)s ORDER BY name;

-- name: job_names
SELECT ARRAY(SELECT name FROM scheduler.jobs ORDER BY name) AS names;

-- name: similar_names
-- Candidates for "did you mean": a slip leaves the start of a name right, or else its end.
(SELECT name FROM scheduler.jobs WHERE name < %(name)s ORDER BY name DESC LIMIT 250)
UNION (SELECT name FROM scheduler.jobs WHERE name > %(name)s ORDER BY name LIMIT 250)
UNION (SELECT name FROM scheduler.jobs
       WHERE right(name, length(%(name)s) / 2) = right(%(name)s, length(%(name)s) / 2) LIMIT 250);

-- name: compare_jobs
-- For each wanted definition, in order: the stored version, what differs, and the rules it breaks.
SELECT coalesce(j.version, 0) AS version, d.changes,
       CASE WHEN d.changes = '{}' THEN '{}'
            ELSE scheduler.job_faults(w.name, w.schedule, w.action, w.payload::jsonb, w.timezone,
                                      make_interval(secs => w.timeout), make_interval(secs => w.grace))
       END AS faults
FROM ROWS FROM (json_to_recordset(%(jobs)s) AS (
         name text, schedule text, timezone text, action text, payload text, active boolean,
         timeout float8, overlap boolean, grace float8, description text)) WITH ORDINALITY AS w
     LEFT JOIN LATERAL (SELECT * FROM scheduler.jobs WHERE name = w.name LIMIT 1) j ON true,
     LATERAL (SELECT array_remove(ARRAY[
         CASE WHEN w.schedule IS DISTINCT FROM j.schedule THEN 'schedule' END,
         CASE WHEN w.timezone IS DISTINCT FROM j.timezone THEN 'timezone' END,
         CASE WHEN w.action IS DISTINCT FROM j.action THEN 'action' END,
         CASE WHEN w.payload::jsonb::text IS DISTINCT FROM j.payload::text THEN 'payload' END,
         CASE WHEN w.active <> j.active THEN 'active' END,
         CASE WHEN w.timeout IS DISTINCT FROM extract(epoch FROM j.timeout)::float8 THEN 'timeout' END,
         CASE WHEN w.overlap IS DISTINCT FROM j.overlap THEN 'overlap' END,
         CASE WHEN w.grace IS DISTINCT FROM extract(epoch FROM j.grace)::float8 THEN 'grace' END,
         CASE WHEN w.description IS DISTINCT FROM j.description THEN 'description' END
     ], NULL) AS changes OFFSET 0) d
ORDER BY w.ordinality;

-- name: put_jobs
SELECT scheduler.put_job(name, schedule, action, payload::jsonb, timezone, active,
                         make_interval(secs => timeout), overlap, make_interval(secs => grace),
                         description, if_version) AS version
FROM json_to_recordset(%(jobs)s) AS w(
    name text, schedule text, timezone text, action text, payload text, active boolean,
    timeout float8, overlap boolean, grace float8, description text, if_version integer);

-- name: missing_names
SELECT n AS name FROM unnest(%(names)s::text[]) n
WHERE (SELECT true FROM scheduler.jobs WHERE name = n) IS NULL;

-- name: pause_jobs
SELECT count(scheduler.pause(name)) FROM unnest(%(names)s::text[]) name;

-- name: resume_jobs
SELECT count(scheduler.resume(name)) FROM unnest(%(names)s::text[]) name;

-- name: remove_jobs
SELECT count(scheduler.remove_job(name)) FROM unnest(%(names)s::text[]) name;

-- name: fire_job
SELECT scheduler.fire(%(name)s) AS id;

-- name: cancel_job
SELECT scheduler.cancel(%(name)s) AS firings;

-- name: freeze
SELECT scheduler.freeze();

-- name: thaw
SELECT scheduler.thaw();
