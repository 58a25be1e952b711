-- Storing what became of the firings that a daemon has claimed.

-- name: finish
-- Stores outcomes, and counts them. Sending one twice changes nothing.
WITH ended AS (
    DELETE FROM scheduler.running r
    USING scheduler.outcome_rows(
              ids => %(ids)s, job_names => %(job_names)s, starts => %(starts)s, ends => %(ends)s,
              statuses => %(statuses)s, errors => %(errors)s, details => %(details)s) o,
          LATERAL (SELECT ctid FROM scheduler.running
                   WHERE job_name = o.job_name AND id = o.id LIMIT 1) found
    WHERE r.ctid = found.ctid AND r.daemon = %(daemon)s::text
    RETURNING r.scheduled_for, r.due_since, r.due_at, r.job_version, r.manual, r.tenant_id, r.action,
              r.daemon, o.*
), stored AS (
    INSERT INTO scheduler.finished (id, scheduled_for, due_since, due_at, started_at, ended_at, job_version,
                                    manual, job_name, tenant_id, action, daemon, status, error, detail,
                                    warnings)
    SELECT id, scheduled_for, due_since, due_at, started_at, ended_at, job_version,
           manual, job_name, tenant_id, action, daemon, status, error, detail,
           CASE WHEN %(warnings)s::jsonb IS NOT NULL THEN (%(warnings)s::jsonb ->> id::text)::integer END
    FROM ended
)
SELECT count(*) FROM ended;

-- name: correct
-- Puts true outcomes in place of the 'unknown' that another daemon wrote.
UPDATE scheduler.finished f
SET started_at = o.started_at, ended_at = o.ended_at, status = o.status, error = o.error,
    detail = o.detail, warnings = (%(warnings)s::jsonb ->> o.id::text)::integer
FROM scheduler.outcome_rows(
         ids => %(ids)s, job_names => %(job_names)s, starts => %(starts)s, ends => %(ends)s,
         statuses => %(statuses)s, errors => %(errors)s, details => %(details)s) o,
     LATERAL (SELECT ctid, status FROM scheduler.finished
              WHERE job_name = o.job_name AND id = o.id LIMIT 1) found
WHERE f.ctid = found.ctid AND f.daemon = %(daemon)s::text AND found.status = 'unknown';

-- name: annotate
-- Tells of firings still at work: where they run, or that they outlived their cancellation.
UPDATE scheduler.running r
SET detail = o.detail, error = o.error,
    status = CASE WHEN o.error IS NULL THEN 'running' ELSE 'unknown' END,
    ended_at = CASE WHEN o.error IS NOT NULL THEN now() END
FROM json_to_recordset(%(notes)s::json)
         AS o(id bigint, job_name text, error text, detail text),
     LATERAL (SELECT ctid FROM scheduler.running
              WHERE job_name = o.job_name AND id = o.id LIMIT 1) found
WHERE r.ctid = found.ctid AND r.daemon = %(daemon)s::text;

-- name: hand_back
-- Undoes claims whose action never started, as if they had not been made. One that cannot be
-- undone, since its job has moved on, is left for "finish" to record.
WITH handed AS MATERIALIZED (
    SELECT * FROM json_to_recordset(%(firings)s::json) AS o(id bigint, job_name text, line text)
), found AS MATERIALIZED (
    SELECT r.*, j.job, o.line,
           r.manual OR j.active AND j.invalid IS NULL AND j.planned_from <= r.started_at
                       AND j.last_claimed = r.scheduled_for AS undoable
    FROM handed o,
         LATERAL (SELECT ctid AS record, * FROM scheduler.running
                  WHERE job_name = o.job_name AND id = o.id AND daemon = %(daemon)s::text LIMIT 1) r
         LEFT JOIN LATERAL (SELECT ctid AS job, * FROM scheduler.job WHERE name = r.job_name
                            LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) j ON true
    WHERE r.id <> ALL (ARRAY(SELECT firing_id FROM scheduler.cancellation))
), claim AS (
    SELECT * FROM found WHERE job IS NOT NULL AND undoable
), rewound AS (
    UPDATE scheduler.job j
    SET next_at = coalesce(c.due_since, c.scheduled_for) + scheduler.start_offset(j.name, j.spread),
        last_claimed = coalesce(c.due_since, c.scheduled_for) - interval '1 second',
        -- A job that was edited meanwhile may need something else now.
        line = CASE WHEN j.version = c.job_version AND c.line <> '' THEN c.line ELSE j.pace END
    FROM claim c WHERE j.ctid = c.job AND NOT c.manual
    RETURNING c.id, c.record
), requested AS (
    INSERT INTO scheduler.request (id, job_name, action, scheduled_for, requested_at, line)
    SELECT id, job_name, action, scheduled_for, coalesce(due_at, scheduled_for), line FROM claim WHERE manual
), undone AS (
    DELETE FROM scheduler.running WHERE ctid = ANY (ARRAY(
        SELECT record FROM rewound UNION ALL SELECT record FROM claim WHERE manual))
    RETURNING id
)
SELECT json_build_object(
           -- One with no record was undone by a commit that the daemon never heard of.
           'undone', coalesce(array_agg(id), '{}') || ARRAY(
               SELECT o.id FROM handed o
               WHERE (SELECT true FROM scheduler.all_firings f
                      WHERE f.job_name = o.job_name AND f.id = o.id AND f.daemon = %(daemon)s::text
                      LIMIT 1) IS NULL),
           'locked', ARRAY(SELECT id FROM found WHERE job IS NULL
                              AND (SELECT true FROM scheduler.job WHERE name = job_name))),
       CASE WHEN count(*) > 0 THEN pg_notify('scheduler', '') END
FROM undone;

-- name: close_forgotten
-- Closes this daemon's records that it knows nothing of. Those of the claim in doubt, whose commit
-- it never heard of, were not started. Any other was brought back by a failover or a restore.
WITH lost AS (
    DELETE FROM scheduler.running
    WHERE daemon = %(daemon)s::text
      AND id NOT IN (SELECT json_array_elements_text(%(known_ids)s::json)::bigint)
    RETURNING *, started_at = to_timestamp(%(claim_in_doubt)s::float8)
                 OR scheduler.is_within_lead(started_at, to_timestamp(%(claim_in_doubt)s::float8)) AS unstarted
)
INSERT INTO scheduler.finished (id, scheduled_for, due_since, due_at, started_at, ended_at, job_version,
                                manual, job_name, tenant_id, action, daemon, status, error, detail)
SELECT scheduler.announce(id), scheduled_for, due_since, due_at,
       CASE WHEN unstarted IS NOT TRUE THEN started_at END, now(),
       job_version, manual, job_name, tenant_id, action, daemon,
       CASE WHEN unstarted THEN 'failed' ELSE 'unknown' END,
       CASE WHEN unstarted THEN 'never started: the connection was lost while it was being claimed'
            ELSE 'its outcome was lost in a failover or a restore' END, detail
FROM lost;

-- name: drop_cancellations
-- Those whose firing has ended.
DELETE FROM scheduler.cancellation WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM scheduler.cancellation c
    WHERE (SELECT true FROM scheduler.running r
           WHERE r.job_name = c.job_name AND r.id = c.firing_id) IS NULL
    FOR UPDATE SKIP LOCKED));
