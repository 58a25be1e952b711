-- pg_cron's interface. These files join those of ../api/ once `scheduler init --pg-cron` has made the
-- schema, and are written and upgraded in the same way.

-- Every execute_sql job has an id, however it was made. Each change of a job writes a version.
CREATE OR REPLACE FUNCTION cron.keep_jobids() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF new.removed THEN
        PERFORM scheduler.end_jobid(new.name);
    -- A dump has its own ids. It is known by the empty search_path that it sets.
    ELSIF pg_catalog.current_setting('search_path') <> '' THEN
        PERFORM scheduler.give_jobid(new.name, NULL, unnamed => false);
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER keep_jobids AFTER INSERT ON scheduler.job_version
    FOR EACH ROW WHEN (new.removed OR new.action = 'execute_sql') EXECUTE FUNCTION cron.keep_jobids();
