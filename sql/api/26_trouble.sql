-- Finding the jobs whose latest firing went badly or gave warnings, with no search of history.
--
-- Daemons record firings of one job at the same time, such as a long one and the skip that it
-- causes. So each adds a row of its own to "trouble" and deletes only rows that nobody holds: none
-- ever waits. A row may thus be out of date, and these views ask the records for what it missed.

-- A record with no daemon is of a request that was withdrawn, and says nothing of the job's health.
CREATE OR REPLACE VIEW scheduler.latest_trouble AS
SELECT t.job_name AS name, t.warned, f.warnings
FROM (SELECT DISTINCT job_name, warned FROM scheduler.trouble) AS t,
     LATERAL (SELECT status, warnings, ended_at FROM scheduler.finished
              WHERE job_name BETWEEN t.job_name AND t.job_name AND daemon IS NOT NULL
              ORDER BY job_name DESC, id DESC LIMIT 1) AS f
WHERE CASE WHEN t.warned THEN f.status = 'succeeded' AND f.warnings IS NOT NULL
           ELSE f.status <> 'succeeded' END
  -- The job exists. If it is done, no later firing will clear it, so the retention does.
  AND (SELECT NOT j.active OR j.pending OR j.invalid IS NOT NULL OR j.next_at IS NOT NULL
              OR j.schedule ILIKE '%@trouble%'
              OR f.ended_at > now() - (SELECT retention FROM scheduler.setting)
       FROM scheduler.job j WHERE j.name = t.job_name);

-- Each row of "trouble", with the successes that were recorded beside it or since. With a plain
-- max(), or no upper bound on the id, the planner may walk all later history.
CREATE OR REPLACE VIEW scheduler.trouble_success AS
SELECT t.job_name,
       greatest(t.last_success_at,
                (SELECT max(f.ended_at) FILTER (WHERE f.status = 'succeeded') FROM scheduler.finished f
                 WHERE f.job_name = t.job_name AND f.id > t.firing_id AND f.id <= (
                     SELECT id FROM scheduler.finished WHERE job_name BETWEEN t.job_name AND t.job_name
                     ORDER BY job_name DESC, id DESC LIMIT 1)),
                (SELECT max(f.ended_at) FILTER (WHERE f.status = 'succeeded') FROM scheduler.finished f
                 WHERE f.id = ANY (t.unfinished))) AS last_success_at
FROM scheduler.trouble t;

-- One statement, so that the row that it adds accounts for all the rows that it deletes.
CREATE OR REPLACE FUNCTION scheduler.track_trouble() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH touched AS MATERIALIZED (
        SELECT w.job_name, w.tenant_id, max(w.ended_at) FILTER (WHERE w.status = 'succeeded') AS success_at
        FROM written w
        WHERE w.daemon IS NOT NULL
          AND (w.status <> 'succeeded' OR w.warnings IS NOT NULL
               OR (SELECT true FROM scheduler.trouble t WHERE t.job_name = w.job_name LIMIT 1))
        GROUP BY w.job_name, w.tenant_id
    ), replaced AS (
        DELETE FROM scheduler.trouble WHERE ctid = ANY (ARRAY(
            SELECT t.ctid FROM touched, LATERAL (
                SELECT ctid FROM scheduler.trouble WHERE job_name = touched.job_name
                FOR UPDATE SKIP LOCKED) t))
    )
    INSERT INTO scheduler.trouble (job_name, warned, firing_id, unfinished, last_success_at)
    SELECT touched.job_name, latest.status = 'succeeded', latest.id,
           ARRAY(SELECT r.id FROM scheduler.running r WHERE r.job_name = touched.job_name),
           CASE WHEN (SELECT true FROM scheduler.trouble t WHERE t.job_name = touched.job_name LIMIT 1)
                THEN (SELECT greatest(max(s.last_success_at), touched.success_at)
                      FROM scheduler.trouble_success s WHERE s.job_name = touched.job_name)
                ELSE (SELECT CASE WHEN f.tenant_id IS NOT DISTINCT FROM touched.tenant_id THEN f.ended_at END
                      FROM scheduler.finished f
                      WHERE f.job_name BETWEEN touched.job_name AND touched.job_name
                        AND f.status = 'succeeded'
                      ORDER BY f.job_name DESC, f.id DESC LIMIT 1) END
    FROM touched,
         LATERAL (SELECT id, status, warnings FROM scheduler.finished
                  WHERE job_name BETWEEN touched.job_name AND touched.job_name AND daemon IS NOT NULL
                  ORDER BY job_name DESC, id DESC LIMIT 1) AS latest
    WHERE latest.status <> 'succeeded' OR latest.warnings IS NOT NULL;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER track_inserts AFTER INSERT ON scheduler.finished
    REFERENCING NEW TABLE AS written EXECUTE FUNCTION scheduler.track_trouble();
CREATE OR REPLACE TRIGGER track_updates AFTER UPDATE ON scheduler.finished
    REFERENCING NEW TABLE AS written EXECUTE FUNCTION scheduler.track_trouble();
