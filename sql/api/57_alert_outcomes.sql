-- Which outcomes turn a job troubled, or let it recover.
--
-- Daemons record firings of one job at the same time, and none sees what the others are writing.
-- So the triggers only note the outcomes that may matter, and never wait. One daemon at a time then
-- judges them against the records, which by then are committed.

-- Whether any alert could be told of this job. Of an alert, or of a removed job, none is.
CREATE OR REPLACE FUNCTION scheduler.is_watched(job_name text, of_tenant uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (EXISTS (SELECT FROM scheduler.job WHERE scheduler.is_alert(schedule) AND tenant_id IS NULL)
            OR EXISTS (SELECT FROM scheduler.job WHERE scheduler.is_alert(schedule) AND tenant_id = of_tenant))
       AND (SELECT NOT scheduler.is_alert(schedule) AND tenant_id IS NOT DISTINCT FROM of_tenant
            FROM scheduler.job WHERE name = job_name) IS TRUE;
END $$;

-- As much of an error as a report has room for.
CREATE OR REPLACE FUNCTION scheduler.reported_error(error text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    longest CONSTANT integer := 500;
    kept text COLLATE "C" := left(error, longest);
BEGIN
    IF kept = error THEN
        RETURN error;
    END IF;
    -- There a character is a byte, and half a letter could not be sent to the daemon.
    IF getdatabaseencoding() = 'SQL_ASCII' THEN
        kept := regexp_replace(kept, E'[\\xc0-\\xff][\\x80-\\xbf]*$', '');
    END IF;
    RETURN kept || ' [cut]';
END $$;

CREATE OR REPLACE FUNCTION scheduler.note_outcomes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A dump's records, known by its empty search_path, are no news.
    IF NOT EXISTS (SELECT FROM written WHERE daemon IS NOT NULL) OR current_setting('search_path') = '' THEN
        RETURN NULL;
    END IF;
    IF NOT EXISTS (SELECT FROM scheduler.job WHERE scheduler.is_alert(schedule))
       AND (SELECT min(firing_id) FROM scheduler.alert_overrun) IS NULL
       AND (SELECT min(alert) FROM scheduler.alert_changes) IS NULL THEN
        RETURN NULL;
    END IF;

    -- An alert's firing that began has spent its changes. One that never began gives them back.
    WITH carried AS MATERIALIZED (
        SELECT c.ctid AS address, w.started_at IS NOT NULL AS began
        FROM written w, LATERAL (SELECT ctid FROM scheduler.alert_changes
                                 WHERE alert = w.job_name AND firing_id = w.id LIMIT 1) c
    ), spent AS (
        DELETE FROM scheduler.alert_changes WHERE ctid = ANY (ARRAY(SELECT address FROM carried WHERE began))
    )
    UPDATE scheduler.alert_changes SET firing_id = NULL, queued_at = now()
    WHERE ctid = ANY (ARRAY(SELECT address FROM carried WHERE NOT began));

    WITH overrun AS (
        DELETE FROM scheduler.alert_overrun WHERE firing_id = ANY (ARRAY(SELECT id FROM written))
        RETURNING firing_id
    ), outcome AS MATERIALIZED (
        SELECT w.id, w.job_name, w.tenant_id, w.status, w.error, w.id IN (TABLE overrun) AS corrects,
               (SELECT true FROM scheduler.trouble t WHERE t.job_name = w.job_name AND NOT t.warned LIMIT 1)
                   IS TRUE
               OR lead(w.status) OVER latest_first <> 'succeeded' AS after_trouble,
               -- A later firing that ended first is yet to be judged, and now against what is written here.
               bool_or((SELECT (SELECT true FROM scheduler.alert_outcome WHERE firing_id = f.id LIMIT 1)
                        FROM scheduler.finished f
                        WHERE f.job_name <= w.job_name AND (f.job_name, f.id) > (w.job_name, w.id)
                        ORDER BY f.job_name, f.id LIMIT 1)) OVER latest_first AS overtaken
        FROM written w WHERE w.daemon IS NOT NULL
        WINDOW latest_first AS (PARTITION BY w.job_name ORDER BY w.id DESC)
    ), suspect AS MATERIALIZED (
        SELECT * FROM outcome o
        WHERE CASE WHEN status <> 'succeeded' THEN NOT corrects
                   ELSE corrects OR after_trouble OR overtaken
                       -- Another daemon may be recording an earlier firing's failure just now.
                       OR (SELECT true FROM scheduler.running r
                           WHERE r.job_name = o.job_name AND r.id < o.id LIMIT 1) END
    )
    INSERT INTO scheduler.alert_outcome (firing_id, job_name, tenant_id, status, error, corrects, after_trouble)
    SELECT id, job_name, tenant_id, status, scheduler.reported_error(error), corrects,
           -- The trouble of a later firing, such as a skip that this one caused, is not what came before.
           (SELECT true FROM scheduler.trouble t
            WHERE t.job_name = s.job_name AND NOT t.warned AND t.firing_id < s.id LIMIT 1) IS TRUE
    FROM suspect s WHERE scheduler.is_watched(job_name, tenant_id);
    RETURN NULL;
END $$;
-- Triggers run in the order of their names, and this one reads "trouble" before track_inserts changes it.
CREATE OR REPLACE TRIGGER note_outcomes AFTER INSERT ON scheduler.finished
    REFERENCING NEW TABLE AS written EXECUTE FUNCTION scheduler.note_outcomes();

-- A record turns 'unknown' while its action is still at work, or 'succeeded' after it was closed.
CREATE OR REPLACE FUNCTION scheduler.note_new_status() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF scheduler.is_watched(new.job_name, new.tenant_id) THEN
        INSERT INTO scheduler.alert_outcome (firing_id, job_name, tenant_id, status, error, corrects, after_trouble)
        VALUES (new.id, new.job_name, new.tenant_id, new.status, scheduler.reported_error(new.error),
                new.status = 'succeeded', false);
        IF new.status = 'unknown' THEN
            INSERT INTO scheduler.alert_overrun (firing_id) VALUES (new.id) ON CONFLICT DO NOTHING;
        END IF;
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER note_new_status AFTER UPDATE OF status ON scheduler.running FOR EACH ROW
    WHEN (old.status = 'running' AND new.status = 'unknown') EXECUTE FUNCTION scheduler.note_new_status();
CREATE OR REPLACE TRIGGER note_new_status AFTER UPDATE OF status ON scheduler.finished FOR EACH ROW
    WHEN (old.status = 'unknown' AND new.status = 'succeeded') EXECUTE FUNCTION scheduler.note_new_status();

-- The records that tell of a job's health. One is settled unless it waits to be judged.
CREATE OR REPLACE VIEW scheduler.health_records AS
SELECT f.job_name, f.id, f.tenant_id, f.status <> 'succeeded' AS troubled,
       (SELECT true FROM scheduler.alert_outcome o WHERE o.firing_id = f.id LIMIT 1) IS NULL AS settled,
       f.status, f.error
FROM scheduler.all_firings f WHERE f.status <> 'running' AND f.daemon IS NOT NULL;

CREATE OR REPLACE FUNCTION scheduler.change_entry(job_name text, firing_id bigint, status text, error text)
RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('job_name', job_name, 'firing_id', firing_id, 'status', status, 'error', error);

-- Notes that alerts have dealt with this firing. Returns the greatest id of all such.
CREATE OR REPLACE FUNCTION scheduler.advance_alerts(firing_id bigint) RETURNS bigint LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN setval('scheduler.alert_furthest', greatest(last_value, firing_id)) FROM scheduler.alert_furthest;
END $$;

-- Takes the first outcomes that were noted, and returns the changes among them, as a report lists
-- them. The caller holds alert_turn. The statement still sees the rows that it takes, as not settled.
--
-- An outcome is a change if it differs from the job's previous one. But a long firing may end after
-- later ones have been judged, and the last word on a job must still be true. No search goes on
-- past the furthest of those, or a backlog would slow each step, and so never be caught up with.
CREATE OR REPLACE FUNCTION scheduler.judge_outcomes(most integer)
RETURNS TABLE (tenant_id uuid, noted_at timestamptz, change jsonb) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH taken AS (
        DELETE FROM scheduler.alert_outcome WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM scheduler.alert_outcome ORDER BY firing_id, noted_at LIMIT most))
        RETURNING *
    ), furthest AS MATERIALIZED (
        SELECT scheduler.advance_alerts(max(firing_id)) FROM taken
    ), differing AS MATERIALIZED (
        SELECT * FROM taken t
        WHERE (t.status = 'succeeded') = (t.corrects OR coalesce((
            SELECT h.troubled AND h.tenant_id IS NOT DISTINCT FROM t.tenant_id
            FROM scheduler.health_records h
            WHERE h.job_name >= t.job_name AND (h.job_name, h.id) < (t.job_name, t.firing_id)
            ORDER BY h.job_name DESC, h.id DESC LIMIT 1), t.after_trouble))
    ), news AS MATERIALIZED (
        -- Not a recovery that told trouble has overtaken, nor the start of trouble that has been told.
        SELECT * FROM differing d
        WHERE (SELECT h.troubled AND h.settled FROM scheduler.health_records h
               WHERE h.job_name <= d.job_name AND (h.job_name, h.id) > (d.job_name, d.firing_id)
                 AND (d.status <> 'succeeded' OR h.id > (TABLE furthest) OR h.troubled AND h.settled)
               ORDER BY h.job_name, h.id LIMIT 1) IS NOT TRUE
    ), last_word AS (
        SELECT DISTINCT ON (job_name) * FROM news ORDER BY job_name, firing_id DESC, noted_at DESC
    ), told AS (
        SELECT tenant_id, noted_at, job_name, firing_id, status, error FROM news
        UNION ALL
        -- Trouble that is over by the time it is told, through a success that will not be judged.
        SELECT w.tenant_id, w.noted_at, w.job_name, recovery.id, 'succeeded', NULL
        FROM last_word w,
             LATERAL (SELECT greatest(w.firing_id, (
                          SELECT h.id FROM scheduler.health_records h
                          WHERE h.job_name >= w.job_name AND (h.job_name, h.id) <= (w.job_name, (TABLE furthest))
                            AND (h.troubled OR h.id <= w.firing_id)
                          ORDER BY h.job_name DESC, h.id DESC LIMIT 1)) AS id OFFSET 0) AS last_trouble,
             LATERAL (SELECT h.id, h.settled, h.troubled FROM scheduler.health_records h
                      WHERE h.job_name <= w.job_name AND (h.job_name, h.id) > (w.job_name, last_trouble.id)
                      ORDER BY h.job_name, h.id LIMIT 1) AS recovery
        WHERE w.status <> 'succeeded' AND recovery.settled AND NOT recovery.troubled
    )
    SELECT tenant_id, noted_at, scheduler.change_entry(job_name, firing_id, status, error) FROM told
    WHERE EXISTS (TABLE furthest);  -- so that it advances even if there is no news
END $$;
