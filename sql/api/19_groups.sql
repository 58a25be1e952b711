-- Groups whose firings take turns, and the offset that spreads jobs out. 52_places.sql keeps the limits.

-- A group's name in the view "groups". A tenant's job has a group of its tenant.
CREATE OR REPLACE FUNCTION scheduler.full_group(job_name text, tenant_id uuid, concurrency_group text)
RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN tenant_id IS NULL THEN concurrency_group
            ELSE split_part(job_name, '/', 1) || '/' || concurrency_group END;

CREATE OR REPLACE FUNCTION scheduler.group_line(full_group text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN E'\tgroup ' || full_group;

-- The lines of the limits that a job's firings count towards. Null for none.
CREATE OR REPLACE FUNCTION scheduler.places_needed(
    name text, tenant_id uuid, concurrency_group text, blocking boolean
) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN CASE WHEN tenant_id IS NOT NULL AND blocking
            THEN ARRAY[scheduler.tenant_line(split_part(name, '/', 1))] END
    || CASE WHEN concurrency_group IS NOT NULL
            THEN ARRAY[scheduler.group_line(scheduler.full_group(name, tenant_id, concurrency_group))] END;

-- Where a job waits for its time. Those that need places are kept apart, so that no others are held
-- up while a crowd of them is sorted.
CREATE OR REPLACE FUNCTION scheduler.home_line(needs_places boolean, pace text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN CASE WHEN needs_places THEN E'\tlimited' ELSE '' END || pace;

-- A group exists once a job names it.
CREATE OR REPLACE FUNCTION scheduler.ensure_group(full_group text, of_tenant uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Looking first saves waiting for a put_group() that has yet to commit.
    IF NOT EXISTS (SELECT FROM scheduler.capacity WHERE line = scheduler.group_line(full_group)) THEN
        INSERT INTO scheduler.capacity (line, max_running, tenant_id, group_name)
        VALUES (scheduler.group_line(full_group), 1, of_tenant, full_group) ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION scheduler.is_group_name(name text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN scheduler.is_name(name) AND strpos(name, '/') = 0;
END $$;

CREATE OR REPLACE FUNCTION scheduler.put_group(
    name text, max_running integer, caller scheduler.caller DEFAULT current_user
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    meant CONSTANT text := scheduler.meant_name(name, caller);
    of_tenant CONSTANT uuid := scheduler.tenant_for_job(meant, caller);
    short CONSTANT text := CASE WHEN of_tenant IS NULL THEN meant
                                ELSE substr(meant, strpos(meant, '/') + 1) END;
BEGIN
    IF NOT scheduler.is_group_name(short) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'name: use 1 to 200 characters, none of them '
            'a slash or a control character; or TENANT/NAME for the group of a tenant that exists';
    ELSIF (max_running >= 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'max_running: must be 1 or more';
    END IF;
    PERFORM scheduler.ensure_group(meant, of_tenant);
    UPDATE scheduler.capacity c SET max_running = put_group.max_running
    WHERE c.line = scheduler.group_line(meant) AND c.max_running <> put_group.max_running;
    IF FOUND THEN
        PERFORM scheduler.outwait_all();
    END IF;
    NOTIFY scheduler;
END $$;

-- How long after each occurrence a job starts. Whole seconds, so that many jobs share a claim.
CREATE OR REPLACE FUNCTION scheduler.start_offset(name text, spread interval) RETURNS interval
LANGUAGE sql STABLE
RETURN CASE WHEN spread IS NULL THEN interval '0' ELSE make_interval(secs =>
    ('x' || left(encode(sha256(convert_to(name, getdatabaseencoding())), 'hex'), 15))::bit(60)::bigint
    % greatest(1, ceil(extract(epoch FROM spread)))::bigint) END;
