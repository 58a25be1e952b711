-- Bringing changes to @trouble jobs. ../api/58_alerts.sql has the rules.

-- name: gather_changes
-- Answers whether it was this daemon's turn.
SELECT to_json(scheduler.gather_changes(
    %(page_size)s::integer, delay => make_interval(secs => %(delay)s::float8),
    spacing => make_interval(secs => %(spacing)s::float8)));

-- name: alert_work
SELECT json_build_object(
    'waits', waits,
    'more', (SELECT min(firing_id) FROM scheduler.alert_outcome) IS NOT NULL)
FROM scheduler.alert_work;

-- name: locked_names
-- Of jobs that this cycle has locked. The claim gives them new addresses.
SELECT coalesce(json_agg(DISTINCT j.name), '[]')
FROM json_array_elements_text(%(jobs)s::json) AS g(jobs), unnest(g.jobs::tid[]) AS locked (job),
     LATERAL (SELECT name FROM scheduler.job WHERE ctid = locked.job LIMIT 1) j;

-- name: take_changes
SELECT coalesce(json_object_agg(firing_id, news), '{}')
FROM json_array_elements_text(%(alerts)s::json) AS alert,
     scheduler.take_changes(alert, claimed_by => %(daemon)s::text);
