-- Defining jobs and acting on them. All go through the public views and functions, so a role that
-- was granted "manage" can run them.

-- name: one_job
SELECT * FROM scheduler.jobs WHERE name = %(name)s;

-- name: all_jobs
SELECT * FROM scheduler.jobs ORDER BY name;

-- name: job_names
SELECT name FROM scheduler.jobs ORDER BY name;

-- name: job_changes
SELECT * FROM scheduler.job_versions WHERE name = %(name)s ORDER BY version DESC LIMIT %(limit)s;

-- name: similar_names
-- Candidates for "did you mean": a slip leaves the start of a name right, or else its end.
(SELECT name FROM scheduler.jobs WHERE name < %(name)s ORDER BY name DESC LIMIT %(of_each_kind)s)
UNION (SELECT name FROM scheduler.jobs WHERE name > %(name)s ORDER BY name LIMIT %(of_each_kind)s)
UNION (SELECT name FROM scheduler.jobs
       WHERE right(name, length(%(name)s) / 2) = right(%(name)s, length(%(name)s) / 2) LIMIT %(of_each_kind)s);

-- name: review_jobs
SELECT version, changes, faults FROM scheduler.job_faults(%(jobs)s);

-- name: put_jobs
SELECT scheduler.put_job(
           name => name, schedule => schedule, timezone => timezone, action => action,
           payload => payload, active => active, timeout => timeout, overlap => overlap,
           grace => grace, description => description, if_version => version,
           may_have_passed => name = ANY (%(may_have_passed)s::text[])) AS version
FROM json_populate_recordset(NULL::scheduler.job, %(jobs)s);

-- name: missing_names
SELECT n AS name FROM unnest(%(names)s::text[]) n
WHERE (SELECT true FROM scheduler.jobs WHERE name = n) IS NULL;

-- name: pause_jobs
SELECT count(scheduler.pause(name)) FROM unnest(%(names)s::text[]) name;

-- name: resume_jobs
SELECT count(scheduler.resume(name)) FROM unnest(%(names)s::text[]) name;

-- name: remove_jobs
SELECT name FROM unnest(%(names)s::text[]) name
WHERE scheduler.remove_job(name, if_version => %(if_version)s, if_exists => %(if_exists)s);

-- name: fire_job
SELECT scheduler.fire(%(name)s) AS id;

-- name: cancel_job
SELECT scheduler.cancel(%(name)s) AS firings;

-- name: freeze
SELECT scheduler.freeze();

-- name: thaw
SELECT scheduler.thaw();
