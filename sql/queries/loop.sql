-- The loop's bookkeeping. Each query but the first is prepared once per connection. Batches
-- travel as JSON, one array per column, and instants as seconds since the epoch.
--
-- These tables swing between empty and huge faster than statistics follow, and a plain join planned
-- for an empty one takes quadratic time. So a batch finds its rows through LATERAL (... LIMIT 1) and
-- changes them by ctid, which leaves the planner one way to do it.

-- name: loop_session
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
SET enable_mergejoin = off; SET enable_material = off; SET enable_memoize = off;
SET plan_cache_mode = force_generic_plan; SET max_parallel_workers_per_gather = 0;
SET work_mem = '32MB';
LISTEN scheduler;
SELECT json_build_object('installation', id, 'superuser', current_setting('is_superuser') = 'on')
FROM scheduler.installation;

-- name: beat
-- First in every transaction: while it holds the daemon's row, nobody declares the daemon dead.
-- $1 daemon, $2 host, $3 pid, $4 version, $5 seconds since its start, $6 links
WITH beaten AS (
    INSERT INTO scheduler.daemon
    VALUES ($1::text, $2::text, $3::integer, $4::text, now() - make_interval(secs => $5::float8),
            now(), $6::jsonb)
    ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, links = excluded.links
)
SELECT json_build_object(
    'now', date_part('epoch', now()),
    'schema', (SELECT max(version) FROM scheduler.migration),
    'backend', pg_backend_pid(),
    'cancel', (SELECT json_object_agg(firing_id, cancelled_by) FROM scheduler.cancellation));

-- name: hand_back
-- Undoes claims whose action never started, as if they had not been made. One that cannot be
-- undone, since its job has moved on, is left for "finish" to record. Returns the ids undone, and
-- those to try again because their job is locked.
-- $1 daemon, $2 ids, $3 job names
WITH found AS MATERIALIZED (
    SELECT r.*, j.job,
           r.manual OR j.active AND j.invalid IS NULL AND j.planned_from <= r.started_at
                       AND j.last_claimed = r.scheduled_for AS undoable
    FROM ROWS FROM (json_array_elements_text($2::json), json_array_elements_text($3::json)) o(id, name),
         LATERAL (SELECT ctid AS record, * FROM scheduler.running
                  WHERE job_name = o.name AND id = o.id::bigint AND daemon = $1::text LIMIT 1) r
         LEFT JOIN LATERAL (SELECT ctid AS job, * FROM scheduler.job WHERE name = r.job_name
                            LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) j ON true
    WHERE r.id <> ALL (ARRAY(SELECT firing_id FROM scheduler.cancellation))
), claim AS (
    SELECT * FROM found WHERE job IS NOT NULL AND undoable
), rewound AS (
    UPDATE scheduler.job j SET next_at = coalesce(c.due_since, c.scheduled_for),
        last_claimed = coalesce(c.due_since, c.scheduled_for) - interval '1 second'
    FROM claim c WHERE j.ctid = c.job AND NOT c.manual
    RETURNING c.id, c.record
), requested AS (
    INSERT INTO scheduler.request SELECT id, job_name, action, scheduled_for FROM claim WHERE manual
), undone AS (
    DELETE FROM scheduler.running WHERE ctid = ANY (ARRAY(
        SELECT record FROM rewound UNION ALL SELECT record FROM claim WHERE manual))
    RETURNING id
)
SELECT json_build_array(
           coalesce(json_agg(id), '[]'),
           ARRAY(SELECT id FROM found
                 WHERE job IS NULL AND (SELECT true FROM scheduler.job WHERE name = job_name))),
       CASE WHEN count(*) > 0 THEN pg_notify('scheduler', '') END
FROM undone;

-- name: finish
-- Stores outcomes, and counts them. Sending one twice changes nothing.
-- $1 daemon, then ids, job names, starts and ends (in microseconds), statuses, errors, details
WITH ended AS (
    DELETE FROM scheduler.running r
    USING ROWS FROM (json_array_elements_text($2::json), json_array_elements_text($3::json),
                     json_array_elements_text($4::json), json_array_elements_text($5::json),
                     json_array_elements_text($6::json), json_array_elements_text($7::json),
                     json_array_elements_text($8::json))
          AS o(id, name, started, ended, status, error, detail),
          LATERAL (SELECT ctid FROM scheduler.running
                   WHERE job_name = o.name AND id = o.id::bigint LIMIT 1) found
    WHERE r.ctid = found.ctid AND r.daemon = $1::text
    RETURNING r.id, r.scheduled_for, r.due_since, to_timestamp(o.started::bigint / 1e6::float8),
              to_timestamp(o.ended::bigint / 1e6::float8), r.job_version, r.manual, r.job_name,
              r.action, r.daemon, o.status, o.error, o.detail
), stored AS (
    INSERT INTO scheduler.finished SELECT * FROM ended
)
SELECT count(*) FROM ended;

-- name: correct
-- Puts true outcomes in place of the 'unknown' that another daemon wrote. Arguments as "finish".
UPDATE scheduler.finished f
SET started_at = to_timestamp(o.started::bigint / 1e6::float8),
    ended_at = to_timestamp(o.ended::bigint / 1e6::float8),
    status = o.status, error = o.error, detail = o.detail
FROM ROWS FROM (json_array_elements_text($2::json), json_array_elements_text($3::json),
                json_array_elements_text($4::json), json_array_elements_text($5::json),
                json_array_elements_text($6::json), json_array_elements_text($7::json),
                json_array_elements_text($8::json))
     AS o(id, name, started, ended, status, error, detail),
     LATERAL (SELECT ctid, status FROM scheduler.finished
              WHERE job_name = o.name AND id = o.id::bigint LIMIT 1) found
WHERE f.ctid = found.ctid AND f.daemon = $1::text AND found.status = 'unknown';

-- name: annotate
-- Tells of firings still at work: where they run, or that they outlived their cancellation.
-- $1 daemon, $2 rows
UPDATE scheduler.running r
SET detail = o.detail, error = o.error,
    status = CASE WHEN o.error IS NULL THEN 'running' ELSE 'unknown' END,
    ended_at = CASE WHEN o.error IS NOT NULL THEN now() END
FROM json_to_recordset($2::json) AS o(id bigint, name text, error text, detail text),
     LATERAL (SELECT ctid FROM scheduler.running WHERE job_name = o.name AND id = o.id LIMIT 1) found
WHERE r.ctid = found.ctid AND r.daemon = $1::text;

-- name: due
-- Locks what is to be claimed: per action type the oldest due jobs and requests, and besides those
-- the pending jobs. Jobs that share a schedule and an instant come as one group, for the daemon
-- to compute their next occurrence once. A ctid is good for as long as its row is locked.
-- $1 how many of each action type, $2 how many pending jobs, $3 payload bytes per action type
WITH locked AS (
    SELECT d.*
    FROM json_each_text($1::json) AS room(action, size), LATERAL (
        SELECT *, sum(payload_size) OVER (ORDER BY at ROWS UNBOUNDED PRECEDING) - payload_size AS bytes
        FROM (
            SELECT * FROM (
                SELECT j.ctid AS job, j.schedule, j.timezone, greatest(j.next_at, 'epoch') AS at,
                       NULL::bigint AS request, j.payload_size
                FROM scheduler.job j
                WHERE j.action = room.action AND j.next_at <= now() AND (SELECT scheduler.may_claim())
                ORDER BY j.next_at LIMIT room.size::integer FOR NO KEY UPDATE SKIP LOCKED) scheduled
            UNION ALL
            SELECT * FROM (
                SELECT j.job, j.schedule, j.timezone, r.requested_at, r.id, j.payload_size
                FROM scheduler.request r, LATERAL (
                    SELECT ctid AS job, schedule, timezone, payload_size FROM scheduler.job
                    WHERE name = r.job_name LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) j
                WHERE r.action = room.action
                ORDER BY r.id LIMIT room.size::integer FOR UPDATE OF r SKIP LOCKED) manual
        ) AS waiting
        ORDER BY at LIMIT room.size::integer) d
    WHERE d.bytes < $3::integer
), pending AS (
    SELECT ctid AS job, schedule, timezone,
           date_trunc('second', greatest(planned_from, last_claimed)) AS at, last_claimed
    FROM scheduler.job WHERE pending AND next_at IS NULL
    ORDER BY planned_from LIMIT $2::integer FOR NO KEY UPDATE SKIP LOCKED
)
SELECT json_agg(json_build_array(jobs, schedule, timezone, date_part('epoch', at), request, pending,
                                 date_part('epoch', last_claimed)))
FROM (SELECT array_agg(job)::text AS jobs, schedule, timezone, at, request, false AS pending,
             NULL::timestamptz AS last_claimed
      FROM locked GROUP BY schedule, timezone, at, request
      UNION ALL
      SELECT array_agg(job)::text, schedule, timezone, at, NULL, true, last_claimed
      FROM pending GROUP BY schedule, timezone, at, last_claimed) AS groups;

-- name: claim
-- Moves each locked job on, applies grace and overlap, and writes every record: 'running' for what
-- may start. It runs after the locks were taken, so it sees every earlier claim of these jobs.
-- $1 daemon, $2 what the daemon computed for each group of "due"
WITH plan AS MATERIALIZED (
    SELECT jobs::tid[], to_timestamp(next_at) AS next_at, to_timestamp(occurrence) AS occurrence,
           to_timestamp(due_since) AS due_since, request, invalid, lapsed
    FROM json_to_recordset($2::json) AS p(jobs text, next_at float8, occurrence float8,
                                          due_since float8, request bigint, invalid text, lapsed boolean)
), moved AS (
    UPDATE scheduler.job j
    SET next_at = p.next_at, pending = false, invalid = p.invalid,
        last_claimed = CASE WHEN p.invalid IS NULL AND p.occurrence IS NOT NULL
                            THEN p.occurrence ELSE j.last_claimed END
    FROM plan p, unnest(p.jobs) AS job
    WHERE j.ctid = job AND p.request IS NULL
    RETURNING NULL::bigint AS request, p.occurrence, p.due_since, p.invalid, p.lapsed,
              j.name, j.version, j.action, j.payload, j.timeout, j.overlap, j.grace
), asked AS (
    DELETE FROM scheduler.request WHERE id = ANY (ARRAY(SELECT request FROM plan)) RETURNING *
), manual AS (
    SELECT r.id, least(greatest(r.requested_at, 'epoch'), now()), NULL::timestamptz, NULL, NULL::boolean,
           j.name, j.version, j.action, j.payload, j.timeout, j.overlap, j.grace
    FROM asked r, LATERAL (SELECT * FROM scheduler.job WHERE name = r.job_name LIMIT 1) j
), judged AS MATERIALIZED (
    SELECT coalesce(request, nextval('scheduler.firing_id')) AS id, c.*,
           CASE WHEN invalid IS NOT NULL THEN invalid
                WHEN lapsed THEN 'its only occurrence passed while it was paused or frozen'
                WHEN now() - occurrence > grace
                THEN format('grace: it could not start within %s of its time', grace)
                WHEN NOT overlap
                THEN (SELECT format('overlap: firing %s was still running', r.id)
                      FROM scheduler.running r WHERE r.job_name = c.name LIMIT 1)
           END AS refusal
    FROM (TABLE moved UNION ALL TABLE manual) c WHERE occurrence IS NOT NULL
), twins AS (
    -- Requests for a job that starts in this very claim.
    SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY name ORDER BY request NULLS FIRST) AS turn
        FROM judged WHERE refusal IS NULL AND NOT overlap AND EXISTS (TABLE asked)) AS ranked
    WHERE turn > 1
), starting AS NOT MATERIALIZED (
    SELECT * FROM judged WHERE refusal IS NULL AND id NOT IN (TABLE twins)
), started AS (
    INSERT INTO scheduler.running (id, scheduled_for, due_since, started_at, job_version, manual,
                                   job_name, action, daemon)
    SELECT id, occurrence, due_since, now(), version, request IS NOT NULL, name, action, $1::text
    FROM starting
), refused AS (
    INSERT INTO scheduler.finished (id, scheduled_for, due_since, ended_at, job_version, manual,
                                    job_name, action, daemon, status, error)
    SELECT id, occurrence, due_since, now(), version, request IS NOT NULL, name, action, $1::text,
           CASE WHEN invalid IS NULL THEN 'skipped' ELSE 'failed' END,
           coalesce(refusal, 'overlap: another firing of the job started at the same moment')
    FROM judged WHERE refusal IS NOT NULL OR id IN (TABLE twins)
    RETURNING id, job_name, action, status, error
)
SELECT json_build_object(
    'refused', (SELECT json_agg(json_build_array(id, job_name, action, status, error)) FROM refused),
    'started', (
        SELECT json_agg(json_build_array(action, date_part('epoch', occurrence), manual,
                                         date_part('epoch', timeout), date_part('epoch', grace),
                                         ids, names, payloads) ORDER BY occurrence)
        FROM (SELECT action, occurrence, request IS NOT NULL AS manual, timeout, grace,
                     json_agg(id) AS ids, json_agg(name) AS names, json_agg(payload::text) AS payloads
              FROM starting GROUP BY 1, 2, 3, 4, 5) AS alike));

-- name: outlook
-- What to wake for. Per action type: whether something is waiting already, and its next occurrence.
-- The recursion visits one index entry per type, however many jobs there are. $1 the claim's "now"
WITH RECURSIVE scheduled AS (
    (SELECT action, next_at FROM scheduler.job
     WHERE next_at IS NOT NULL AND (SELECT frozen_at IS NULL FROM scheduler.installation)
     ORDER BY action, next_at LIMIT 1)
    UNION ALL
    SELECT n.* FROM scheduled s, LATERAL (
        SELECT action, next_at FROM scheduler.job WHERE next_at IS NOT NULL AND action > s.action
        ORDER BY action, next_at LIMIT 1) n
), requested AS (
    SELECT min(action) AS action FROM scheduler.request
    UNION ALL
    SELECT (SELECT min(action) FROM scheduler.request WHERE action > r.action)
    FROM requested r WHERE r.action IS NOT NULL
)
SELECT json_build_object(
    'waiting', ARRAY(SELECT action FROM scheduled WHERE next_at <= to_timestamp($1::float8)
                     UNION SELECT action FROM requested WHERE action IS NOT NULL),
    'next', (SELECT coalesce(json_object_agg(s.action, date_part('epoch', n.next_at)), '{}')
             FROM scheduled s, LATERAL (
                 SELECT next_at FROM scheduler.job
                 WHERE action = s.action AND next_at > to_timestamp($1::float8) AND next_at < 'infinity'
                 ORDER BY next_at LIMIT 1) n),
    'pending', (SELECT true FROM scheduler.job WHERE pending AND next_at IS NULL
                ORDER BY planned_from LIMIT 1),
    'clock', date_part('epoch', clock_timestamp()));

-- name: upcoming
-- The payloads of the next jobs of a type, for its handler to get ready. $1 action, $2 how many
SELECT json_agg(payload::text) FILTER (WHERE payload_size < 65536)
FROM (SELECT payload, payload_size FROM scheduler.job
      WHERE action = $1::text AND next_at <= now() + interval '1 second'
      ORDER BY next_at LIMIT $2::integer) AS soon;

-- name: end_own_session
-- The connection that this daemon lost may live on in the server, holding locks. $1 daemon
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE application_name = 'scheduler ' || $1::text || ' loop' AND pid <> pg_backend_pid()
  AND usename = session_user;

-- name: close_own
-- Closes this daemon's records that it knows nothing of. Those of the claim made at $3, whose commit
-- it never heard of, were not started. Any other was brought back by a failover or a restore.
-- $1 daemon, $2 the ids it knows
WITH lost AS (
    DELETE FROM scheduler.running
    WHERE daemon = $1::text AND id NOT IN (SELECT json_array_elements_text($2::json)::bigint)
    RETURNING *, started_at = to_timestamp($3::float8) AS unstarted
)
INSERT INTO scheduler.finished
SELECT id, scheduled_for, due_since, CASE WHEN unstarted IS NOT TRUE THEN started_at END, now(),
       job_version, manual, job_name, action, daemon,
       CASE WHEN unstarted THEN 'failed' ELSE 'unknown' END,
       CASE WHEN unstarted THEN 'never started: the connection was lost while it was being claimed'
            ELSE 'its outcome was lost in a failover or a restore' END, detail
FROM lost;

-- name: sign_off
DELETE FROM scheduler.daemon WHERE id = $1::text;

-- name: silent_daemons
-- The daemons silent for $2 seconds, both by the clock and by $1, what the asker expects it to show:
-- a clock stepped forward silences nobody. A heartbeat from the future (the clock was stepped back)
-- is pulled to the present, or its daemon could never fall silent. With each: whether it is ours.
WITH pulled AS (
    UPDATE scheduler.daemon SET seen_at = now() WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.daemon WHERE seen_at > now() + interval '1 second'
        FOR UPDATE SKIP LOCKED))
)
SELECT json_object_agg(id, database = current_database()) FROM scheduler.daemon
WHERE seen_at < least(now(), to_timestamp($1::float8)) - make_interval(secs => $2::float8)
  AND abs(date_part('epoch', now() - pg_postmaster_start_time())) > $2::float8;

-- name: fence
-- Ends the sessions of the silent daemons $1, except those that execute an action. So one that is
-- only hung holds no lock, and sends nothing more when it comes back.
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE usename = session_user AND application_name LIKE 'scheduler %'
  AND ($1::json ->> split_part(application_name, ' ', 2))::boolean
  AND (state <> 'active' OR wait_event IN ('ClientRead', 'ClientWrite')
       OR application_name LIKE '% loop');

-- name: bury
-- Deletes the dead among daemons $1: silent for $2 seconds, with no session executing. A trigger
-- closes their firings, which are returned. A session whose state we may not see counts as
-- executing, and one that a job has renamed is known by its record.
WITH dead AS (
    DELETE FROM scheduler.daemon WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.daemon d
        WHERE id IN (SELECT json_object_keys($1::json))
          AND seen_at < now() - make_interval(secs => $2::float8)
          AND (database <> current_database() OR NOT EXISTS (
              SELECT FROM pg_stat_activity a
              WHERE coalesce(a.state, 'active') = 'active'
                AND (starts_with(a.application_name, 'scheduler ' || d.id || ' ')
                     OR 'backend pid ' || a.pid IN (
                         SELECT detail FROM scheduler.running WHERE daemon = d.id))))
        FOR UPDATE SKIP LOCKED))
    RETURNING id
)
SELECT json_agg(json_build_array(id, job_name, action, 'unknown', 'its daemon went silent'))
FROM scheduler.running WHERE daemon = ANY (ARRAY(SELECT id FROM dead)) AND EXISTS (TABLE dead);

-- name: drop_cancellations
DELETE FROM scheduler.cancellation WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM scheduler.cancellation c
    WHERE (SELECT true FROM scheduler.running r
           WHERE r.job_name = c.job_name AND r.id = c.firing_id) IS NULL
    FOR UPDATE SKIP LOCKED));

-- name: prune
-- Deletes old firings among the $3 after id $1, except each job's latest. Returns the id to go on
-- from, and whether more may be old. $2 retention in seconds
WITH page AS MATERIALIZED (
    SELECT id, job_name, ended_at < now() - make_interval(secs => $2::float8) AS old,
           -- One dated in the future, by a clock that was wrong, must not stop the sweep for good.
           least(started_at, ended_at) BETWEEN now() - make_interval(secs => $2::float8)
                                           AND now() + interval '1 minute' AS young
    FROM scheduler.finished WHERE id > $1::bigint ORDER BY id LIMIT $3::integer
), gone AS (
    DELETE FROM scheduler.finished WHERE id = ANY (ARRAY(
        SELECT id FROM scheduler.finished WHERE id = ANY (ARRAY(
            SELECT id FROM page p
            WHERE old AND coalesce(
                (SELECT nullif(f.job_name = p.job_name, false) FROM scheduler.finished f
                 WHERE (f.job_name, f.id) > (p.job_name, p.id) ORDER BY f.job_name, f.id LIMIT 1),
                (SELECT false FROM scheduler.job j WHERE j.name = p.job_name), true)))
        FOR UPDATE SKIP LOCKED))
    RETURNING job_name, status
), forgotten AS (
    DELETE FROM scheduler.trouble WHERE job_name = ANY (ARRAY(
        SELECT job_name FROM gone g WHERE status <> 'succeeded'
           AND (SELECT true FROM scheduler.job j WHERE j.name = g.job_name) IS NULL))
)
SELECT json_build_array(coalesce(min(id) FILTER (WHERE young) - 1, max(id), $1::bigint),
                        count(*) = $3::integer AND NOT bool_or(young))
FROM page;
