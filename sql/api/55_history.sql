-- What a job's history tells the daemons.

-- Whether its next firing will be over within the limit: by its timeout, or else going by its
-- latest success with this action and payload.
CREATE OR REPLACE FUNCTION scheduler.known_quick(job_name text, usual_timeout interval, within interval)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    recent_firings CONSTANT integer := 100;
    j CONSTANT scheduler.job := (SELECT job FROM scheduler.job WHERE name = known_quick.job_name);
BEGIN
    RETURN (coalesce(j.timeout, usual_timeout) <= within OR (
        SELECT f.ended_at - f.started_at <= within AND (
                   SELECT (v.action, v.payload) = (j.action, j.payload) FROM scheduler.job_version v
                   WHERE v.name = j.name AND v.version = f.job_version)
        FROM (SELECT * FROM scheduler.finished r WHERE r.job_name BETWEEN j.name AND j.name
              ORDER BY r.job_name DESC, r.id DESC LIMIT recent_firings) f
        WHERE f.status = 'succeeded' ORDER BY f.id DESC LIMIT 1)) IS TRUE;
END $$;

-- From when, now or later, every occurrence that the job has fired still has its record. A clock
-- that is wrongly far behind must not bring back the occurrences whose records were pruned.
CREATE OR REPLACE FUNCTION scheduler.history_whole_from(job_name text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
DECLARE
    pruned_until CONSTANT timestamptz := (SELECT s.pruned_until FROM scheduler.setting s);
BEGIN
    IF (SELECT v.changed_at FROM scheduler.job_version v WHERE v.name = job_name AND v.version = 1)
       > pruned_until THEN
        RETURN now();
    END IF;
    RETURN greatest(now(), least(pruned_until, (
        SELECT coalesce(f.due_since, f.scheduled_for) - interval '1 second' FROM scheduler.finished f
        WHERE f.job_name BETWEEN job_name AND job_name AND NOT f.manual
        ORDER BY f.job_name, f.id LIMIT 1)));
END $$;

-- The occurrences yet to come that the job has a record for, or that a backfill would leave out.
-- They are among its latest firings.
CREATE OR REPLACE FUNCTION scheduler.occurrences_fired_early(job_name text) RETURNS SETOF timestamptz
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
DECLARE
    occurrence timestamptz;
    by_hand boolean;
BEGIN
    FOR occurrence, by_hand IN
        SELECT f.scheduled_for, f.manual FROM scheduler.all_firings f
        WHERE f.job_name BETWEEN job_name AND job_name
          AND (NOT f.manual OR f.due_at <> f.scheduled_for AND f.status IN ('succeeded', 'unknown', 'running'))
        ORDER BY f.job_name DESC, f.id DESC
    LOOP
        IF occurrence > now() THEN
            RETURN NEXT occurrence;
        ELSIF NOT by_hand THEN
            EXIT;
        END IF;
    END LOOP;
END $$;
