-- Defining jobs and acting on them. All go through the public views and functions, so a role that
-- was granted "manage" can run them.

-- name: one_job
SELECT * FROM scheduler.jobs WHERE name = %(name)s;

-- name: open_jobs
DECLARE jobs NO SCROLL CURSOR FOR
SELECT * FROM scheduler.jobs WHERE %(every)s OR name = ANY (%(names)s::text[]) ORDER BY name;

-- name: fetch_jobs
FETCH 500 FROM jobs;

-- name: close_jobs
CLOSE jobs;

-- name: names_under
SELECT name FROM scheduler.jobs
WHERE strpos(name, '/') > 0 AND split_part(name, '/', 1) = ANY (%(prefixes)s::text[]) ORDER BY name;

-- name: prunable_names
-- Those that the caller may manage. A role that manages nothing can only plan, and plans for all it sees.
WITH managed AS MATERIALIZED (SELECT tenant FROM scheduler.managed_tenants() AS tenant)
SELECT name FROM scheduler.jobs WHERE tenant IN (TABLE managed) OR NOT EXISTS (TABLE managed) ORDER BY name;

-- name: jobs_of_tenants
SELECT * FROM scheduler.jobs WHERE tenant = ANY (%(tenants)s::text[]) ORDER BY name;

-- name: full_names
-- Most callers have no short names, and one call finds that out.
SELECT CASE WHEN (SELECT scheduler.full_name('any') = 'any') THEN name ELSE scheduler.full_name(name) END
FROM unnest(%(names)s::text[]) WITH ORDINALITY AS given (name, place) ORDER BY place;

-- name: glob_regex
SELECT scheduler.glob_regex(%(pattern)s);

-- name: selected_names
SELECT name FROM scheduler.jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s) ORDER BY name;

-- name: selects_any
SELECT EXISTS (SELECT FROM scheduler.jobs WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s));

-- name: ever_selected_any
SELECT EXISTS (SELECT FROM scheduler.job_versions
               WHERE scheduler.is_selected(name, %(first)s, %(last)s, %(regex)s));

-- name: job_changes
SELECT * FROM scheduler.job_versions WHERE name = %(name)s ORDER BY version DESC LIMIT %(limit)s;

-- name: similar_names
-- Candidates for "did you mean": a slip leaves the start of a name right, or else its end.
(SELECT name FROM scheduler.jobs WHERE name < %(name)s ORDER BY name DESC LIMIT %(of_each_kind)s)
UNION (SELECT name FROM scheduler.jobs WHERE name > %(name)s ORDER BY name LIMIT %(of_each_kind)s)
UNION (SELECT name FROM scheduler.jobs
       WHERE right(name, length(%(name)s) / 2) = right(%(name)s, length(%(name)s) / 2) LIMIT %(of_each_kind)s);

-- name: start_offset
SELECT scheduler.start_offset(%(name)s, make_interval(secs => %(spread)s));

-- name: review_jobs
SELECT version, changes, faults FROM scheduler.job_faults(%(jobs)s);

-- name: put_jobs
SELECT scheduler.put_job(
           name => name, schedule => schedule, timezone => timezone, action => action,
           payload => payload, active => active, timeout => timeout, overlap => overlap,
           grace => grace, description => description, concurrency_group => concurrency_group,
           spread => spread, remove_when_done => remove_when_done, if_version => version,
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
SELECT scheduler.fire(%(name)s, scheduled_for => %(scheduled_for)s::timestamptz) AS id;

-- name: cancel_job
SELECT scheduler.cancel(%(name)s) AS firings;

-- name: freeze
SELECT scheduler.freeze();

-- name: thaw
SELECT date_part('epoch', now()) FROM scheduler.thaw();
