-- The schema for pg_cron's interface. An upgrade fills it.
DO $add$
DECLARE
    owner_id CONSTANT oid :=
        (SELECT relowner FROM pg_class WHERE oid = to_regclass('scheduler.migration'));
BEGIN
    IF EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_cron') THEN
        RAISE duplicate_schema USING MESSAGE = 'the extension pg_cron is installed in this database',
            HINT = 'move its jobs with `scheduler import-pg-cron`, whose steps include DROP EXTENSION pg_cron';
    ELSIF to_regnamespace('cron') IS NOT NULL THEN
        RAISE duplicate_schema USING MESSAGE = 'this database has a schema cron of its own',
            HINT = 'rename or drop it';
    END IF;
    EXECUTE format('CREATE SCHEMA cron AUTHORIZATION %I', coalesce(pg_get_userbyid(owner_id), current_user));
END $add$;
