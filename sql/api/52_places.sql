-- Limits on how many firings run at once, across daemons. A running record holds a place in each
-- limit that it counts towards. A firing that finds none waits, unclaimed, in that limit's line.

-- The jobs with a firing for a past occurrence, requested or running. Unless such a job allows
-- overlap, it is meanwhile a limit of its own, with one place. So a backfill and the schedule take
-- turns, and neither has the other skipped.
CREATE OR REPLACE VIEW scheduler.catching_up AS
SELECT job_name FROM scheduler.request WHERE scheduled_for <> requested_at
UNION ALL
SELECT job_name FROM scheduler.running WHERE manual AND due_at IS NOT NULL;

-- The views of 30_views.sql know this prefix too.
CREATE OR REPLACE FUNCTION scheduler.job_line(job_name text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN E'\tjob ' || job_name;

-- Null if the line is no limit's.
CREATE OR REPLACE FUNCTION scheduler.free_places(of_line text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    prefix CONSTANT text := scheduler.job_line('');
BEGIN
    IF starts_with(of_line, prefix) THEN
        RETURN CASE WHEN EXISTS (SELECT FROM scheduler.running
                                 WHERE job_name = substr(of_line, length(prefix) + 1)) THEN 0 ELSE 1 END;
    END IF;
    RETURN (SELECT greatest(0, c.max_running - (SELECT count(*) FROM scheduler.running r
                                                WHERE r.places IS NOT NULL AND c.line = ANY (r.places)))
            FROM scheduler.capacity c WHERE c.line = of_line);
END $$;

-- How many places this transaction may fill: none while another daemon is filling them. Null if
-- the line is no limit's. A job's own place is guarded by the job's lock.
CREATE OR REPLACE FUNCTION scheduler.lock_places(wanted_line text) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM scheduler.capacity WHERE line = wanted_line FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND AND EXISTS (SELECT FROM scheduler.capacity WHERE line = wanted_line) THEN
        RETURN 0;
    END IF;
    -- A statement of its own, so that it sees what the last holder of the lock has started.
    RETURN scheduler.free_places(wanted_line);
END $$;

-- Moves due jobs from one line to the full lines that they would end up in, far faster than claims
-- would, so that they hide no other. One that runs is left for a claim, which may skip it.
CREATE OR REPLACE FUNCTION scheduler.send_to_full_lines(
    of_action text, from_line text, blocking boolean, full_lines text[], claiming tid[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := 2000;
BEGIN
    UPDATE scheduler.job j SET line = waiting.line
    FROM (SELECT ctid, name, scheduler.places_needed(name, tenant_id, concurrency_group, blocking) AS places
          FROM scheduler.job
          WHERE action = of_action AND line = from_line AND next_at <= now()
          ORDER BY next_at LIMIT most) due,
         LATERAL (SELECT line FROM unnest(due.places) AS line
                  WHERE line = ANY (full_lines) AND due.ctid <> ALL (claiming)
                    AND (SELECT true FROM scheduler.running WHERE job_name = due.name LIMIT 1) IS NULL
                  LIMIT 1) waiting,
         LATERAL (SELECT ctid FROM scheduler.job
                  WHERE ctid = due.ctid AND waiting.line IS NOT NULL
                  FOR NO KEY UPDATE SKIP LOCKED) locked
    WHERE j.ctid = locked.ctid;
END $$;

-- Deals the free places out among the jobs and requests of these plans, oldest first. The rest are
-- moved to the line of a full limit. That gives their rows new addresses, so the claim passes them over.
-- "offered" has the places that each line had when its oldest were locked. One that has come free
-- since is left to that line's next claim, or a newcomer would take it.
CREATE OR REPLACE FUNCTION scheduler.take_places(plans json, blocking_actions text[], offered jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    free jsonb := '{}';
    claiming tid[] := '{}';
    full_lines text[] := '{}';
    crowded jsonb := '{}';  -- for each action type, a line in which more may need the full ones
    due record;
    place text;
    full_line text;
BEGIN
    FOR due IN
        SELECT j.ctid AS job, p.request, j.name, j.action, j.overlap, j.line, j.grace,
               scheduler.places_needed(j.name, j.tenant_id, j.concurrency_group,
                                       j.action = ANY (blocking_actions))
               || (SELECT ARRAY[scheduler.job_line(j.name)] FROM scheduler.catching_up c
                   WHERE c.job_name = j.name AND NOT j.overlap LIMIT 1) AS places,
               coalesce(r.requested_at,
                        to_timestamp(p.occurrence) + scheduler.start_offset(j.name, j.spread)) AS due_at
        FROM json_to_recordset(plans) AS p(jobs text, request tid, occurrence float8)
             CROSS JOIN unnest(p.jobs::tid[]) AS locked (job)
             CROSS JOIN LATERAL (SELECT ctid, * FROM scheduler.job WHERE ctid = locked.job LIMIT 1) j
             LEFT JOIN LATERAL (SELECT * FROM scheduler.request WHERE ctid = p.request LIMIT 1) r ON true
        ORDER BY coalesce(r.requested_at, j.next_at), r.id, j.name
    LOOP
        claiming := claiming || due.job;
        CONTINUE WHEN due.places IS NULL;
        CONTINUE WHEN now() - due.due_at > due.grace;  -- the claim will skip it
        IF NOT due.overlap THEN
            -- Likewise. Unlocked, that firing could end before the claim, and its places go to another.
            PERFORM FROM scheduler.running r WHERE r.job_name = due.name AND r.places @> due.places
            FOR KEY SHARE SKIP LOCKED;
            CONTINUE WHEN FOUND;
        END IF;
        full_line := NULL;
        FOREACH place IN ARRAY due.places LOOP
            IF NOT free ? place THEN
                free := free || jsonb_build_object(
                    place, least(scheduler.lock_places(place), (offered ->> place)::integer));
            END IF;
            IF (free ->> place)::integer = 0 THEN
                full_line := place;
            END IF;
        END LOOP;
        IF full_line IS NULL THEN
            FOREACH place IN ARRAY due.places LOOP
                free := free || jsonb_build_object(place, (free ->> place)::integer - 1);
            END LOOP;
        ELSIF due.request IS NOT NULL THEN
            UPDATE scheduler.request SET line = full_line WHERE ctid = due.request;
        ELSE
            UPDATE scheduler.job SET line = full_line WHERE ctid = due.job;
            IF due.line <> ALL (due.places) AND full_line <> ALL (full_lines) THEN
                full_lines := full_lines || full_line;
                crowded := crowded || jsonb_build_object(due.action, due.line);
            END IF;
        END IF;
    END LOOP;
    PERFORM scheduler.send_to_full_lines(action, line, action = ANY (blocking_actions), full_lines, claiming)
    FROM jsonb_each_text(crowded) AS each_line (action, line);
END $$;
