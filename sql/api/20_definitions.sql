-- What users call. Each takes effect with the caller's transaction, and so does its NOTIFY.
-- Those that are called in bulk forbid sequential scans: a plan made while the tables were nearly
-- empty is kept while the caller fills them. A scan that cannot be avoided then looks so costly
-- that it would be compiled at every call, so they turn that off too.

-- Not IMMUTABLE, which would keep it from being inlined.
CREATE OR REPLACE FUNCTION scheduler.is_name(name text) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(length(name) BETWEEN 1 AND 200 AND name COLLATE "C" !~ CASE
    -- Where a character is a byte, 0x80-0x9f are parts of letters or letters themselves.
    WHEN getdatabaseencoding() IN ('UTF8', 'LATIN1') THEN $re$[\x01-\x1f\x7f-\x9f]$re$
    ELSE $re$[\x01-\x1f\x7f]$re$ END, false);

CREATE OR REPLACE FUNCTION scheduler.broken_rules(j scheduler.job, read_schedule boolean)
RETURNS TABLE (field text, problem text, remedy text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    not_a_name CONSTANT text := 'use 1 to 200 characters, none of them a control character';
    shortest CONSTANT interval := '1 millisecond';
    longest CONSTANT interval := '36525 days';
    out_of_range CONSTANT text := 'must be between 1 ms and 100 years';
    largest_field CONSTANT integer := 1024 * 1024;
BEGIN
    IF NOT scheduler.is_name(j.name) THEN
        RETURN QUERY VALUES ('name', not_a_name, CASE WHEN j.tenant_id IS NULL THEN ''
                                                      ELSE 'the tenant''s name and the slash count' END);
    ELSIF j.tenant_id IS NOT NULL AND strpos(j.name, '/') = length(j.name) THEN
        RETURN QUERY VALUES ('name', 'has nothing after the tenant''s name', 'write TENANT/NAME');
    END IF;
    IF read_schedule AND scheduler.is_everyday_schedule(j.schedule) IS NOT TRUE THEN
        RETURN QUERY SELECT 'schedule', f.problem, f.remedy
                     FROM scheduler.schedule_fault(j.schedule, j.timezone) f;
    END IF;
    IF NOT scheduler.is_name(j.action) THEN
        RETURN QUERY VALUES ('action', not_a_name, '');
    ELSIF j.tenant_id IS NOT NULL THEN
        RETURN QUERY SELECT 'action', format('tenant %L may not use %L', t.name, j.action),
                            'the schema''s owner can allow it with `scheduler tenant put`'
                     FROM scheduler.tenant t WHERE t.id = j.tenant_id AND NOT t.allow ? j.action;
    END IF;
    IF jsonb_typeof(j.payload) IS DISTINCT FROM 'object' THEN
        RETURN QUERY VALUES ('payload', 'must be a JSON object', '');
    ELSIF octet_length(j.payload::text) > largest_field THEN
        RETURN QUERY VALUES ('payload', 'larger than 1 MiB', '');
    ELSIF j.payload @? 'strict $.**{50} ? (@.type() == "object" || @.type() == "array")' THEN
        RETURN QUERY VALUES ('payload', 'nested deeper than 50 levels', '');
    END IF;
    IF scheduler.zone_spelling(j.timezone) IS NULL THEN
        RETURN QUERY SELECT 'timezone', f.problem, f.remedy FROM scheduler.zone_fault(j.timezone) f;
    END IF;
    IF j.timeout NOT BETWEEN shortest AND longest THEN
        RETURN QUERY VALUES ('timeout', out_of_range, '');
    END IF;
    IF j.grace NOT BETWEEN shortest AND longest THEN
        RETURN QUERY VALUES ('grace', out_of_range, '');
    END IF;
    IF octet_length(j.description) > largest_field THEN
        RETURN QUERY VALUES ('description', 'larger than 1 MiB', '');
    END IF;
    IF j.concurrency_group IS NOT NULL AND NOT scheduler.is_group_name(j.concurrency_group) THEN
        RETURN QUERY VALUES ('concurrency_group', not_a_name || ' or a slash', '');
    END IF;
    IF j.spread NOT BETWEEN '1 second' AND longest THEN
        RETURN QUERY VALUES ('spread', 'must be between 1 s and 100 years', '');
    END IF;
    IF j.remove_when_done AND j.schedule !~* '^[[:space:]]*@at[[:space:]]' THEN
        RETURN QUERY VALUES ('remove_when_done', 'only a job with an @at schedule is ever done', '');
    END IF;
    IF scheduler.is_alert(j.schedule) THEN
        RETURN QUERY SELECT * FROM scheduler.broken_alert_rules(j);
    END IF;
END $$;

-- With its schedule, zone and group as they are stored. An unknown zone stays, for broken_rules() to name.
CREATE OR REPLACE FUNCTION scheduler.respelled(j scheduler.job) RETURNS scheduler.job
LANGUAGE plpgsql STABLE AS $$
BEGIN
    j.schedule := scheduler.schedule_spelling(j.schedule);
    j.timezone := coalesce(scheduler.zone_spelling(j.timezone), j.timezone);
    j.concurrency_group := nullif(j.concurrency_group, '');
    IF j.tenant_id IS NOT NULL AND starts_with(j.concurrency_group, split_part(j.name, '/', 1) || '/') THEN
        j.concurrency_group := substr(j.concurrency_group, strpos(j.concurrency_group, '/') + 1);
    END IF;
    RETURN j;
END $$;

-- Whether a daemon could have claimed an instant ahead by that moment. sql/clock.py has the limit too.
CREATE OR REPLACE FUNCTION scheduler.is_within_lead(instant timestamptz, moment timestamptz)
RETURNS boolean LANGUAGE sql STABLE
RETURN instant > moment AND instant <= moment + interval '0.1 seconds';

-- A change waits for what was claimed ahead, so that none takes effect before an occurrence and yet
-- misses it.
CREATE OR REPLACE FUNCTION scheduler.outwait(claimed_for timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF scheduler.is_within_lead(claimed_for, clock_timestamp()) THEN
        PERFORM pg_sleep_until(claimed_for);
    END IF;
END $$;

-- For a change of many jobs, whose lock keeps further claims out. Only whole seconds are claimed ahead.
CREATE OR REPLACE FUNCTION scheduler.outwait_all() RETURNS void LANGUAGE sql
RETURN scheduler.outwait(date_trunc('second', clock_timestamp()) + interval '1 second');

-- The job that a member or a manager names, or null if there is none that it may see.
CREATE OR REPLACE FUNCTION scheduler.find_job(job_name text, caller text, to_change boolean)
RETURNS scheduler.job LANGUAGE plpgsql AS $$
DECLARE
    meant CONSTANT text := scheduler.meant_name(job_name, caller);
    j scheduler.job;
BEGIN
    SELECT * INTO j FROM scheduler.job WHERE name = meant;
    IF NOT FOUND OR NOT scheduler.may_manage(caller, j.tenant_id) THEN
        RETURN NULL;
    END IF;
    -- Only now, so that nobody waits for, or holds, a job that is not theirs.
    IF to_change THEN
        SELECT * INTO j FROM scheduler.job
        WHERE name = meant AND tenant_id IS NOT DISTINCT FROM j.tenant_id FOR UPDATE;
        PERFORM scheduler.outwait(j.last_claimed + scheduler.start_offset(j.name, j.spread));
    END IF;
    RETURN j;
END $$;

CREATE OR REPLACE FUNCTION scheduler.existing_job(job_name text, caller text, to_change boolean)
RETURNS scheduler.job LANGUAGE plpgsql AS $$
DECLARE
    j CONSTANT scheduler.job := scheduler.find_job(job_name, caller, to_change);
BEGIN
    IF j.name IS NULL THEN
        RAISE undefined_object
        USING MESSAGE = format('no job named %L', scheduler.meant_name(job_name, caller));
    END IF;
    RETURN j;
END $$;

-- What put_job would make of each definition in a JSON array, in order: the stored version (0 if
-- none), the fields that differ, and the broken rules (null if none). What is unchanged breaks none.
-- A new schedule is not read: the caller does that with the daemon's code, and put_job does it again.
CREATE OR REPLACE FUNCTION scheduler.job_faults(
    definitions json, caller scheduler.caller DEFAULT current_user
)
RETURNS TABLE (version integer, changes text[], faults json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    wanted scheduler.job;
    old scheduler.job;
BEGIN
    FOR wanted IN SELECT * FROM json_populate_recordset(NULL::scheduler.job, definitions) LOOP
        wanted.name := scheduler.meant_name(wanted.name, caller);
        wanted.tenant_id := scheduler.tenant_named_in(wanted.name);
        wanted := scheduler.respelled(wanted);
        IF NOT scheduler.reaches(caller, 'read', wanted.tenant_id) THEN
            RETURN QUERY SELECT 0, '{}'::text[], json_build_array(json_build_object(
                'field', 'name', 'problem', scheduler.outside_grants(caller), 'remedy', ''));
            CONTINUE;
        END IF;
        SELECT * INTO old FROM scheduler.job j
        WHERE j.name = wanted.name AND j.tenant_id IS NOT DISTINCT FROM wanted.tenant_id;
        version := coalesce(old.version, 0);
        changes := scheduler.changed_fields(old, wanted);
        faults := NULL;
        IF changes <> '{}' THEN
            SELECT json_agg(rule) INTO faults
            FROM scheduler.broken_rules(wanted, read_schedule => NOT changes && '{schedule,timezone}') rule;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Returns its version, or null if another transaction has just taken the name.
CREATE OR REPLACE FUNCTION scheduler.create_job(wanted scheduler.job) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    recent_firings CONSTANT integer := 100;
BEGIN
    -- A name that was removed goes on counting its versions, and repeats no occurrence.
    wanted.version := 1 + coalesce((SELECT v.version FROM scheduler.job_version v
                                    WHERE v.name = wanted.name ORDER BY v.version DESC LIMIT 1), 0);
    wanted.active := coalesce(wanted.active, true);
    IF wanted.tenant_id IS NOT NULL THEN
        PERFORM scheduler.count_new_job(wanted.tenant_id);
    END IF;
    IF NOT scheduler.insert_job(wanted) THEN
        RETURN NULL;
    END IF;
    IF scheduler.is_alert(wanted.schedule) THEN
        PERFORM scheduler.queue_standing_trouble(wanted, old_schedule => NULL);
    ELSIF wanted.version > 1 THEN
        UPDATE scheduler.job j SET last_claimed = (
            SELECT max(scheduled_for) FROM (
                SELECT f.scheduled_for FROM scheduler.all_firings f
                WHERE f.job_name BETWEEN wanted.name AND wanted.name AND NOT f.manual
                ORDER BY f.job_name DESC, f.id DESC LIMIT recent_firings) AS recent)
        WHERE j.name = wanted.name;
    END IF;
    PERFORM scheduler.keep_version(wanted, false);
    RETURN wanted.version;
END $$;

-- The caller has locked the old row. Returns the new version.
CREATE OR REPLACE FUNCTION scheduler.change_job(old scheduler.job, wanted scheduler.job) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    changes CONSTANT text[] := scheduler.changed_fields(old, wanted);
BEGIN
    IF changes = '{}' THEN
        RETURN old.version;
    END IF;
    wanted.version := old.version + 1;
    wanted.active := coalesce(wanted.active, old.active);
    PERFORM scheduler.update_job(wanted, rescheduled => changes && '{schedule,timezone,active}');
    IF scheduler.is_alert(old.schedule) AND NOT scheduler.is_alert(wanted.schedule) THEN
        PERFORM scheduler.drop_changes(old.name);
    ELSIF scheduler.is_alert(wanted.schedule) AND 'schedule' = ANY (changes) THEN
        PERFORM scheduler.queue_standing_trouble(wanted, old.schedule);
    END IF;
    PERFORM scheduler.keep_version(wanted, false);
    RETURN wanted.version;
END $$;

-- Refuses a write that expected another version. A job that does not exist is at version 0.
CREATE OR REPLACE FUNCTION scheduler.refuse_version(name text, stored integer, expected integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING MESSAGE = CASE
        WHEN expected = 0 THEN format('a job named %L already exists', name)
        WHEN stored IS NULL THEN format('no job named %L', name)
        ELSE format('job %L is at version %s, not %s', name, stored, expected) END;
END $$;

-- put_job, for a definition that is a row. Only its name and its fields are read.
CREATE OR REPLACE FUNCTION scheduler.define_job(
    wanted scheduler.job, if_version integer, may_have_passed boolean, caller text
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    only_at timestamptz;
    faults text;
    faulty_field text;
    old scheduler.job;
    new_version integer;
BEGIN
    wanted.name := scheduler.meant_name(wanted.name, caller);
    wanted.tenant_id := scheduler.tenant_for_job(wanted.name, caller);
    wanted := scheduler.respelled(wanted);
    SELECT string_agg(concat_ws('; ', field || ': ' || problem, nullif(remedy, '')), '; '), min(field)
    INTO faults, faulty_field FROM scheduler.broken_rules(wanted, read_schedule => true);
    IF faults IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = faults, COLUMN = faulty_field;
    END IF;
    IF wanted.concurrency_group IS NOT NULL THEN
        PERFORM scheduler.ensure_group(
            scheduler.full_group(wanted.name, wanted.tenant_id, wanted.concurrency_group), wanted.tenant_id);
    END IF;
    only_at := scheduler.only_occurrence(wanted.schedule, wanted.timezone);
    WHILE new_version IS NULL LOOP
        SELECT * INTO old FROM scheduler.job j WHERE j.name = wanted.name FOR UPDATE;
        PERFORM scheduler.outwait(old.last_claimed + scheduler.start_offset(old.name, old.spread));
        -- Only a transaction too old to see the tenant can have made such a job.
        IF old.name IS NOT NULL AND old.tenant_id IS DISTINCT FROM wanted.tenant_id THEN
            RAISE object_not_in_prerequisite_state USING HINT = 'have a manager remove it',
                MESSAGE = format('job %L was made before its tenant', wanted.name);
        END IF;
        IF if_version <> coalesce(old.version, 0) THEN
            PERFORM scheduler.refuse_version(wanted.name, old.version, if_version);
        END IF;
        -- A job that exists must not lose its occurrence to a slip, whatever the caller allows.
        IF only_at <= clock_timestamp() AND NOT (may_have_passed AND old.version IS NULL)
           AND scheduler.changed_fields(old, wanted) && '{schedule,timezone}' THEN
            RAISE invalid_parameter_value USING COLUMN = 'schedule',
                MESSAGE = 'schedule: that instant is in the past; name one to come';
        END IF;
        IF old.version IS NULL THEN
            new_version := scheduler.create_job(wanted);
        ELSE
            new_version := scheduler.change_job(old, wanted);
        END IF;
    END LOOP;
    IF may_have_passed AND old.version IS NULL AND only_at <= clock_timestamp() THEN
        -- As if it had been claimed, so that no resume or thaw takes it for one that was missed.
        UPDATE scheduler.job j SET pending = false, last_claimed = greatest(j.last_claimed, only_at)
        WHERE j.name = wanted.name;
    END IF;
    RETURN new_version;
END $$;

-- Creates or replaces a job and returns its version. if_version => 0 means "must not exist".
-- A new field's argument goes just before "caller", so that calls by position keep their meaning.
CREATE OR REPLACE FUNCTION scheduler.put_job(
    name text, schedule text, action text, payload jsonb DEFAULT '{}', timezone text DEFAULT 'UTC',
    active boolean DEFAULT NULL, timeout interval DEFAULT NULL, overlap boolean DEFAULT false,
    grace interval DEFAULT '1 hour', description text DEFAULT NULL, if_version integer DEFAULT NULL,
    may_have_passed boolean DEFAULT false, concurrency_group text DEFAULT NULL,
    spread interval DEFAULT NULL, remove_when_done boolean DEFAULT false,
    caller scheduler.caller DEFAULT current_user
) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    wanted scheduler.job;
BEGIN
    wanted.name := name;
    wanted.schedule := schedule;
    wanted.action := action;
    wanted.payload := payload;
    wanted.timezone := timezone;
    wanted.active := active;
    wanted.timeout := timeout;
    wanted.overlap := overlap IS TRUE;
    wanted.grace := grace;
    wanted.description := description;
    wanted.concurrency_group := concurrency_group;
    wanted.spread := spread;
    wanted.remove_when_done := remove_when_done IS TRUE;
    RETURN scheduler.define_job(wanted, if_version, may_have_passed IS TRUE, caller);
END $$;

CREATE OR REPLACE FUNCTION scheduler.set_active(job_name text, wanted boolean, caller text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old CONSTANT scheduler.job := scheduler.existing_job(job_name, caller, to_change => true);
    j scheduler.job := old;
BEGIN
    j.active := wanted;
    -- Not through define_job(): a job that breaks a rule must still be easy to pause.
    PERFORM scheduler.change_job(old, j);
END $$;

CREATE OR REPLACE FUNCTION scheduler.pause(name text, caller scheduler.caller DEFAULT current_user)
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS 'SELECT scheduler.set_active(name, false, caller)';

CREATE OR REPLACE FUNCTION scheduler.resume(name text, caller scheduler.caller DEFAULT current_user)
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS 'SELECT scheduler.set_active(name, true, caller)';

-- Returns whether there was such a job.
CREATE OR REPLACE FUNCTION scheduler.remove_job(
    name text, if_version integer DEFAULT NULL, if_exists boolean DEFAULT false,
    caller scheduler.caller DEFAULT current_user
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    old scheduler.job;
BEGIN
    IF if_exists AND (scheduler.find_job(name, caller, to_change => true)).name IS NULL THEN
        RETURN false;
    END IF;
    old := scheduler.existing_job(name, caller, to_change => true);
    IF if_version <> old.version THEN
        PERFORM scheduler.refuse_version(old.name, old.version, if_version);
    END IF;
    PERFORM scheduler.withdraw_requests(old, 'the job was removed');
    IF scheduler.is_alert(old.schedule) THEN
        PERFORM scheduler.drop_changes(old.name);
    END IF;
    DELETE FROM scheduler.job j WHERE j.name = old.name;
    old.version := old.version + 1;
    PERFORM scheduler.keep_version(old, true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION scheduler.schedule(
    name text, schedule text, statement text, caller scheduler.caller DEFAULT current_user
) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    old scheduler.job;
BEGIN
    IF statement IS NULL OR statement !~ '[^[:space:]]' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'statement: must not be empty';
    END IF;
    old := scheduler.find_job(name, caller, to_change => true);
    IF old.action IS DISTINCT FROM 'execute_sql' THEN
        RETURN scheduler.put_job(name, schedule, 'execute_sql',
                                 jsonb_build_object('statement', statement), caller => caller);
    END IF;
    -- What this call has no argument for is kept: a new statement must not move to another database.
    old.schedule := schedule;
    old.payload := old.payload || jsonb_build_object('statement', statement);
    RETURN scheduler.define_job(old, if_version => NULL, may_have_passed => false, caller => caller);
END $$;

CREATE OR REPLACE FUNCTION scheduler.unschedule(name text, caller scheduler.caller DEFAULT current_user)
RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT scheduler.remove_job(name, if_exists => false, caller => caller)';
