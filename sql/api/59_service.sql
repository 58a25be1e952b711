-- What a daemon does for the requests that reach it over NATS. For the owner alone: the daemon has
-- found out from each token which tenant asks.

-- False if the token has been used before.
CREATE OR REPLACE FUNCTION scheduler.use_token(
    of_tenant uuid, jti_hash text, expires float8, was_carried_out boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO scheduler.used_token (tenant_id, jti_sha256, expires_at, carried_out)
    VALUES (of_tenant, decode(jti_hash, 'hex'), to_timestamp(expires), was_carried_out)
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Returns the id of the firing that it has asked for, if any.
CREATE OR REPLACE FUNCTION scheduler.change_for_tenant(
    of_tenant uuid, by_whom text, verb text, wanted scheduler.job, may_have_passed boolean,
    scheduled_for timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    -- Were the tenant removed meanwhile, a job of that name would have the daemon's own rights.
    PERFORM FROM scheduler.tenant
    WHERE id = of_tenant AND starts_with(wanted.name, name || '/') FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE invalid_authorization_specification;
    END IF;
    IF verb <> 'put' THEN  -- define_job() sees to this itself
        IF EXISTS (SELECT FROM scheduler.job WHERE name = wanted.name AND tenant_id IS DISTINCT FROM of_tenant) THEN
            RAISE undefined_object USING MESSAGE = format('no job named %L', wanted.name);
        END IF;
    END IF;
    by_whom := set_config('scheduler.acting_for', by_whom, true);  -- see actor()
    CASE verb
        WHEN 'put' THEN PERFORM scheduler.define_job(wanted, wanted.version, may_have_passed, current_user);
        WHEN 'remove' THEN PERFORM scheduler.remove_job(wanted.name, if_version => wanted.version);
        WHEN 'pause' THEN PERFORM scheduler.pause(wanted.name);
        WHEN 'resume' THEN PERFORM scheduler.resume(wanted.name);
        WHEN 'cancel' THEN PERFORM scheduler.cancel(wanted.name);
        WHEN 'fire' THEN RETURN scheduler.fire(wanted.name, scheduled_for);
    END CASE;
    RETURN NULL;
END $$;

-- Uses each request's token and makes its change, if it has one, and gives a row for each in order.
-- A refusal undoes only its own request. It waits for no lock, since it holds other tenants' jobs.
CREATE OR REPLACE FUNCTION scheduler.carry_out(requests json)
RETURNS TABLE (refusal text, problem text, remedy text, field text, firing_id bigint, job scheduler.job)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET lock_timeout = '1ms' AS $$
DECLARE
    -- Should the clock be put back, a token is good again.
    kept_longer CONSTANT interval := '5 minutes';
    r record;
BEGIN
    DELETE FROM scheduler.used_token WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM scheduler.used_token WHERE expires_at < now() - kept_longer
        ORDER BY expires_at LIMIT 2 * json_array_length(requests) FOR UPDATE SKIP LOCKED));
    FOR r IN
        SELECT * FROM json_to_recordset(requests) AS each_request (
            tenant_id uuid, jti_sha256 text, expires float8, by_whom text, refused boolean, verb text,
            wanted scheduler.job, may_have_passed boolean, scheduled_for float8)
    LOOP
        refusal := NULL; problem := NULL; remedy := NULL; field := NULL; firing_id := NULL; job := NULL;
        BEGIN
            IF NOT scheduler.use_token(r.tenant_id, r.jti_sha256, r.expires, NOT r.refused) THEN
                SELECT CASE WHEN t.carried_out THEN 'carried out before' ELSE 'refused before' END
                INTO refusal FROM scheduler.used_token t
                WHERE t.tenant_id = r.tenant_id AND t.jti_sha256 = decode(r.jti_sha256, 'hex');
            ELSIF r.verb IS NOT NULL THEN
                firing_id := scheduler.change_for_tenant(
                    r.tenant_id, r.by_whom, r.verb, r.wanted, r.may_have_passed,
                    to_timestamp(r.scheduled_for));
                IF r.verb = 'put' THEN
                    SELECT * INTO job FROM scheduler.job WHERE name = (r.wanted).name;
                END IF;
            END IF;
        EXCEPTION
            WHEN lock_not_available OR deadlock_detected THEN
                refusal := 'locked';
            WHEN data_exception OR undefined_object OR object_not_in_prerequisite_state
                 OR invalid_authorization_specification THEN
                GET STACKED DIAGNOSTICS refusal = RETURNED_SQLSTATE, problem = MESSAGE_TEXT,
                                        remedy = PG_EXCEPTION_HINT, field = COLUMN_NAME;
                IF starts_with(refusal, '22') THEN
                    refusal := '22000';
                END IF;
                -- Or else whoever has overheard the request could send it again when it would work.
                PERFORM scheduler.use_token(r.tenant_id, r.jti_sha256, r.expires, false);
        END;
        RETURN NEXT;
    END LOOP;
END $$;
