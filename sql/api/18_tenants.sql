-- Making and removing tenants, which only the owner may do, and what ties a job to its tenant.
-- A tenant's names are those from 'NAME/' up to 'NAME0', since '0' follows '/'.

-- The line in which a tenant's firings wait for a place. The tab keeps it apart from handlers' lines.
CREATE OR REPLACE FUNCTION scheduler.tenant_line(tenant_name text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN E'\ttenant ' || tenant_name;

CREATE OR REPLACE FUNCTION scheduler.existing_tenant(tenant_name text) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_id CONSTANT uuid := (SELECT id FROM scheduler.tenant WHERE name = tenant_name);
BEGIN
    IF found_id IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('no tenant named %L', tenant_name);
    END IF;
    RETURN found_id;
END $$;

CREATE OR REPLACE FUNCTION scheduler.create_tenant(tenant_name text, allow jsonb, max_jobs integer)
RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    first_name CONSTANT text := tenant_name || '/';
    past_last CONSTANT text := tenant_name || '0';
    in_the_way text;
    new_id uuid;
BEGIN
    SELECT min(name) INTO in_the_way FROM scheduler.job WHERE name >= first_name AND name < past_last;
    IF in_the_way IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('job %L is outside the tenant and has its prefix', in_the_way),
            HINT = 'remove the jobs with that prefix, make the tenant, and define them again';
    END IF;
    SELECT min(job_name) INTO in_the_way FROM scheduler.running
    WHERE job_name >= first_name AND job_name < past_last;
    IF in_the_way IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('a firing of the removed job %L is still running', in_the_way),
            HINT = 'wait for it, or cancel it';
    END IF;
    DELETE FROM scheduler.trouble WHERE job_name >= first_name AND job_name < past_last;
    INSERT INTO scheduler.tenant (name, allow, max_jobs) VALUES (tenant_name, allow, max_jobs)
    RETURNING id INTO new_id;
    INSERT INTO scheduler.tenant_size (tenant_id, step, jobs) VALUES (new_id, 0, 0);
    RETURN new_id;
END $$;

-- Creates or replaces a tenant, and returns whether it is new.
CREATE OR REPLACE FUNCTION scheduler.put_tenant(
    name text, allow jsonb, max_jobs integer DEFAULT 10000, max_running integer DEFAULT 8
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    largest_allow CONSTANT integer := 64 * 1024;
    fault CONSTANT text := CASE
        WHEN (name COLLATE "C" ~ '^[a-z0-9][a-z0-9_-]{0,62}$') IS NOT TRUE
        THEN 'name: use 1 to 63 of a-z, 0-9, _ and -, starting with a letter or a digit'
        WHEN jsonb_typeof(allow) IS DISTINCT FROM 'object' OR allow @? 'strict $.* ? (@.type() != "object")'
        THEN 'allow: must be a JSON object, with an object for each action type'
        WHEN octet_length(allow::text) > largest_allow THEN 'allow: larger than 64 KiB'
        WHEN allow @? 'strict $.**{50}' THEN 'allow: nested deeper than 50 levels'
        WHEN (max_jobs >= 0) IS NOT TRUE THEN 'max_jobs: must be 0 or more'
        WHEN (max_running >= 1) IS NOT TRUE THEN 'max_running: must be 1 or more' END;
    stored_id uuid;
    is_new boolean;
BEGIN
    IF fault IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = fault;
    END IF;
    IF NOT EXISTS (SELECT FROM scheduler.tenant t WHERE t.name = put_tenant.name) THEN
        LOCK scheduler.tenant IN SHARE ROW EXCLUSIVE MODE;  -- see tenant_for_job()
    ELSE
        LOCK scheduler.former_allow IN ROW EXCLUSIVE MODE;  -- see tenants_are_steady()
        PERFORM scheduler.outwait_all();
    END IF;
    INSERT INTO scheduler.former_allow (tenant_id, allow)
    SELECT t.id, t.allow FROM scheduler.tenant t
    WHERE t.name = put_tenant.name AND t.allow <> put_tenant.allow FOR NO KEY UPDATE;
    UPDATE scheduler.tenant t SET allow = put_tenant.allow, max_jobs = put_tenant.max_jobs
    WHERE t.name = put_tenant.name RETURNING t.id INTO stored_id;
    is_new := NOT FOUND;
    IF is_new THEN
        stored_id := scheduler.create_tenant(name, allow, max_jobs);
    END IF;
    INSERT INTO scheduler.capacity (line, max_running, tenant_id)
    VALUES (scheduler.tenant_line(name), max_running, stored_id)
    ON CONFLICT (line) DO UPDATE SET max_running = excluded.max_running;
    NOTIFY scheduler;
    RETURN is_new;
END $$;

-- Takes its members' grants and its key along. Its firings and versions stay, for readers of all.
CREATE OR REPLACE FUNCTION scheduler.remove_tenant(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone CONSTANT uuid := scheduler.existing_tenant(name);
    jobs bigint;
BEGIN
    PERFORM FROM scheduler.tenant t WHERE t.id = gone FOR UPDATE;  -- see tenant_for_job()
    jobs := scheduler.jobs_of_tenant(name);
    IF jobs > 0 THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('tenant %L still has jobs: %s', name, jobs), HINT = 'remove them first';
    END IF;
    PERFORM scheduler.revoke_access(member.role_name, 'read', tenant => name)
    FROM unnest(ARRAY(SELECT DISTINCT role_name FROM scheduler.scoped_grants WHERE tenant_id = gone))
         AS member (role_name);
    DELETE FROM scheduler.scoped_grant WHERE tenant_id = gone;
    DELETE FROM scheduler.capacity WHERE tenant_id = gone;
    DELETE FROM scheduler.tenant_key WHERE tenant_id = gone;
    DELETE FROM scheduler.tenant_size WHERE tenant_id = gone;
    INSERT INTO scheduler.former_allow (tenant_id, allow) SELECT id, allow FROM scheduler.tenant WHERE id = gone;
    DELETE FROM scheduler.tenant WHERE id = gone;
END $$;

CREATE OR REPLACE FUNCTION scheduler.jobs_of_tenant(tenant_name text) RETURNS bigint LANGUAGE sql
RETURN (SELECT count(*) FROM scheduler.job
        WHERE name >= tenant_name || '/' AND name < tenant_name || '0');

-- The tenant that a job of this name belongs to, if any.
CREATE OR REPLACE FUNCTION scheduler.tenant_named_in(job_name text) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF strpos(job_name, '/') > 0 THEN
        RETURN (SELECT id FROM scheduler.tenant WHERE name = split_part(job_name, '/', 1));
    END IF;
    RETURN NULL;
END $$;

-- Why a member may not define a job or a group. It says the same whatever exists.
CREATE OR REPLACE FUNCTION scheduler.outside_grants(caller text) RETURNS text LANGUAGE sql STABLE
RETURN format('role %s may use only names like TENANT/NAME, in a tenant that it manages', caller);

-- As tenant_named_in(), for a job that is about to be stored. Until the transaction ends, that
-- tenant is not removed, or none of that name is made.
CREATE OR REPLACE FUNCTION scheduler.tenant_for_job(job_name text, caller text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    tenant_id uuid;
BEGIN
    LOOP
        IF strpos(job_name, '/') > 0 AND NOT scheduler.is_confined(caller, 'manage') THEN
            LOCK scheduler.tenant IN ROW EXCLUSIVE MODE;
        END IF;
        tenant_id := scheduler.tenant_named_in(job_name);
        IF NOT scheduler.reaches(caller, 'manage', tenant_id) THEN
            RAISE insufficient_privilege USING MESSAGE = 'name: ' || scheduler.outside_grants(caller);
        END IF;
        EXIT WHEN tenant_id IS NULL;
        PERFORM FROM scheduler.tenant t WHERE t.id = tenant_id FOR KEY SHARE;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN tenant_id;
END $$;

-- Keeps max_jobs. Counting the jobs each time, or updating one counter again and again, would take
-- a large apply quadratic time. So each new job replaces the row of an estimate that removals leave
-- alone, and the jobs are counted only when that reaches the limit.
CREATE OR REPLACE FUNCTION scheduler.count_new_job(of_tenant uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    t CONSTANT scheduler.tenant := (SELECT tenant FROM scheduler.tenant WHERE id = of_tenant);
    latest scheduler.tenant_size;
BEGIN
    PERFORM FROM scheduler.tenant_size WHERE tenant_id = t.id AND step = 0 FOR UPDATE;
    SELECT * INTO latest FROM scheduler.tenant_size WHERE tenant_id = t.id ORDER BY step DESC LIMIT 1;
    IF latest.jobs >= t.max_jobs THEN
        latest.jobs := scheduler.jobs_of_tenant(t.name);
    END IF;
    IF latest.jobs >= t.max_jobs THEN
        RAISE invalid_parameter_value USING COLUMN = 'max_jobs',
            MESSAGE = format('tenant %L has reached its max_jobs of %s', t.name, t.max_jobs),
            HINT = 'remove a job, or have the schema''s owner raise the limit';
    END IF;
    DELETE FROM scheduler.tenant_size WHERE tenant_id = t.id AND step = latest.step AND step > 0;
    INSERT INTO scheduler.tenant_size (tenant_id, step, jobs)
    VALUES (t.id, latest.step + 1, latest.jobs + 1);
END $$;

-- gen_random_uuid() is the server's one strong source that needs no extension: 244 bits.
CREATE OR REPLACE FUNCTION scheduler.new_key() RETURNS text LANGUAGE sql
RETURN replace(gen_random_uuid()::text || gen_random_uuid(), '-', '');

-- The key that a tenant signs its requests with, made on first need.
CREATE OR REPLACE FUNCTION scheduler.tenant_key_for(name text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO scheduler.tenant_key (tenant_id, key)
    VALUES (scheduler.existing_tenant(name), scheduler.new_key()) ON CONFLICT DO NOTHING;
    SELECT key FROM scheduler.tenant_key WHERE tenant_id = scheduler.existing_tenant(name);
$$;

CREATE OR REPLACE FUNCTION scheduler.set_tenant_key(name text, key text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO scheduler.tenant_key (tenant_id, key) VALUES (scheduler.existing_tenant(name), key)
    ON CONFLICT (tenant_id) DO UPDATE SET key = excluded.key;
$$;
