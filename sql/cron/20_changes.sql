-- What 30_interface.sql does to jobs, within the caller's grants.

-- The tenant whose jobs run as `username`, or as the caller if that is null. Null for no tenant.
CREATE OR REPLACE FUNCTION cron.tenant_for(username text, caller text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted CONSTANT text := coalesce(username, caller);
    confined CONSTANT boolean := scheduler.is_confined(caller, 'manage');
    own CONSTANT uuid[] := CASE WHEN confined THEN scheduler.tenants_of(caller, 'manage') END;
    names text[];
BEGIN
    IF NOT has_schema_privilege(caller, 'scheduler', 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for schema scheduler';
    ELSIF confined THEN
        names := ARRAY(SELECT name FROM scheduler.tenant WHERE id = ANY (own)
                       AND (allow #>> '{execute_sql,role}' = wanted
                            OR username IS NULL AND cardinality(own) = 1));
    ELSIF wanted = (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = 'scheduler.job'::regclass) THEN
        RETURN NULL;
    ELSE
        names := ARRAY(SELECT name FROM scheduler.tenant WHERE allow #>> '{execute_sql,role}' = wanted);
    END IF;
    IF cardinality(names) > 1 THEN
        RAISE ambiguous_parameter USING MESSAGE = format('several tenants run as role %L', wanted),
            HINT = 'use scheduler.schedule() or scheduler.unschedule(), with the job''s full name';
    ELSIF names = '{}' AND (confined OR username IS NOT NULL) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('role %s manages no tenant whose jobs run as role %L', caller, wanted),
            HINT = 'see `scheduler tenant put` and `scheduler grant`';
    END IF;
    RETURN names[1];
END $$;

-- Our name for a job. pg_cron's names may have slashes, and none of them leads into a tenant.
CREATE OR REPLACE FUNCTION cron.full_name(tenant text, jobname text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF tenant IS NULL AND scheduler.tenant_named_in(jobname) IS NOT NULL THEN
        RAISE invalid_parameter_value USING HINT = 'give the short name, and the tenant''s role as username',
            MESSAGE = format('the name %L belongs to tenant %L', jobname, split_part(jobname, '/', 1));
    END IF;
    RETURN coalesce(tenant || '/', '') || jobname;
END $$;

-- Returns the job, locked, or null if the caller manages none with this id.
CREATE OR REPLACE FUNCTION cron.lock_job(job_id bigint, caller text) RETURNS scheduler.job
LANGUAGE plpgsql AS $$
DECLARE
    shown cron.present_job;
    j scheduler.job;
BEGIN
    SELECT * INTO shown FROM cron.present_job WHERE jobid = job_id;
    IF NOT FOUND OR NOT scheduler.reaches(caller, 'manage', shown.tenant_id)
       OR NOT has_schema_privilege(caller, 'scheduler', 'USAGE') THEN
        RETURN NULL;
    END IF;
    j := scheduler.find_job(shown.name, caller, to_change => true);
    -- While this waited for the lock, the name may have passed to another job.
    RETURN CASE WHEN EXISTS (SELECT FROM cron.present_job WHERE jobid = job_id AND name = j.name) THEN j END;
END $$;

-- The job with a schedule, command and database as pg_cron means them. A null changes nothing.
CREATE OR REPLACE FUNCTION cron.edited(j scheduler.job, schedule text, command text, database text)
RETURNS scheduler.job LANGUAGE plpgsql STABLE AS $$
DECLARE
    fault text;
BEGIN
    IF schedule IS NOT NULL THEN
        j.schedule := scheduler.schedule_spelling((scheduler.from_pg_cron(
            scheduler.schedule_spelling(schedule),
            (SELECT match_dom_and_dow FROM scheduler.cron_setting))).schedule);
        fault := CASE WHEN j.schedule IS NULL
            THEN 'match_dom_and_dow makes both days count, and no spelling here does'
            ELSE (SELECT concat_ws('; ', f.problem, nullif(f.remedy, ''))
                  FROM scheduler.schedule_fault(j.schedule, j.timezone) f) END;
    END IF;
    IF fault IS NOT NULL THEN
        RAISE invalid_parameter_value
        USING MESSAGE = format('invalid schedule: %s: %s', left(schedule, 100), fault);
    ELSIF command !~ E'\\S' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'command: must not be empty';
    ELSIF database IS NOT NULL AND NOT EXISTS (SELECT FROM pg_database WHERE datname = database) THEN
        RAISE invalid_catalog_name USING MESSAGE = format('database "%s" does not exist', database);
    END IF;
    j.payload := j.payload || jsonb_strip_nulls(jsonb_build_object('statement', command, 'database', database));
    RETURN j;
END $$;

-- Creates a job, or changes the one of that name. A null name makes an unnamed one. Returns its id.
CREATE OR REPLACE FUNCTION cron.put(
    job_name text, schedule text, command text, database text, username text, active boolean,
    caller scheduler.caller DEFAULT current_user
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    tenant CONSTANT text := cron.tenant_for(username, caller);
    job_id bigint;
    full_name text := cron.full_name(tenant, job_name);
    j scheduler.job;
BEGIN
    WHILE job_name IS NULL
          AND (full_name IS NULL OR EXISTS (SELECT FROM scheduler.job WHERE name = full_name)) LOOP
        job_id := scheduler.next_jobid();
        full_name := cron.full_name(tenant, 'pg-cron-' || job_id);
    END LOOP;
    j := scheduler.find_job(full_name, caller, to_change => true);
    IF j.name IS NULL THEN
        IF job_name IS NULL THEN
            PERFORM scheduler.give_jobid(full_name, job_id, unnamed => true);
        END IF;
        j.timezone := coalesce((SELECT timezone FROM scheduler.cron_setting), 'UTC');
        j.payload := '{}';
        j := cron.edited(j, schedule, command, database);
        PERFORM scheduler.put_job(full_name, j.schedule, 'execute_sql', j.payload, j.timezone, active,
                                  caller => caller);
    ELSIF j.action = 'execute_sql' THEN
        j := cron.edited(j, nullif(schedule, j.schedule), command, database);
        PERFORM scheduler.define_job(j, if_version => NULL, may_have_passed => false, caller => caller);
    ELSE
        RAISE duplicate_object USING MESSAGE = format('%L exists, and is no execute_sql job', full_name);
    END IF;
    PERFORM scheduler.keep_spelling(full_name, schedule, j.schedule);
    RETURN (SELECT i.jobid FROM scheduler.cron_id i WHERE i.job_name = full_name AND i.last_version IS NULL);
END $$;

-- A null changes nothing, except as the jobname of a rename. Returns whether there was such a job.
CREATE OR REPLACE FUNCTION cron.change(
    job_id bigint, schedule text, command text, database text, username text, active boolean,
    rename boolean DEFAULT false, jobname text DEFAULT NULL, caller scheduler.caller DEFAULT current_user
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    old CONSTANT scheduler.job := cron.lock_job(job_id, caller);
    shown cron.present_job;
    tenant text := CASE WHEN old.tenant_id IS NOT NULL THEN split_part(old.name, '/', 1) END;
    j scheduler.job;
BEGIN
    IF old.name IS NULL THEN
        RETURN false;
    END IF;
    SELECT * INTO shown FROM cron.present_job WHERE jobid = job_id;
    j := cron.edited(old, nullif(schedule, shown.schedule), nullif(command, shown.command),
                     nullif(database, shown.database));
    j.active := coalesce(active, j.active);
    IF username IS NOT NULL AND username IS DISTINCT FROM shown.username THEN
        tenant := cron.tenant_for(username, caller);
    END IF;
    jobname := CASE WHEN rename THEN jobname ELSE shown.jobname END;
    j.name := cron.full_name(tenant, coalesce(jobname, 'pg-cron-' || job_id));

    IF j.name <> old.name OR rename THEN
        -- A job of ours keeps its name for life, so another takes over its definition and its id.
        PERFORM scheduler.remove_job(old.name, caller => caller);
        PERFORM scheduler.give_jobid(j.name, job_id, unnamed => jobname IS NULL);
        PERFORM scheduler.define_job(j, if_version => 0, may_have_passed => true, caller => caller);
    ELSIF scheduler.changed_fields(old, j) <@ '{active}' THEN
        PERFORM scheduler.set_active(j.name, j.active, caller);
    ELSE
        PERFORM scheduler.define_job(j, if_version => NULL, may_have_passed => false, caller => caller);
    END IF;
    PERFORM scheduler.keep_spelling(j.name, coalesce(schedule, shown.schedule), j.schedule);
    RETURN true;
END $$;

-- By its id, or else by its name among the caller's own. Returns whether there was such a job.
CREATE OR REPLACE FUNCTION cron.remove(
    job_id bigint, job_name text, caller scheduler.caller DEFAULT current_user
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    full_name text;
BEGIN
    IF job_id IS NULL THEN
        full_name := cron.full_name(cron.tenant_for(NULL, caller), job_name);
        job_id := (SELECT jobid FROM cron.present_job WHERE name = full_name);
    END IF;
    full_name := (cron.lock_job(job_id, caller)).name;
    RETURN CASE WHEN full_name IS NULL THEN false ELSE scheduler.remove_job(full_name, caller => caller) END;
END $$;
