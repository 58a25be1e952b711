-- What the import leaves for the schema cron, and what ../cron/ keeps up from then on.

-- pg_cron's cron.timezone and cron.match_dom_and_dow, for the schedules that cron.* is given.
CREATE OR REPLACE FUNCTION scheduler.set_cron_defaults(
    timezone text DEFAULT 'UTC', match_dom_and_dow boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF scheduler.zone_spelling(timezone) IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = (
            SELECT concat_ws('; ', 'timezone: ' || f.problem, nullif(f.remedy, ''))
            FROM scheduler.zone_fault(timezone) f);
    END IF;
    INSERT INTO scheduler.cron_setting (timezone, match_dom_and_dow)
    VALUES (scheduler.zone_spelling(timezone), match_dom_and_dow IS TRUE)
    ON CONFLICT (single) DO UPDATE
    SET timezone = excluded.timezone, match_dom_and_dow = excluded.match_dom_and_dow;
END $$;

-- An application may still hold the id of a job that pg_cron had. It must not find another's.
CREATE OR REPLACE FUNCTION scheduler.skip_jobids(up_to bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM setval('scheduler.jobid', up_to) FROM scheduler.jobid WHERE last_value <= up_to;
END $$;

CREATE OR REPLACE FUNCTION scheduler.next_jobid() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    id bigint;
BEGIN
    LOOP  -- a subscription copies no sequence
        id := nextval('scheduler.jobid');
        EXIT WHEN NOT EXISTS (SELECT FROM scheduler.cron_id WHERE jobid = id);
    END LOOP;
    RETURN id;
END $$;

-- Notes that the job was removed, if it has been since it got its id.
CREATE OR REPLACE FUNCTION scheduler.end_jobid(name text) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE scheduler.cron_id i
    SET last_version = (SELECT min(v.version) FROM scheduler.job_version v
                        WHERE v.name = i.job_name AND v.version >= i.first_version AND v.removed)
    WHERE i.job_name = end_jobid.name AND i.last_version IS NULL;
END $$;

-- Gives an id to the job of this name, or to the one that this transaction goes on to create, unless
-- it has one. Returns the id that it has. Null asks for a new one.
CREATE OR REPLACE FUNCTION scheduler.give_jobid(name text, jobid bigint, unnamed boolean)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    last_removal integer;
BEGIN
    IF NOT EXISTS (SELECT FROM scheduler.cron_id i WHERE i.job_name = name AND i.last_version IS NULL) THEN
        last_removal := (SELECT v.version FROM scheduler.job_version v
                         WHERE v.name = name AND v.removed ORDER BY v.version DESC LIMIT 1);
        INSERT INTO scheduler.cron_id (job_name, first_version, jobid, unnamed)
        VALUES (name, coalesce(last_removal, 0) + 1, coalesce(jobid, scheduler.next_jobid()), unnamed)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN (SELECT i.jobid FROM scheduler.cron_id i WHERE i.job_name = name AND i.last_version IS NULL);
END $$;

CREATE OR REPLACE FUNCTION scheduler.keep_spelling(name text, written text, respelled text)
RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    UPDATE scheduler.cron_id i SET written = written, respelled = respelled
    WHERE i.job_name = name AND i.last_version IS NULL
      AND (i.written, i.respelled) IS DISTINCT FROM (written, respelled);
END $$;

-- For the import. Returns whether the job has this id, which it gets if no other job has had it.
CREATE OR REPLACE FUNCTION scheduler.keep_jobid(
    name text, jobid bigint, unnamed boolean, written text, respelled text
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    given bigint;
BEGIN
    PERFORM scheduler.end_jobid(name);
    -- A job that was removed to be imported again, perhaps under another name, has left its id free.
    PERFORM scheduler.end_jobid(i.job_name) FROM scheduler.cron_id i WHERE i.jobid = jobid;
    DELETE FROM scheduler.cron_id i
    WHERE i.jobid = jobid AND i.last_version IS NOT NULL AND NOT scheduler.has_cron_schema();
    given := scheduler.give_jobid(
        name, (SELECT jobid WHERE NOT EXISTS (SELECT FROM scheduler.cron_id i WHERE i.jobid = jobid)),
        unnamed);
    PERFORM scheduler.keep_spelling(name, written, respelled);
    RETURN given = jobid;
END $$;

-- Whether the schema cron is ours. DROP SCHEMA cron CASCADE takes this trigger along.
CREATE OR REPLACE FUNCTION scheduler.has_cron_schema() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger
                   WHERE tgrelid = 'scheduler.job_version'::regclass AND tgname = 'keep_jobids')
$$;

CREATE OR REPLACE FUNCTION scheduler.cron_privileges_of(levels text[]) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF scheduler.has_cron_schema() THEN
        RETURN QUERY SELECT privilege FROM cron.privileges_of(levels);
    END IF;
END $$;
