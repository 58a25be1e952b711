-- Who may do what. Nobody but the owner has anything until grant_access() says so.

-- What each level opens: SELECT on a view or table, EXECUTE on a function. Whoever is granted
-- "manage" is granted "read" with it. An upgrade passes a change on to those who have the level.
DELETE FROM scheduler.access_level;
INSERT INTO scheduler.access_level (level, opens) VALUES
    ('read', ARRAY[
        'scheduler.daemons',
        'scheduler.fire_requests',
        'scheduler.firings',
        'scheduler.job_faults',
        'scheduler.job_status',
        'scheduler.job_versions',
        'scheduler.jobs',
        'scheduler.overview',
        'scheduler.troubled_jobs',
        'scheduler.warned_jobs'
    ]),
    ('manage', ARRAY[
        'scheduler.cancel',
        'scheduler.fire',
        'scheduler.freeze',
        'scheduler.pause',
        'scheduler.put_job',
        'scheduler.remove_job',
        'scheduler.resume',
        'scheduler.schedule',
        'scheduler.thaw',
        'scheduler.unschedule'
    ]),
    ('queue', ARRAY[
        'scheduler_mq.ack',
        'scheduler_mq.create_queue',
        'scheduler_mq.queue_stats',
        'scheduler_mq.queues',
        'scheduler_mq.read',
        'scheduler_mq.scrape_metrics',
        'scheduler_mq.send'
    ]);

-- The schema whose USAGE a level needs. Revoking that is how users take the level back.
CREATE OR REPLACE FUNCTION scheduler.level_schema(level text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE level WHEN 'queue' THEN 'scheduler_mq' ELSE 'scheduler' END;

-- The privileges that open these views, tables and functions, each as GRANT and REVOKE write it.
CREATE OR REPLACE FUNCTION scheduler.privileges_on(names text[]) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT ON %s', to_regclass(name))
    FROM unnest(names) AS name WHERE to_regclass(name) IS NOT NULL
    UNION ALL
    SELECT format('EXECUTE ON ROUTINE %s', to_regprocedure(signature))
    FROM scheduler.api_object WHERE kind = 'ROUTINE' AND split_part(signature, '(', 1) = ANY (names)
$$;

CREATE OR REPLACE FUNCTION scheduler.grant_access(role_name text, level text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee CONSTANT oid := (SELECT oid FROM pg_roles WHERE rolname = role_name);
    levels CONSTANT text[] :=
        CASE level WHEN 'manage' THEN ARRAY['read', 'manage'] ELSE ARRAY[level] END;
    privilege text;
BEGIN
    IF NOT EXISTS (SELECT FROM scheduler.access_level l WHERE l.level = grant_access.level) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'level: use read, manage or queue';
    ELSIF grantee IS NULL THEN
        -- Also refuses "public", which GRANT would take for everybody.
        RAISE undefined_object USING MESSAGE = format('no role named %L', role_name);
    END IF;

    -- A level that was taken back must not return with the USAGE that another level needs.
    FOR privilege IN
        WITH taken_back AS (
            DELETE FROM scheduler.access_grant g
            WHERE g.role_id = grantee
              AND NOT has_schema_privilege(grantee, scheduler.level_schema(g.level), 'USAGE')
            RETURNING g.level
        )
        SELECT scheduler.privileges_on(l.opens)
        FROM taken_back t JOIN scheduler.access_level l ON l.level = t.level
    LOOP
        EXECUTE format('REVOKE %s FROM %I CASCADE', privilege, role_name);
    END LOOP;

    EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', scheduler.level_schema(level), role_name);
    FOR privilege IN
        SELECT scheduler.privileges_on(l.opens) FROM scheduler.access_level l
        WHERE l.level = ANY (levels)
    LOOP
        EXECUTE format('GRANT %s TO %I', privilege, role_name);
    END LOOP;
    INSERT INTO scheduler.access_grant (role_id, role_name, level)
    SELECT grantee, grant_access.role_name, unnest(levels)
    ON CONFLICT DO NOTHING;
END $$;
