-- What users call. Each takes effect with the caller's transaction, and so does its NOTIFY.
-- Those that are called in bulk forbid sequential scans: a plan made while the tables were nearly
-- empty is kept while the caller fills them.

CREATE OR REPLACE FUNCTION scheduler.is_name(name text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(length(name) BETWEEN 1 AND 200 AND name COLLATE "C" !~ CASE
    -- Where a character is a byte, 0x80-0x9f are parts of letters or letters themselves.
    WHEN getdatabaseencoding() IN ('UTF8', 'LATIN1') THEN '[\x01-\x1f\x7f-\x9f]'
    ELSE '[\x01-\x1f\x7f]' END, false);

-- Every rule that a definition breaks, each as 'field: problem'.
CREATE OR REPLACE FUNCTION scheduler.job_faults(
    name text, schedule text, action text, payload jsonb, timezone text, timeout interval,
    grace interval
) RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known_zone boolean := timezone = 'UTC';
BEGIN
    IF known_zone IS NOT TRUE THEN
        known_zone := EXISTS (SELECT FROM scheduler.time_zone z WHERE z.name = timezone)
                   OR EXISTS (SELECT FROM pg_timezone_names z WHERE z.name = timezone);
    END IF;
    RETURN array_remove(ARRAY[
        CASE WHEN NOT scheduler.is_name(name)
             THEN 'name: use 1 to 200 characters, none of them a control character' END,
        'schedule: ' || scheduler.schedule_fault(coalesce(schedule, '')),
        CASE WHEN NOT scheduler.is_name(action)
             THEN 'action: use 1 to 200 characters, none of them a control character' END,
        CASE WHEN jsonb_typeof(payload) IS DISTINCT FROM 'object'
             THEN 'payload: must be a JSON object'
             WHEN octet_length(payload::text) > 1048576
             THEN 'payload: larger than 1 MiB'
             WHEN payload @? 'strict $.**{50} ? (@.type() == "object" || @.type() == "array")'
             THEN 'payload: nested deeper than 50 levels' END,
        CASE WHEN NOT known_zone
             THEN format('timezone: unknown zone %L; use an IANA name such as Europe/Berlin',
                         left(timezone, 60)) END,
        CASE WHEN timeout NOT BETWEEN '1 millisecond' AND '36525 days'
             THEN 'timeout: must be between 1 ms and 100 years' END,
        CASE WHEN grace NOT BETWEEN '1 millisecond' AND '36525 days'
             THEN 'grace: must be between 1 ms and 100 years' END
    ], NULL);
END $$;

CREATE OR REPLACE FUNCTION scheduler.keep_version(j scheduler.job, removed boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO scheduler.job_versions
    VALUES (j.name, j.schedule, j.timezone, j.action, j.payload, j.active, j.timeout, j.overlap,
            j.grace, j.description, j.version, removed);
    NOTIFY scheduler;
END $$;

CREATE OR REPLACE FUNCTION scheduler.existing_job(job_name text, to_change boolean) RETURNS scheduler.job
LANGUAGE plpgsql AS $$
DECLARE
    j scheduler.job;
BEGIN
    IF to_change THEN
        SELECT * INTO j FROM scheduler.job WHERE name = job_name FOR UPDATE;
    ELSE
        SELECT * INTO j FROM scheduler.job WHERE name = job_name;
    END IF;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('no job named %L', job_name);
    END IF;
    RETURN j;
END $$;

-- Creates or replaces a job and returns its version. if_version => 0 means "must not exist".
CREATE OR REPLACE FUNCTION scheduler.put_job(
    name text, schedule text, action text, payload jsonb DEFAULT '{}', timezone text DEFAULT 'UTC',
    active boolean DEFAULT NULL, timeout interval DEFAULT NULL, overlap boolean DEFAULT false,
    grace interval DEFAULT '1 hour', description text DEFAULT NULL, if_version integer DEFAULT NULL
) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    faults CONSTANT text[] :=
        scheduler.job_faults(name, schedule, action, payload, timezone, timeout, grace);
    old scheduler.job;
    new scheduler.job;
    rescheduled boolean;
BEGIN
    IF faults <> '{}' THEN
        RAISE invalid_parameter_value USING MESSAGE = array_to_string(faults, '; ');
    END IF;
    overlap := coalesce(overlap, false);
    LOOP
        SELECT * INTO old FROM scheduler.job j WHERE j.name = name FOR UPDATE;
        IF if_version <> coalesce(old.version, 0) THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = CASE
                WHEN if_version = 0 THEN format('a job named %L already exists', name)
                WHEN old.version IS NULL THEN format('no job named %L', name)
                ELSE format('job %L is at version %s, not %s', name, old.version, if_version) END;
        END IF;
        rescheduled := (old.schedule, old.timezone) IS DISTINCT FROM (schedule, timezone);
        IF rescheduled AND schedule ~* '^\s*@at\s' THEN
            PERFORM scheduler.refuse_past(schedule, timezone);
        END IF;
        EXIT WHEN old.version IS NOT NULL;

        -- A name that was removed goes on counting its versions, and repeats no occurrence.
        INSERT INTO scheduler.job AS j (name, schedule, timezone, action, payload, active, timeout,
                                        overlap, grace, description, pending, version)
        VALUES (name, schedule, timezone, action, payload, coalesce(active, true), timeout,
                overlap, grace, description, coalesce(active, true),
                coalesce((SELECT v.version FROM scheduler.job_versions v WHERE v.name = name
                          ORDER BY v.version DESC LIMIT 1), 0) + 1)
        ON CONFLICT ON CONSTRAINT job_pkey DO NOTHING RETURNING * INTO new;
        CONTINUE WHEN NOT FOUND;
        IF new.version > 1 THEN
            UPDATE scheduler.job j SET last_claimed = (
                SELECT max(scheduled_for) FROM (
                    SELECT f.scheduled_for FROM scheduler.firings f
                    WHERE f.job_name BETWEEN name AND name AND NOT f.manual
                    ORDER BY f.job_name DESC, f.id DESC LIMIT 100) AS recent)
            WHERE j.name = name;
        END IF;
        PERFORM scheduler.keep_version(new, false);
        RETURN new.version;
    END LOOP;

    active := coalesce(active, old.active);
    rescheduled := rescheduled OR active <> old.active;
    -- Payloads are compared as text: as jsonb, 1.0 equals 1.00, yet they are sent differently.
    IF NOT rescheduled AND (action, payload::text, timeout, overlap, grace, description)
        IS NOT DISTINCT FROM
        (old.action, old.payload::text, old.timeout, old.overlap, old.grace, old.description)
    THEN
        RETURN old.version;
    END IF;
    UPDATE scheduler.job j
    SET schedule = schedule, timezone = timezone, action = action, payload = payload,
        active = active, timeout = timeout, overlap = overlap, grace = grace,
        description = description, version = j.version + 1,
        planned_from = CASE WHEN rescheduled THEN clock_timestamp() ELSE j.planned_from END,
        pending = CASE WHEN rescheduled THEN active ELSE j.pending END,
        next_at = CASE WHEN NOT rescheduled THEN j.next_at END,
        invalid = CASE WHEN NOT rescheduled THEN j.invalid END
    WHERE j.name = name RETURNING * INTO new;
    PERFORM scheduler.keep_version(new, false);
    RETURN new.version;
END $$;

CREATE OR REPLACE FUNCTION scheduler.set_active(job_name text, wanted boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    j scheduler.job := scheduler.existing_job(job_name, true);
BEGIN
    -- Not through put_job(): a job that breaks a rule must still be easy to pause.
    IF j.active <> wanted THEN
        UPDATE scheduler.job
        SET active = wanted, version = version + 1, planned_from = clock_timestamp(),
            pending = wanted, next_at = NULL, invalid = NULL
        WHERE name = job_name RETURNING * INTO j;
        PERFORM scheduler.keep_version(j, false);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION scheduler.pause(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS 'SELECT scheduler.set_active(name, false)';

CREATE OR REPLACE FUNCTION scheduler.resume(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS 'SELECT scheduler.set_active(name, true)';

CREATE OR REPLACE FUNCTION scheduler.remove_job(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
DECLARE
    old scheduler.job := scheduler.existing_job(name, true);
BEGIN
    PERFORM scheduler.withdraw_requests(old, 'the job was removed');
    DELETE FROM scheduler.job j WHERE j.name = old.name;
    old.version := old.version + 1;
    PERFORM scheduler.keep_version(old, true);
END $$;

CREATE OR REPLACE FUNCTION scheduler.schedule(name text, schedule text, statement text) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
DECLARE
    old scheduler.job;
BEGIN
    IF statement IS NULL OR statement !~ '\S' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'statement: must not be empty';
    END IF;
    SELECT * INTO old FROM scheduler.job j WHERE j.name = schedule.name FOR UPDATE;
    IF old.action IS DISTINCT FROM 'execute_sql' THEN
        RETURN scheduler.put_job(name, schedule, 'execute_sql',
                                 jsonb_build_object('statement', statement));
    END IF;
    -- What this call has no argument for is kept: a new statement must not move to another database.
    RETURN scheduler.put_job(name, schedule, old.action,
                             old.payload || jsonb_build_object('statement', statement), old.timezone,
                             old.active, old.timeout, old.overlap, old.grace, old.description);
END $$;

CREATE OR REPLACE FUNCTION scheduler.unschedule(name text) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT scheduler.remove_job(name); SELECT true';
