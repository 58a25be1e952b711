-- Granting and revoking, which only the owner may do. 90_access.sql has the levels.

-- The role's id, if the arguments of a grant make sense. Its rows are brought up to date first:
-- after a rename, a restore or a DROP ROLE, some with its name or its id may be another's.
CREATE OR REPLACE FUNCTION scheduler.grantee(role_name text, level text, tenant text, queue text)
RETURNS oid LANGUAGE plpgsql AS $$
DECLARE
    found_id CONSTANT oid := (SELECT oid FROM pg_roles WHERE rolname = role_name);
    fault CONSTANT text := CASE
        WHEN (level IN ('read', 'manage', 'queue')) IS NOT TRUE THEN 'level: use read, manage or queue'
        WHEN tenant IS NOT NULL AND level = 'queue' THEN 'tenant: goes with the level read or manage'
        WHEN queue IS NOT NULL AND level <> 'queue' THEN 'queue: goes with the level queue' END;
BEGIN
    IF fault IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = fault;
    ELSIF found_id IS NULL THEN
        -- Also refuses "public", which GRANT would take for everybody.
        RAISE undefined_object USING MESSAGE = format('no role named %L', role_name);
    END IF;
    -- Two changes of one privilege at once would fail.
    LOCK scheduler.scoped_grant IN SHARE ROW EXCLUSIVE MODE;
    IF EXISTS (SELECT g.id, g.role_id, g.role_name FROM scheduler.scoped_grant g
               WHERE g.role_name = grantee.role_name::name OR g.role_id = found_id
               EXCEPT
               SELECT s.id, s.role_id, s.role_name FROM scheduler.scoped_grants s WHERE s.role_id = found_id)
    THEN
        PERFORM scheduler.settle_grants();
    END IF;
    RETURN found_id;
END $$;

-- Writes down whom each row speaks for, and drops those that speak for nobody.
CREATE OR REPLACE FUNCTION scheduler.settle_grants() RETURNS void LANGUAGE sql AS $$
    WITH settled AS MATERIALIZED (
        SELECT id, role_id, role_name FROM scheduler.scoped_grants
    ), dropped AS (
        DELETE FROM scheduler.scoped_grant WHERE id NOT IN (SELECT id FROM settled)
    )
    UPDATE scheduler.scoped_grant g SET role_id = s.role_id, role_name = s.role_name
    FROM settled s WHERE s.id = g.id AND (s.role_id, s.role_name) <> (g.role_id, g.role_name)
$$;

-- The levels that a role has in its own name.
CREATE OR REPLACE FUNCTION scheduler.levels_of(grantee oid) RETURNS text[] LANGUAGE sql
RETURN ARRAY(SELECT level FROM scheduler.marked_roles WHERE role_id = grantee AND level <> 'member'
             UNION
             SELECT 'scoped ' || level FROM scheduler.scoped_grants WHERE role_id = grantee);

-- Revokes what these levels open, except what the role's other levels open too.
CREATE OR REPLACE FUNCTION scheduler.close_levels(grantee oid, levels text[], kept text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    privilege text;
BEGIN
    DELETE FROM scheduler.access_grant WHERE role_id = grantee AND level <> ALL (kept);
    -- REVOKE would take from the owner what it had before any grant, and stop the daemons.
    IF grantee = (SELECT relowner FROM pg_class WHERE oid = 'scheduler.job'::regclass) THEN
        RETURN;
    END IF;
    FOR privilege IN
        SELECT scheduler.privileges_of(levels) EXCEPT SELECT scheduler.privileges_of(kept)
        UNION ALL
        (SELECT format('USAGE ON SCHEMA %I', scheduler.level_schema(l)) FROM unnest(levels) l
         EXCEPT SELECT format('USAGE ON SCHEMA %I', scheduler.level_schema(l)) FROM unnest(kept) l)
    LOOP
        EXECUTE format('REVOKE %s FROM %s CASCADE', privilege, grantee::regrole);
    END LOOP;
END $$;

-- A restore without privileges leaves every function open to whoever may use its schema.
CREATE OR REPLACE FUNCTION scheduler.close_to_public() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT p.oid FROM pg_proc p
        WHERE p.pronamespace IN ('scheduler'::regnamespace, 'scheduler_mq'::regnamespace, to_regnamespace('cron'))
          AND p.proacl IS NULL
          AND p.oid IN (SELECT to_regprocedure(signature) FROM scheduler.api_object
                        WHERE kind = 'ROUTINE' AND (signature NOT LIKE 'cron.%' OR scheduler.has_cron_schema()))
    LOOP
        EXECUTE format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', routine);
    END LOOP;
    IF has_type_privilege('public', 'scheduler.caller', 'USAGE') THEN
        REVOKE USAGE ON DOMAIN scheduler.caller FROM PUBLIC;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION scheduler.grant_access(
    role_name text, level text, tenant text DEFAULT NULL, queue text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    levels text[] := CASE level WHEN 'manage' THEN ARRAY['read', 'manage'] ELSE ARRAY[level] END;
    grantee oid;
    scope uuid;
    held text[];
    kept text[];
    privilege text;
BEGIN
    PERFORM scheduler.close_to_public();
    grantee := scheduler.grantee(role_name, level, tenant, queue);
    IF tenant IS NOT NULL THEN
        scope := scheduler.existing_tenant(tenant);
    ELSIF queue IS NOT NULL AND NOT EXISTS (SELECT FROM scheduler_mq.queue q WHERE q.name = grant_access.queue) THEN
        PERFORM scheduler_mq.no_such_queue(queue);
    END IF;

    -- A level that lost its schema's USAGE must not return with the USAGE that another level needs.
    held := scheduler.levels_of(grantee)
            || ARRAY(SELECT g.level FROM scheduler.access_grant g WHERE g.role_id = grantee);
    kept := ARRAY(SELECT l FROM unnest(held) l
                  WHERE has_schema_privilege(grantee, scheduler.level_schema(l), 'USAGE'));
    IF held <> kept THEN
        DELETE FROM scheduler.scoped_grant g WHERE g.role_id = grantee AND 'scoped ' || g.level <> ALL (kept);
        PERFORM scheduler.close_levels(grantee, held, kept);
    END IF;

    IF coalesce(tenant, queue) IS NOT NULL THEN
        INSERT INTO scheduler.scoped_grant (role_id, role_name, level, tenant_id, queue)
        SELECT grantee, grant_access.role_name, l, scope, grant_access.queue FROM unnest(levels) l
        WHERE NOT EXISTS (SELECT FROM scheduler.scoped_grant g
                          WHERE g.role_id = grantee AND g.level = l
                            AND (g.tenant_id = scope OR g.queue = grant_access.queue));
        levels := ARRAY(SELECT 'scoped ' || l FROM unnest(levels) l);
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', scheduler.level_schema(level), role_name);
    FOR privilege IN SELECT scheduler.privileges_of(levels) LOOP
        EXECUTE format('GRANT %s TO %I', privilege, role_name);
    END LOOP;
    INSERT INTO scheduler.access_grant (role_id, role_name, level)
    SELECT grantee, grant_access.role_name, unnest(levels)
    ON CONFLICT DO NOTHING;
    PERFORM scheduler.raise_barriers();
END $$;

-- Undoes a grant, and returns whether there was one. "read" and "manage" go together.
CREATE OR REPLACE FUNCTION scheduler.revoke_access(
    role_name text, level text, tenant text DEFAULT NULL, queue text DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee CONSTANT oid := scheduler.grantee(role_name, level, tenant, queue);
    scope CONSTANT uuid := CASE WHEN tenant IS NOT NULL THEN scheduler.existing_tenant(tenant) END;
    levels CONSTANT text[] := CASE level WHEN 'queue' THEN ARRAY[level] ELSE ARRAY['read', 'manage'] END;
    held CONSTANT text[] := scheduler.levels_of(grantee);
    kept text[];
BEGIN
    IF coalesce(tenant, queue) IS NULL THEN
        IF level <> ALL (held) THEN
            RETURN false;
        END IF;
        kept := ARRAY(SELECT unnest(held) EXCEPT SELECT unnest(levels));
    ELSE
        IF NOT EXISTS (SELECT FROM scheduler.scoped_grant g
                       WHERE g.role_id = grantee AND g.level = revoke_access.level
                         AND (g.tenant_id = scope OR g.queue = revoke_access.queue)) THEN
            RETURN false;
        END IF;
        DELETE FROM scheduler.scoped_grant g
        WHERE g.role_id = grantee AND (g.tenant_id = scope OR g.queue = revoke_access.queue);
        kept := scheduler.levels_of(grantee);
    END IF;
    PERFORM scheduler.close_levels(grantee, held, kept);
    RETURN true;
END $$;
