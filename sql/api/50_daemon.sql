-- What only daemons use, and the triggers that their writes set off.

-- Whether scheduled occurrences may be claimed; if so, freeze() waits for this transaction.
CREATE OR REPLACE FUNCTION scheduler.may_claim() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    LOCK scheduler.installation IN ROW SHARE MODE NOWAIT;
    RETURN (SELECT frozen_at IS NULL FROM scheduler.installation) AND scheduler.copy_id() IS NULL;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Whether tenants' occurrences may be claimed ahead; if so, put_tenant() waits for this transaction.
-- While a change is uncommitted they are claimed at their instant, by the rules that then hold.
CREATE OR REPLACE FUNCTION scheduler.tenants_are_steady() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    LOCK scheduler.former_allow IN SHARE MODE NOWAIT;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Up to when this transaction claims: the coming whole second, if that is within `lead` seconds.
CREATE OR REPLACE FUNCTION scheduler.claiming_for(lead float8) RETURNS timestamptz LANGUAGE sql STABLE
RETURN greatest(now(), date_trunc('second', now() + make_interval(secs => lead)));

-- A receiver's signing key, made on first need. For the owner alone.
CREATE OR REPLACE FUNCTION scheduler.key_for(receiver_name text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM scheduler.receiver_key WHERE receiver = receiver_name) THEN
        INSERT INTO scheduler.receiver_key (receiver, key)
        VALUES (receiver_name, scheduler.new_key())
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN (SELECT key FROM scheduler.receiver_key WHERE receiver = receiver_name);
END $$;

-- Closes a silent daemon's records, and returns them. A null in the list stands for no tenant.
CREATE OR REPLACE FUNCTION scheduler.close_firings_of(daemon_id text, but_of_tenants text[])
RETURNS TABLE (id bigint, job_name text, action text) LANGUAGE sql AS $$
    WITH orphan AS (
        DELETE FROM scheduler.running
        WHERE daemon = daemon_id AND array_position(but_of_tenants,
            CASE WHEN tenant_id IS NOT NULL THEN split_part(job_name, '/', 1) END) IS NULL
        RETURNING *)
    INSERT INTO scheduler.finished (id, scheduled_for, due_since, due_at, started_at, ended_at,
                                    job_version, manual, job_name, tenant_id, action, daemon, status, error, detail)
    SELECT scheduler.announce(id), scheduled_for, due_since, due_at, started_at, now(), job_version,
           manual, job_name, tenant_id, action, daemon, 'unknown',
           format('its daemon %s went silent', daemon), detail
    FROM orphan
    RETURNING id, job_name, action
$$;

-- However a daemon's row goes, no record is left running without it.
CREATE OR REPLACE FUNCTION scheduler.close_orphans() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM scheduler.close_firings_of(old.id, but_of_tenants => '{}');
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER close_orphans AFTER DELETE ON scheduler.daemon
    FOR EACH ROW EXECUTE FUNCTION scheduler.close_orphans();

-- A manual firing has its id from its request, and the job may have been claimed since.
CREATE OR REPLACE FUNCTION scheduler.lower_running_from() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Looking first spares the table's guard, which even an UPDATE of no row sets off.
    IF (SELECT running_from > new.id FROM scheduler.job WHERE name = new.job_name) THEN
        UPDATE scheduler.job SET running_from = new.id WHERE name = new.job_name;
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER lower_running_from AFTER INSERT ON scheduler.running
    FOR EACH ROW WHEN (new.manual) EXECUTE FUNCTION scheduler.lower_running_from();

-- A batch of outcomes, from one JSON array per column. Starts and ends are in microseconds.
CREATE OR REPLACE FUNCTION scheduler.outcome_rows(
    ids json, job_names json, starts json, ends json, statuses json, errors json, details json
) RETURNS TABLE (id bigint, job_name text, started_at timestamptz, ended_at timestamptz,
                 status text, error text, detail text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT o.id::bigint, o.job_name, to_timestamp(o.started::bigint / 1e6::float8),
           to_timestamp(o.ended::bigint / 1e6::float8), o.status, o.error, o.detail
    FROM ROWS FROM (json_array_elements_text(ids), json_array_elements_text(job_names),
                    json_array_elements_text(starts), json_array_elements_text(ends),
                    json_array_elements_text(statuses), json_array_elements_text(errors),
                    json_array_elements_text(details))
         AS o(id, job_name, started, ended, status, error, detail)
$$;
