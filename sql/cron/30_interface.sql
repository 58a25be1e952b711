-- pg_cron's functions, with its arguments, results and errors: applications catch those. They run as
-- their caller, which is how those of 20_changes.sql learn who that is.

CREATE OR REPLACE FUNCTION cron.schedule(schedule text, command text) RETURNS bigint
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS 'SELECT cron.put(NULL, schedule, command, NULL, NULL, NULL)';

CREATE OR REPLACE FUNCTION cron.schedule_in_database(
    job_name text, schedule text, command text, database text, username text DEFAULT NULL,
    active boolean DEFAULT true
) RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF num_nulls(job_name, schedule, command) > 0 THEN
        RAISE internal_error USING MESSAGE = CASE
            WHEN job_name IS NULL THEN 'job_name' WHEN schedule IS NULL THEN 'schedule' ELSE 'command'
        END || ' can not be NULL';
    END IF;
    RETURN cron.put(job_name, schedule, command, database, username, active);
END $$;

CREATE OR REPLACE FUNCTION cron.schedule(job_name text, schedule text, command text) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp
AS 'SELECT cron.schedule_in_database(job_name, schedule, command, NULL)';

CREATE OR REPLACE FUNCTION cron.alter_job(
    job_id bigint, schedule text DEFAULT NULL, command text DEFAULT NULL, database text DEFAULT NULL,
    username text DEFAULT NULL, active boolean DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF job_id IS NULL THEN
        RAISE internal_error USING MESSAGE = 'job_id can not be NULL';
    ELSIF num_nonnulls(schedule, command, database, username, active) = 0 THEN
        RAISE internal_error USING MESSAGE = 'no updates specified';
    ELSIF NOT cron.change(job_id, schedule, command, database, username, active) THEN
        RAISE internal_error USING MESSAGE = format('Job %s does not exist or you don''t own it', job_id);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION cron.unschedule(job_id bigint) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT cron.remove(job_id, NULL) THEN
        RAISE internal_error USING MESSAGE = format('could not find valid entry for job %s', job_id);
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION cron.unschedule(job_name text) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT cron.remove(NULL, job_name) THEN
        RAISE internal_error USING MESSAGE = format('could not find valid entry for job ''%s''', job_name);
    END IF;
    RETURN true;
END $$;

-- Passes over a job that the caller may only read, or that has just been removed. It hands on only
-- what differs, so that it undoes no change that another transaction made meanwhile.
CREATE OR REPLACE FUNCTION cron.write_job() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        RETURN CASE WHEN cron.remove(old.jobid, NULL) THEN old END;
    END IF;
    -- Migrations often set nodename to another name of this host, to get past pg_hba.conf.
    IF (new.jobid, new.nodeport) IS DISTINCT FROM (old.jobid, old.nodeport)
       OR (new.nodename ~ '^(|localhost|127[.]0[.]0[.]1|::1|/.*)$') IS NOT TRUE THEN
        RAISE feature_not_supported USING MESSAGE = 'a job''s jobid and its server cannot be changed';
    ELSIF num_nulls(new.schedule, new.command, new.database, new.username, new.active) > 0 THEN
        RAISE not_null_violation USING MESSAGE = 'of the columns of cron.job, only jobname can be NULL';
    END IF;
    RETURN CASE WHEN cron.change(
        old.jobid, nullif(new.schedule, old.schedule), nullif(new.command, old.command),
        nullif(new.database, old.database), nullif(new.username, old.username),
        nullif(new.active, old.active),
        rename => new.jobname IS DISTINCT FROM old.jobname, jobname => new.jobname) THEN new END;
END $$;

CREATE OR REPLACE TRIGGER write_job INSTEAD OF UPDATE OR DELETE ON cron.job
    FOR EACH ROW EXECUTE FUNCTION cron.write_job();
CREATE OR REPLACE TRIGGER guard INSTEAD OF INSERT ON cron.job
    FOR EACH ROW EXECUTE FUNCTION scheduler.refuse_view_write('use cron.schedule()');

CREATE OR REPLACE FUNCTION cron.keep_history() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_LEVEL OPERATOR(pg_catalog.=) 'STATEMENT' THEN
        RAISE NOTICE 'nothing is deleted from cron.job_run_details: history prunes itself';
    END IF;
    RETURN NULL;
END $$;

-- Many have a job that deletes old runs. With triggers alone it would read them all, to delete none.
-- Were this view made from that one, an upgrade could drop neither.
CREATE OR REPLACE VIEW cron.no_runs AS
SELECT NULL::bigint AS jobid, NULL::bigint AS runid, NULL::integer AS job_pid, '' AS database,
       '' AS username, '' AS command, '' AS status, '' AS return_message,
       NULL::timestamptz AS start_time, NULL::timestamptz AS end_time
WHERE false;
CREATE OR REPLACE RULE keep_history AS ON DELETE TO cron.job_run_details
    DO INSTEAD DELETE FROM cron.no_runs RETURNING no_runs.*;

CREATE OR REPLACE TRIGGER keep_history BEFORE DELETE ON cron.no_runs
    EXECUTE FUNCTION cron.keep_history();
CREATE OR REPLACE TRIGGER keep_rows INSTEAD OF DELETE ON cron.no_runs
    FOR EACH ROW EXECUTE FUNCTION cron.keep_history();
CREATE OR REPLACE TRIGGER guard INSTEAD OF INSERT OR UPDATE ON cron.job_run_details
    FOR EACH ROW EXECUTE FUNCTION scheduler.refuse_view_write('only a daemon writes history');
