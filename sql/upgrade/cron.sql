-- What the schema cron, if it is there, has to catch up on: the jobs and grants that came before it.
DO $cron$
DECLARE
    command text;
BEGIN
    IF NOT scheduler.has_cron_schema() THEN
        RETURN;
    ELSIF NOT EXISTS (SELECT FROM scheduler.upgrade_old_object WHERE name = 'cron.job') THEN
        PERFORM scheduler.end_jobid(job_name) FROM scheduler.cron_id WHERE last_version IS NULL;
        PERFORM scheduler.give_jobid(name, NULL, unnamed => false)
        FROM scheduler.job WHERE action = 'execute_sql' ORDER BY name;
    END IF;
    FOR command IN
        WITH holder AS (
            SELECT role_id, level FROM scheduler.marked_roles
            UNION
            SELECT role_id, level FROM scheduler.scoped_grants
        ), holders AS (
            SELECT level, string_agg(role_id::regrole::text, ', ') AS roles FROM holder
            WHERE role_id <> 0 AND has_schema_privilege(role_id, 'scheduler', 'USAGE') GROUP BY level
        )
        SELECT format('GRANT %s TO %s', p.privilege, h.roles)
        FROM holders h, cron.privileges_of(ARRAY[h.level]) p
        WHERE p.object NOT IN (SELECT oid FROM scheduler.upgrade_old_object)
    LOOP
        EXECUTE command;
    END LOOP;
END $cron$;
