-- Limits on how many firings run at once, across daemons. A running record holds a place in each
-- limit that it counts towards. A firing that finds none waits, unclaimed, in that limit's line.

-- The lines of the limits that a job's firings count towards. Null for none.
CREATE OR REPLACE FUNCTION scheduler.places_needed(name text, tenant_id uuid, blocking boolean)
RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN CASE WHEN tenant_id IS NOT NULL AND blocking
            THEN ARRAY[scheduler.tenant_line(split_part(name, '/', 1))] END;

CREATE OR REPLACE VIEW scheduler.free_places AS
SELECT c.line, greatest(0, c.max_running - (
           SELECT count(*) FROM scheduler.running r WHERE r.places IS NOT NULL AND c.line = ANY (r.places)
       ))::integer AS free
FROM scheduler.capacity c;

-- How many places this transaction may fill: none while another daemon is filling them. Null if
-- the line is no limit's.
CREATE OR REPLACE FUNCTION scheduler.lock_places(wanted_line text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean;
BEGIN
    PERFORM FROM scheduler.capacity WHERE line = wanted_line FOR NO KEY UPDATE SKIP LOCKED;
    locked := FOUND;
    -- A statement of its own, so that it sees what the last holder of the lock has started.
    RETURN (SELECT CASE WHEN locked THEN free ELSE 0 END FROM scheduler.free_places
            WHERE line = wanted_line);
END $$;

-- Moves the due jobs of a type that need a place in these full lines out of the usual line, so that
-- they hide no other.
CREATE OR REPLACE FUNCTION scheduler.clear_usual_line(
    of_action text, blocking boolean, full_lines text[], claiming tid[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := 2000;
BEGIN
    UPDATE scheduler.job j SET line = waiting.line
    FROM (SELECT ctid, name, tenant_id FROM scheduler.job
          WHERE action = of_action AND line = '' AND next_at <= now() ORDER BY next_at LIMIT most) due,
         LATERAL (SELECT line FROM unnest(scheduler.places_needed(due.name, due.tenant_id, blocking)) AS line
                  WHERE line = ANY (full_lines) AND due.ctid <> ALL (claiming) LIMIT 1) waiting,
         LATERAL (SELECT ctid FROM scheduler.job
                  WHERE ctid = due.ctid AND waiting.line IS NOT NULL
                  FOR NO KEY UPDATE SKIP LOCKED) locked
    WHERE j.ctid = locked.ctid;
END $$;

-- Deals the free places out among locked jobs and requests, oldest first. The rest are moved to
-- the line of a full limit. That gives their rows new addresses, so the claim passes them over.
CREATE OR REPLACE FUNCTION scheduler.take_places(groups json, blocking_actions text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    free jsonb := '{}';
    claiming tid[] := '{}';
    full_lines text[] := '{}';
    crowded_actions text[] := '{}';
    due record;
    place text;
    full_line text;
BEGIN
    FOR due IN
        SELECT j.ctid AS job, g.request, j.name, j.action, j.overlap, j.line,
               scheduler.places_needed(j.name, j.tenant_id, j.action = ANY (blocking_actions)) AS places
        FROM json_to_recordset(groups) AS g(jobs text, request tid, at float8),
             unnest(g.jobs::tid[]) AS locked (job),
             LATERAL (SELECT ctid, * FROM scheduler.job WHERE ctid = locked.job LIMIT 1) j
        ORDER BY g.at, j.name
    LOOP
        claiming := claiming || due.job;
        -- It will be skipped; or else its last firing has just ended, and leaves it its places.
        CONTINUE WHEN due.places IS NULL OR NOT due.overlap AND EXISTS (
            SELECT FROM scheduler.running r WHERE r.job_name = due.name AND r.places @> due.places);
        full_line := NULL;
        FOREACH place IN ARRAY due.places LOOP
            IF NOT free ? place THEN
                free := free || jsonb_build_object(place, scheduler.lock_places(place));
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
            IF due.line = '' THEN
                full_lines := full_lines || full_line;
                crowded_actions := crowded_actions || due.action;
            END IF;
        END IF;
    END LOOP;
    PERFORM scheduler.clear_usual_line(action, action = ANY (blocking_actions), full_lines, claiming)
    FROM (SELECT DISTINCT unnest(crowded_actions)) AS crowded (action);
END $$;
