-- From a change to the firing of the @trouble jobs that watch for it.
--
-- gather_changes() gives each alert its changes, and a next_at. It is then claimed like any job, and
-- take_changes() hands them to that firing in the same transaction. Rows that are not queued are
-- changed only under their alert's lock, so an alert that is due always finds them.

-- For broken_rules(). Each change is held against each alert that may see it, in a daemon's loop, so
-- a tenant has only so many.
CREATE OR REPLACE FUNCTION scheduler.broken_alert_rules(j scheduler.job)
RETURNS TABLE (field text, problem text, remedy text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    most_per_tenant CONSTANT integer := 20;
BEGIN
    IF j.spread IS NOT NULL THEN
        RETURN QUERY VALUES ('spread', 'a @trouble job fires without delay', '');
    END IF;
    IF most_per_tenant <= (SELECT count(*) FROM scheduler.job
                           WHERE scheduler.is_alert(schedule) AND tenant_id = j.tenant_id AND name <> j.name) THEN
        RETURN QUERY VALUES ('alerts', format('a tenant may have %s @trouble jobs', most_per_tenant),
                             'let one with a wider pattern stand for several');
    END IF;
END $$;

-- What the full names of the jobs that an alert watches match. A tenant's may leave its prefix out.
CREATE OR REPLACE FUNCTION scheduler.watched_names(alert text, tenant_id uuid, schedule text)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    prefix CONSTANT text := CASE WHEN tenant_id IS NULL THEN '' ELSE split_part(alert, '/', 1) || '/' END;
    pattern CONSTANT text := coalesce(nullif(split_part(scheduler.single_spaced(schedule), ' ', 2), ''), '*');
BEGIN
    RETURN scheduler.glob_regex(CASE WHEN starts_with(pattern, prefix) THEN '' ELSE prefix END || pattern);
END $$;

-- The changes that a report lists, oldest first. Where there are too many of one kind, each job's
-- latest comes first, so that one job that keeps changing hides no other.
CREATE OR REPLACE FUNCTION scheduler.listed_changes(changes jsonb[]) RETURNS jsonb[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    most_of_a_kind CONSTANT integer := 100;
BEGIN
    RETURN ARRAY(
        WITH by_job AS (
            SELECT change, recovered, id,
                   row_number() OVER (PARTITION BY recovered, job_name ORDER BY id DESC) AS turn
            FROM unnest(changes) AS change,
                 LATERAL (SELECT change ->> 'status' = 'succeeded', (change ->> 'job_name') COLLATE "C",
                                 (change -> 'firing_id')::bigint) AS parts (recovered, job_name, id)
        ), by_kind AS (
            SELECT *, row_number() OVER (PARTITION BY recovered ORDER BY turn, id) AS place FROM by_job
        )
        SELECT change FROM by_kind WHERE place <= most_of_a_kind ORDER BY id, recovered);
END $$;

-- Those that no firing carries. A claim that is handed back leaves no record, and so frees them.
CREATE OR REPLACE VIEW scheduler.waiting_changes AS
SELECT c.ctid AS address, c.alert, c.queued_at FROM scheduler.alert_changes c
WHERE (SELECT true FROM scheduler.running r WHERE r.job_name = c.alert AND r.id = c.firing_id) IS NULL;

-- Locks an alert's waiting changes, and returns their addresses. It passes over those that are held.
CREATE OR REPLACE FUNCTION scheduler.lock_changes(of_alert text, only_queued boolean) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT address FROM scheduler.waiting_changes
                 WHERE alert = of_alert AND (queued_at IS NOT NULL OR NOT only_queued)
                 FOR UPDATE SKIP LOCKED);
END $$;

-- For a job that is no alert any more. The caller has locked it.
CREATE OR REPLACE FUNCTION scheduler.drop_changes(of_alert text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    addresses CONSTANT tid[] := scheduler.lock_changes(of_alert, only_queued => false);
BEGIN
    DELETE FROM scheduler.alert_changes WHERE ctid = ANY (addresses);
END $$;

-- Makes one row of an alert's waiting changes, and returns it: null if there are none. What an
-- earlier alert of the same name left for another tenant is dropped.
CREATE OR REPLACE FUNCTION scheduler.merge_changes(
    of_alert text, of_tenant uuid, only_queued boolean, for_firing bigint
) RETURNS scheduler.alert_changes LANGUAGE plpgsql AS $$
DECLARE
    addresses CONSTANT tid[] := scheduler.lock_changes(of_alert, only_queued);
    merged scheduler.alert_changes;
BEGIN
    WITH gone AS (
        DELETE FROM scheduler.alert_changes WHERE ctid = ANY (addresses) RETURNING *
    ), own AS (
        SELECT * FROM gone WHERE tenant_id IS NOT DISTINCT FROM of_tenant
    )
    INSERT INTO scheduler.alert_changes (alert, tenant_id, since, troubled, recovered, listed, queued_at, firing_id)
    SELECT of_alert, of_tenant, min(since), sum(troubled), sum(recovered),
           scheduler.listed_changes(ARRAY(SELECT unnest(listed) FROM own)),
           CASE WHEN only_queued THEN now() END, for_firing
    FROM own HAVING count(*) > 0
    RETURNING * INTO merged;
    RETURN merged;
END $$;

-- Judges some outcomes, and queues the changes for their alerts. Returns how many alerts got any.
CREATE OR REPLACE FUNCTION scheduler.deal_out_changes(most integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    alerts integer;
BEGIN
    WITH judged AS MATERIALIZED (
        SELECT * FROM scheduler.judge_outcomes(most)
    ), seen AS MATERIALIZED (
        SELECT j.name, j.tenant_id, scheduler.watched_names(j.name, j.tenant_id, j.schedule) AS names,
               j.since, j.changes
        FROM (SELECT a.*, c.since, c.changes
              FROM (SELECT min(noted_at) AS since, array_agg(change) AS changes FROM judged
                    HAVING count(*) > 0) c,
                   LATERAL (SELECT name, tenant_id, schedule FROM scheduler.job
                            WHERE scheduler.is_alert(schedule) AND tenant_id IS NULL AND invalid IS NULL) a
              UNION ALL
              SELECT a.*, c.since, c.changes
              FROM (SELECT tenant_id, min(noted_at) AS since, array_agg(change) AS changes FROM judged
                    GROUP BY tenant_id) c,
                   LATERAL (SELECT name, tenant_id, schedule FROM scheduler.job
                            WHERE scheduler.is_alert(schedule) AND tenant_id = c.tenant_id AND invalid IS NULL
                            OFFSET 0) a) j
    )
    INSERT INTO scheduler.alert_changes (alert, tenant_id, since, troubled, recovered, listed, queued_at)
    SELECT s.name, s.tenant_id, s.since, m.troubled, m.recovered, scheduler.listed_changes(m.changes), now()
    FROM seen s, LATERAL (
        SELECT count(*) FILTER (WHERE change ->> 'status' <> 'succeeded') AS troubled,
               count(*) FILTER (WHERE change ->> 'status' = 'succeeded') AS recovered,
               array_agg(change) AS changes
        FROM unnest(s.changes) AS change WHERE (change ->> 'job_name') COLLATE "C" ~ s.names) m
    WHERE m.changes IS NOT NULL;
    GET DIAGNOSTICS alerts = ROW_COUNT;
    RETURN alerts;
END $$;

-- An alert that is new, or has a new pattern, hears of the trouble that is there already, in the jobs
-- that it did not watch before. Outcomes that are yet to be judged reach it in the usual way.
CREATE OR REPLACE FUNCTION scheduler.queue_standing_trouble(alert scheduler.job, old_schedule text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names CONSTANT text := scheduler.watched_names(alert.name, alert.tenant_id, alert.schedule);
    old_names CONSTANT text := CASE WHEN scheduler.is_alert(old_schedule)
                                    THEN scheduler.watched_names(alert.name, alert.tenant_id, old_schedule) END;
    furthest bigint;
BEGIN
    WITH watched AS MATERIALIZED (
        SELECT j.name, j.tenant_id
        FROM (SELECT job_name FROM scheduler.trouble
              UNION SELECT job_name FROM scheduler.running WHERE status = 'unknown') t,
             LATERAL (SELECT name, tenant_id, schedule FROM scheduler.job WHERE name = t.job_name LIMIT 1) j
        WHERE t.job_name ~ names AND (t.job_name ~ old_names) IS NOT TRUE
          AND (alert.tenant_id IS NULL OR j.tenant_id = alert.tenant_id) AND NOT scheduler.is_alert(j.schedule)
    ), standing AS MATERIALIZED (
        SELECT f.job_name, f.id, f.status, f.error
        FROM watched w,
             LATERAL (SELECT * FROM scheduler.health_records h
                      WHERE h.job_name BETWEEN w.name AND w.name AND h.settled
                      ORDER BY h.job_name DESC, h.id DESC LIMIT 1) f
        WHERE f.troubled AND f.tenant_id IS NOT DISTINCT FROM w.tenant_id
    ), queued AS (
        INSERT INTO scheduler.alert_changes (alert, tenant_id, since, troubled, recovered, listed, queued_at)
        SELECT alert.name, alert.tenant_id, now(), count(*), 0, scheduler.listed_changes(array_agg(
                   scheduler.change_entry(job_name, id, status, scheduler.reported_error(error)))), now()
        FROM standing HAVING count(*) > 0
    )
    SELECT max(id) INTO furthest FROM standing;
    PERFORM scheduler.advance_alerts(furthest);
END $$;

-- Makes an alert due for its queued changes. While another transaction holds it, they stay queued.
-- One that is paused or pending keeps them, and take_changes() queues them again once it is planned.
CREATE OR REPLACE FUNCTION scheduler.make_alert_due(alert text, delay interval, spacing interval)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    held boolean;
    j record;
    merged scheduler.alert_changes;
BEGIN
    PERFORM FROM scheduler.job WHERE name = alert FOR NO KEY UPDATE SKIP LOCKED;
    held := FOUND;
    -- With is_alert() in the condition, the planner may walk the index of all alerts.
    SELECT tenant_id, schedule INTO j FROM scheduler.job WHERE name = alert;
    IF NOT FOUND OR NOT scheduler.is_alert(j.schedule) THEN
        PERFORM scheduler.drop_changes(alert);
        RETURN;
    END IF;
    merged := scheduler.merge_changes(alert, j.tenant_id, only_queued => NOT held, for_firing => NULL);
    IF held AND merged.since IS NOT NULL THEN
        UPDATE scheduler.job
        SET next_at = date_trunc('second', greatest(
                least(merged.since, now()) + delay, last_claimed + spacing, now() + interval '1 second'))
        WHERE name = alert AND active AND NOT pending AND invalid IS NULL AND next_at IS NULL;
        IF FOUND THEN
            NOTIFY scheduler;
        END IF;
    END IF;
END $$;

-- Whether gather_changes() has anything to do.
CREATE OR REPLACE VIEW scheduler.alert_work AS
SELECT (SELECT min(firing_id) FROM scheduler.alert_outcome) IS NOT NULL
       OR (SELECT min(queued_at) FROM scheduler.alert_changes) IS NOT NULL AS waits;

-- One bounded step. Returns false, having done nothing, while another daemon is at it.
CREATE OR REPLACE FUNCTION scheduler.gather_changes(most integer, delay interval, spacing interval)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    newly_queued integer;
BEGIN
    BEGIN
        LOCK scheduler.alert_turn IN EXCLUSIVE MODE NOWAIT;
    EXCEPTION WHEN lock_not_available THEN
        RETURN false;
    END;
    newly_queued := scheduler.deal_out_changes(most);
    -- More than were added, so that the queue cannot grow.
    PERFORM scheduler.make_alert_due(alert, delay, spacing)
    FROM unnest(ARRAY(SELECT DISTINCT alert FROM (
        SELECT alert FROM scheduler.alert_changes WHERE queued_at IS NOT NULL
        ORDER BY queued_at LIMIT newly_queued + most) AS oldest)) AS alert;
    RETURN true;
END $$;

-- After a claim, for each alert that it had locked: what its new firings are to report. One that
-- was fired by hand is a test, and takes no changes.
CREATE OR REPLACE FUNCTION scheduler.take_changes(alert text, claimed_by text)
RETURNS TABLE (firing_id bigint, news json) LANGUAGE plpgsql AS $$
DECLARE
    firing scheduler.running;
    taken scheduler.alert_changes;
    left_over tid[];
BEGIN
    FOR firing IN
        SELECT * FROM scheduler.running r
        WHERE r.job_name = alert AND r.daemon = claimed_by
          -- Neither one that an earlier transaction has claimed ahead, nor one that this has annotated.
          AND r.xmin = pg_current_xact_id()::xid AND r.started_at >= now()
    LOOP
        taken := CASE WHEN NOT firing.manual THEN scheduler.merge_changes(
            alert, firing.tenant_id, only_queued => false, for_firing => firing.id) END;
        RETURN QUERY SELECT firing.id, json_build_object(
            'alert', alert, 'is_test', firing.manual, 'listed', coalesce(taken.listed, '{}'),
            'troubled', coalesce(taken.troubled, 0), 'recovered', coalesce(taken.recovered, 0),
            'undelivered', (
                SELECT CASE WHEN f.status <> 'succeeded' AND f.tenant_id IS NOT DISTINCT FROM firing.tenant_id
                            THEN f.id END
                FROM scheduler.finished f
                WHERE f.job_name BETWEEN alert AND alert AND f.started_at IS NOT NULL AND NOT f.manual
                ORDER BY f.job_name DESC, f.id DESC LIMIT 1));
    END LOOP;
    -- It was skipped, or has only been planned.
    left_over := scheduler.lock_changes(alert, only_queued => false);
    UPDATE scheduler.alert_changes SET queued_at = now() WHERE ctid = ANY (left_over);
END $$;
