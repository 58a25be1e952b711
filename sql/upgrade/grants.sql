-- Privileges. An object that stayed keeps its own, so what users granted or revoked by hand holds.
DO $grants$
DECLARE
    -- To whom PostgreSQL and ALTER DEFAULT PRIVILEGES give rights on a new object.
    by_default CONSTANT text := (
        SELECT concat_ws(', ', 'PUBLIC', string_agg(DISTINCT g.grantee::regrole::text, ', '))
        FROM pg_default_acl d, aclexplode(d.defaclacl) g
        WHERE pg_get_userbyid(d.defaclrole) = current_user AND g.grantee NOT IN (0, d.defaclrole));
    replaced CONSTANT oid[] := ARRAY(
        SELECT oid FROM scheduler.upgrade_old_object
        WHERE (oid, name) NOT IN (SELECT oid, name FROM scheduler.upgrade_object));
    command text;
BEGIN
    IF {version} = 0 THEN
        EXECUTE format('REVOKE ALL ON SCHEMA scheduler, scheduler_mq FROM %s', by_default);
    END IF;
    IF 'cron.job' IN (SELECT name FROM scheduler.upgrade_object
                      EXCEPT SELECT name FROM scheduler.upgrade_old_object) THEN
        EXECUTE format('REVOKE ALL ON SCHEMA cron FROM %s', by_default);
    END IF;

    -- A new object is closed. So is a routine of ours that lost its privileges in a restore.
    FOR command IN
        SELECT format('REVOKE ALL ON %s %s FROM %s',
                      CASE o.kind WHEN 'ROUTINE' THEN 'ROUTINE' ELSE 'TABLE' END, o.sql_name, by_default)
        FROM scheduler.upgrade_object o
        WHERE o.kind <> 'TRIGGER' AND o.oid NOT IN (SELECT oid FROM scheduler.upgrade_old_object)
           OR o.kind = 'ROUTINE' AND o.acl IS NULL
              AND o.signature IN (SELECT signature FROM scheduler.api_object)
    LOOP
        EXECUTE command;
    END LOOP;

    -- One that took the place of another of its name gets what was granted on that.
    FOR command IN
        SELECT format('GRANT %s %s ON %s %s TO %s %s',
                      g.privilege_type, '(' || quote_ident(g.column_name) || ')',
                      CASE o.kind WHEN 'ROUTINE' THEN 'ROUTINE' ELSE 'TABLE' END, o.sql_name,
                      CASE g.grantee WHEN 0 THEN 'PUBLIC' ELSE g.grantee::regrole::text END,
                      CASE WHEN g.is_grantable THEN 'WITH GRANT OPTION' END)
        FROM scheduler.upgrade_old_grant g
             JOIN scheduler.upgrade_object o
               ON o.name = g.name AND (o.kind = 'ROUTINE') = (g.kind = 'ROUTINE')
        WHERE o.oid NOT IN (SELECT oid FROM scheduler.upgrade_old_object)
          AND g.oid = ANY (replaced)
          AND (g.column_name IS NULL
               OR g.column_name IN (SELECT attname FROM pg_attribute WHERE attrelid = o.oid))
    LOOP
        EXECUTE command;
    END LOOP;

    -- Each role loses what its levels no longer open, and gains what they newly open. A level that
    -- was taken back gains nothing.
    FOR command IN
        WITH old_level AS MATERIALIZED (
            SELECT level, scheduler.privileges_on(opens) AS privilege FROM scheduler.upgrade_old_level
        ), new_level AS MATERIALIZED (
            SELECT level, scheduler.privileges_on(opens) AS privilege FROM scheduler.access_level
        ), opened AS (
            SELECT role_id, privilege FROM scheduler.access_grant JOIN old_level USING (level)
        ), opens AS (
            SELECT role_id, privilege, level FROM scheduler.access_grant JOIN new_level USING (level)
        ), new_overload AS (
            SELECT format('EXECUTE ON ROUTINE %s', sql_name) AS privilege
            FROM scheduler.upgrade_object
            WHERE kind = 'ROUTINE' AND oid NOT IN (SELECT oid FROM scheduler.upgrade_old_object)
              AND name NOT IN (SELECT name FROM scheduler.upgrade_old_object WHERE oid = ANY (replaced))
        ), lost AS (
            -- NOT IN takes quadratic time once its list outgrows work_mem.
            SELECT role_id, privilege FROM opened EXCEPT SELECT role_id, privilege FROM opens
        ), gained AS (
            SELECT role_id, privilege FROM opens
            WHERE has_schema_privilege(role_id, scheduler.level_schema(level), 'USAGE')
            EXCEPT
            SELECT role_id, privilege FROM opened WHERE privilege NOT IN (TABLE new_overload)
        )
        SELECT format('REVOKE %s FROM %s CASCADE', privilege, string_agg(role_id::regrole::text, ', '))
        FROM lost GROUP BY privilege
        UNION ALL
        SELECT format('GRANT %s TO %s', privilege, string_agg(role_id::regrole::text, ', '))
        FROM gained GROUP BY privilege
    LOOP
        EXECUTE command;
    END LOOP;
END $grants$;
