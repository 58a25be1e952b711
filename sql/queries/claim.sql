-- Finding what is due and claiming it. Instants travel as seconds since the epoch.
-- docs/architecture.md explains the form that the loop's queries must keep.

-- name: lock_due
-- Locks what is to be claimed: per line the oldest due jobs and requests that there is room
-- for, and besides those the pending jobs. Jobs that share a schedule and an instant come as one
-- group, for the daemon to compute their next occurrence once.
WITH asked AS MATERIALIZED (
    SELECT *, CASE WHEN line <> '' AND NOT past_grace THEN scheduler.lock_places(line) END AS places
    FROM json_to_recordset(%(rooms)s::json)
         AS asked(action text, line text, size integer, usual_timeout float8, past_grace boolean)
), locked AS (
    SELECT d.*, CASE WHEN %(quick_within)s::interval IS NULL THEN false
                     ELSE NOT scheduler.known_quick(d.name, make_interval(secs => room.usual_timeout),
                                                    %(quick_within)s::interval) END AS slow,
           scheduler.places_needed(d.name, d.tenant_id, d.concurrency_group, room.action = ANY (ARRAY(
               SELECT json_array_elements_text(%(blocking)s::json)))) IS NOT NULL
           -- As a rule no job is catching up, and that is found out once.
           OR (SELECT min(job_name) FROM scheduler.catching_up) IS NOT NULL
              AND (SELECT true FROM scheduler.catching_up c WHERE c.job_name = d.name LIMIT 1) IS TRUE
           AS limited
    FROM (SELECT action, line, usual_timeout, past_grace, least(size, places) AS size FROM asked
    ) AS room, LATERAL (
        SELECT *, sum(payload_size) OVER (ORDER BY at ROWS UNBOUNDED PRECEDING) - payload_size
                  AS bytes_before
        FROM (
            SELECT * FROM (
                SELECT j.ctid AS job, j.name, j.tenant_id, j.concurrency_group, j.schedule, j.timezone,
                       j.payload_size, greatest(j.next_at, 'epoch') AS at, NULL::tid AS request,
                       scheduler.start_offset(j.name, j.spread) AS delay
                FROM scheduler.job j
                WHERE j.action = room.action AND j.line = room.line
                  AND j.next_at BETWEEN %(earliest)s::timestamptz AND scheduler.claiming_for(%(lead)s)
                  -- Whether it overlaps is known only at its instant.
                  AND (j.next_at <= now() OR j.overlap
                       OR (SELECT true FROM scheduler.running r
                           WHERE r.job_name = j.name AND r.id >= j.running_from LIMIT 1) IS NULL)
                  AND (j.next_at <= now() OR j.tenant_id IS NULL OR (SELECT scheduler.tenants_are_steady()))
                  AND (NOT room.past_grace OR now() - greatest(j.next_at, 'epoch') > j.grace)
                  AND (SELECT scheduler.may_claim())
                ORDER BY j.next_at LIMIT room.size FOR NO KEY UPDATE SKIP LOCKED) scheduled
            UNION ALL
            SELECT * FROM (
                SELECT j.job, r.job_name, j.tenant_id, j.concurrency_group, j.schedule, j.timezone,
                       j.payload_size, r.requested_at, r.ctid, interval '0'
                FROM scheduler.request r, LATERAL (
                    SELECT ctid AS job, * FROM scheduler.job
                    WHERE name = r.job_name AND (NOT room.past_grace OR now() - r.requested_at > grace)
                      -- Likewise, it cannot overlap a firing that has yet to begin.
                      AND scheduler.is_within_lead(last_claimed + scheduler.start_offset(name, spread), now())
                          IS NOT TRUE
                    LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) j
                WHERE r.action = room.action AND r.line = room.line
                  -- Not one that came with a copy, and was locked when those were withdrawn.
                  AND (coalesce(r.made_on_copy, '') <> (SELECT scheduler.copy_id())) IS NOT TRUE
                ORDER BY r.id LIMIT room.size FOR UPDATE OF r SKIP LOCKED) manual
        ) AS waiting
        ORDER BY at LIMIT room.size) d
    WHERE d.bytes_before < %(most_bytes)s::integer
), pending AS (
    SELECT ctid AS job, schedule, timezone,
           date_trunc('second', greatest(planned_from, last_claimed)) AS at, last_claimed
    FROM scheduler.job WHERE pending AND next_at IS NULL
    ORDER BY planned_from LIMIT %(most_pending)s::integer FOR NO KEY UPDATE SKIP LOCKED
)
SELECT json_build_object(
    'places', (SELECT coalesce(json_object_agg(line, places), '{}') FROM asked WHERE places IS NOT NULL),
    'due', (SELECT coalesce(json_agg(due_group), '[]') FROM (
        SELECT array_agg(job)::text AS jobs, schedule, timezone, date_part('epoch', at - delay) AS at,
               date_part('epoch', delay) AS delay, at > now() AS early, request, slow, limited
        FROM locked GROUP BY schedule, timezone, locked.at, locked.delay, request, slow, limited) AS due_group),
    'pending', (SELECT coalesce(json_agg(due_group), '[]') FROM (
        SELECT array_agg(job)::text AS jobs, schedule, timezone, date_part('epoch', at) AS at,
               true AS pending, date_part('epoch', last_claimed) AS last_claimed,
               at > now() + make_interval(secs => %(slack)s::float8) AS ahead
        FROM pending GROUP BY schedule, timezone, pending.at, pending.last_claimed) AS due_group));

-- name: take_places
SELECT count(*) FROM scheduler.take_places(
    %(plans)s::json, ARRAY(SELECT json_array_elements_text(%(blocking)s::json)), %(places)s::jsonb);

-- name: claim
-- Moves each locked job on as planned, applies grace and overlap, and writes every record: 'running'
-- for what may start. It runs after the locks were taken, so it sees every earlier claim of these jobs.
WITH blocking AS NOT MATERIALIZED (
    SELECT json_array_elements_text(%(blocking)s::json)
), plan AS MATERIALIZED (
    SELECT jobs::tid[], to_timestamp(next_at) AS next_at, to_timestamp(occurrence) AS occurrence,
           to_timestamp(due_since) AS due_since, request, invalid, lapsed, coalesce(pace, '') AS pace
    FROM json_to_recordset(%(plans)s::json) AS p(
        jobs text, next_at float8, occurrence float8, due_since float8, request tid,
        invalid text, lapsed boolean, pace text)
), next_id AS MATERIALIZED (
    SELECT coalesce(pg_sequence_last_value('scheduler.firing_id'), 0) + 1
), moved AS (
    UPDATE scheduler.job j
    SET next_at = p.next_at + scheduler.start_offset(j.name, j.spread), pending = false,
        invalid = p.invalid, pace = p.pace,
        -- Its oldest running firing, or else no more than the id that this claim will give it.
        running_from = coalesce(
            (SELECT r.id FROM scheduler.running r WHERE r.job_name = j.name AND r.id >= j.running_from
             ORDER BY r.id LIMIT 1), (TABLE next_id)),
        line = scheduler.home_line(scheduler.places_needed(
            j.name, j.tenant_id, j.concurrency_group, j.action = ANY (ARRAY(TABLE blocking))) IS NOT NULL,
            p.pace),
        last_claimed = CASE WHEN p.invalid IS NULL AND p.occurrence IS NOT NULL
                            THEN p.occurrence ELSE j.last_claimed END
    FROM plan p, unnest(p.jobs) AS job
    WHERE j.ctid = job AND p.request IS NULL
    RETURNING NULL::bigint AS request, p.occurrence, p.due_since, p.invalid, p.lapsed,
              least(p.occurrence + scheduler.start_offset(j.name, j.spread),
                    to_timestamp(%(claiming_for)s::float8)) AS due_at,
              j.name, j.tenant_id, j.concurrency_group, j.version, j.action, j.payload, j.timeout,
              j.overlap, j.grace, j.pace,
              -- The value that was just set.
              nullif(j.running_from, (TABLE next_id)) AS still_running
), asked AS (
    DELETE FROM scheduler.request
    WHERE ctid = ANY (ARRAY(SELECT request FROM plan WHERE request IS NOT NULL))
    RETURNING id, job_name, scheduled_for, least(greatest(requested_at, 'epoch'), now()) AS due_at
), manual AS (
    SELECT r.id AS request, coalesce(r.scheduled_for, r.due_at) AS occurrence,
           NULL::timestamptz AS due_since, NULL AS invalid, false AS lapsed, r.due_at,
           j.name, j.tenant_id, j.concurrency_group, j.version, j.action, j.payload, j.timeout,
           j.overlap, j.grace, '' AS pace,
           (SELECT id FROM scheduler.running WHERE job_name = j.name AND id >= j.running_from LIMIT 1)
           AS still_running
    FROM asked r, LATERAL (SELECT * FROM scheduler.job WHERE name = r.job_name LIMIT 1) j
), judged AS MATERIALIZED (
    SELECT coalesce(request, nextval('scheduler.firing_id')) AS id, c.*,
           CASE WHEN invalid IS NOT NULL THEN invalid
                WHEN lapsed THEN 'its only occurrence passed while it was paused or frozen'
                WHEN request IS NULL AND due_at <= (SELECT thawed_at FROM scheduler.installation
                                                    WHERE single AND thawed_at <= now())
                THEN 'it was due before the last thaw'
                WHEN now() - due_at > grace
                THEN format('grace: it could not start within %%s of its time', grace)
                WHEN NOT overlap AND still_running IS NOT NULL
                THEN format('overlap: firing %%s was still running', still_running)
           END AS refusal
    FROM (TABLE moved UNION ALL TABLE manual) c
    WHERE occurrence IS NOT NULL
      -- One that a wrong clock has fired early has its record already. Mostly there are none.
      AND ((SELECT min(scheduled_for) FROM scheduler.fired_early) IS NULL OR request IS NOT NULL
           OR (SELECT true FROM scheduler.fired_early e
               WHERE e.scheduled_for = c.occurrence AND e.job_name = c.name) IS NULL)
), overlapping AS (
    -- Requests for a job that starts in this very claim.
    SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY name ORDER BY request NULLS FIRST) AS turn
        FROM judged WHERE refusal IS NULL AND NOT overlap AND EXISTS (TABLE asked)) AS ranked
    WHERE turn > 1
), starting AS NOT MATERIALIZED (
    SELECT * FROM judged WHERE refusal IS NULL AND id NOT IN (TABLE overlapping)
), started AS (
    INSERT INTO scheduler.running (id, scheduled_for, due_since, due_at, started_at, job_version,
                                   manual, job_name, tenant_id, action, daemon, places)
    SELECT id, occurrence, due_since, nullif(due_at, occurrence), greatest(now(), due_at), version,
           request IS NOT NULL, name, tenant_id, action, %(daemon)s::text,
           scheduler.places_needed(name, tenant_id, concurrency_group, action = ANY (ARRAY(TABLE blocking)))
    FROM starting
), refused AS (
    INSERT INTO scheduler.finished (id, scheduled_for, due_since, due_at, ended_at, job_version,
                                    manual, job_name, tenant_id, action, daemon, status, error)
    SELECT id, occurrence, due_since, nullif(due_at, occurrence), greatest(now(), due_at), version,
           request IS NOT NULL, name, tenant_id, action, %(daemon)s::text,
           CASE WHEN invalid IS NULL THEN 'skipped' ELSE 'failed' END,
           coalesce(refusal, 'overlap: another firing of the job started at the same moment')
    FROM judged WHERE refusal IS NOT NULL OR id IN (TABLE overlapping)
    RETURNING id, job_name, action, status, error, date_part('epoch', scheduled_for) AS scheduled_for,
              (extract(epoch FROM ended_at) * 1000000)::bigint AS ended_us, tenant_id IS NOT NULL AS has_tenant
)
SELECT json_build_object(
    'refused', (SELECT coalesce(json_agg(refused), '[]') FROM refused),
    'started', (
        SELECT coalesce(json_agg(alike ORDER BY alike.due_at), '[]')
        FROM (SELECT action, date_part('epoch', occurrence) AS occurrence,
                     date_part('epoch', due_at) AS due_at, request IS NOT NULL AS manual, pace,
                     date_part('epoch', timeout) AS timeout, date_part('epoch', grace) AS grace,
                     json_agg(id) AS ids, json_agg(name) AS job_names, json_agg(payload::text) AS payloads,
                     CASE WHEN s.tenant_id IS NOT NULL THEN (
                         SELECT coalesce(json_object_agg(t.name, (t.allow -> s.action)::text), '{}')
                         FROM scheduler.tenant t
                         WHERE t.id = ANY (array_agg(s.tenant_id) FILTER (WHERE s.tenant_id IS NOT NULL))
                     ) END AS allowed
              FROM starting s
              GROUP BY s.action, s.occurrence, s.due_at, s.request IS NOT NULL, s.timeout, s.grace, s.pace,
                       s.tenant_id IS NOT NULL) AS alike));

-- name: set_aside
-- Moves locked jobs and requests to another line, unclaimed.
WITH groups AS MATERIALIZED (
    SELECT jobs::tid[], request FROM json_to_recordset(%(groups)s::json) AS g(jobs text, request tid)
), requests AS (
    UPDATE scheduler.request SET line = %(line)s::text
    WHERE ctid = ANY (ARRAY(SELECT request FROM groups WHERE request IS NOT NULL))
)
UPDATE scheduler.job j SET line = %(line)s::text
FROM groups g, unnest(g.jobs) AS job WHERE j.ctid = job AND g.request IS NULL;

-- name: next_wakeups
-- The lines that had something due already at the claim, each line's next start, and the earliest
-- instant that any job can come due at with no notification.
-- The recursion visits one index entry per line, however many jobs there are.
WITH RECURSIVE scheduled AS (
    (SELECT action, line, next_at FROM scheduler.job
     WHERE next_at >= %(earliest)s::timestamptz AND (SELECT frozen_at IS NULL FROM scheduler.installation)
     ORDER BY action, line, next_at LIMIT 1)
    UNION ALL
    SELECT n.* FROM scheduled s, LATERAL (
        SELECT action, line, next_at FROM scheduler.job
        WHERE next_at >= %(earliest)s::timestamptz AND (action, line) > (s.action, s.line)
        ORDER BY action, line, next_at LIMIT 1) n
), requested AS (
    (SELECT action, line FROM scheduler.request ORDER BY action, line LIMIT 1)
    UNION ALL
    SELECT n.* FROM requested r, LATERAL (
        SELECT action, line FROM scheduler.request WHERE (action, line) > (r.action, r.line)
        ORDER BY action, line LIMIT 1) n
), pending AS MATERIALIZED (
    SELECT planned_from FROM scheduler.job WHERE pending AND next_at IS NULL ORDER BY planned_from LIMIT 1
), due AS MATERIALIZED (
    SELECT to_json(d) AS line,
           d.line <> '' AND (scheduler.free_places(d.line) = 0) IS TRUE AS is_full
    FROM (SELECT action, line FROM scheduled WHERE next_at <= to_timestamp(%(claiming_for)s::float8)
          UNION SELECT action, line FROM requested) AS d
)
SELECT json_build_object(
    'due', (SELECT coalesce(json_agg(line), '[]') FROM due WHERE NOT is_full),
    'full', (SELECT coalesce(json_agg(line), '[]') FROM due WHERE is_full),
    'coming', (SELECT coalesce(json_agg(json_build_object(
                          'action', s.action, 'line', s.line, 'at', date_part('epoch', n.next_at))), '[]')
               FROM scheduled s, LATERAL (
                   SELECT next_at FROM scheduler.job
                   WHERE action = s.action AND line = s.line
                     AND next_at > to_timestamp(%(claiming_for)s::float8) AND next_at < 'infinity'
                   ORDER BY next_at LIMIT 1) n),
    'pending', EXISTS (TABLE pending),
    'earliest', least((SELECT min(next_at) FROM scheduled), (TABLE pending)),
    'alerts', (SELECT waits FROM scheduler.alert_work),
    'clock', date_part('epoch', clock_timestamp()));

-- name: upcoming_payloads
-- Of the next jobs of a type, for its handler to get ready. Large ones are not worth fetching twice.
SELECT coalesce(json_agg(json_build_object(
           'payload', payload::text,
           'tenant', CASE WHEN tenant_id IS NOT NULL THEN split_part(name, '/', 1) END,
           'allowed', (SELECT allow -> %(action)s::text FROM scheduler.tenant WHERE id = soon.tenant_id)))
       FILTER (WHERE payload_size < %(largest)s::integer), '[]')
FROM (SELECT j.* FROM (VALUES (false), (true)) AS kind (needs_places),
                      json_array_elements_text(%(paces)s::json) AS each (pace), LATERAL (
          SELECT name, tenant_id, payload, payload_size, next_at FROM scheduler.job
          WHERE action = %(action)s::text AND line = scheduler.home_line(needs_places, each.pace)
            AND next_at BETWEEN %(earliest)s::timestamptz AND now() + interval '1 second'
          ORDER BY next_at LIMIT %(most)s::integer) j
      ORDER BY j.next_at LIMIT %(most)s::integer) AS soon;

-- name: timings_due_at
SELECT coalesce(json_agg(timing), '[]')
FROM (SELECT DISTINCT schedule, timezone, date_part('epoch', at) AS at
      FROM (SELECT j.schedule, j.timezone, j.next_at - scheduler.start_offset(j.name, j.spread) AS at
            FROM json_to_recordset(%(lines)s::json) AS l(action text, line text), LATERAL (
                SELECT * FROM scheduler.job
                WHERE action = l.action AND line = l.line AND next_at = to_timestamp(%(instant)s::float8)
                OFFSET 0) j
            LIMIT %(most)s::integer) AS due) AS timing;
