-- Who may do what. Nobody but the owner has anything until grant_access() says so.

CREATE OR REPLACE FUNCTION scheduler.grant_access(role_name text, level text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (level IN ('read', 'manage', 'queue')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'level: use read, manage or queue';
    ELSIF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role_name) THEN
        -- Also refuses "public", which GRANT would take for everybody.
        RAISE undefined_object USING MESSAGE = format('no role named %L', role_name);
    END IF;
    IF level IN ('read', 'manage') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA scheduler TO %1$I;
            GRANT SELECT ON scheduler.jobs, scheduler.firings, scheduler.job_status,
                scheduler.troubled_jobs, scheduler.fire_requests, scheduler.daemons,
                scheduler.overview, scheduler.job_versions TO %1$I;
            GRANT EXECUTE ON FUNCTION scheduler.job_faults TO %1$I', role_name);
    END IF;
    IF level = 'manage' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION scheduler.put_job,
            scheduler.remove_job, scheduler.pause, scheduler.resume, scheduler.schedule,
            scheduler.unschedule, scheduler.fire, scheduler.cancel, scheduler.freeze,
            scheduler.thaw TO %I', role_name);
    ELSIF level = 'queue' THEN
        EXECUTE format('GRANT USAGE ON SCHEMA scheduler_mq TO %1$I;
            GRANT SELECT ON scheduler_mq.queues, scheduler_mq.queue_stats TO %1$I;
            GRANT EXECUTE ON FUNCTION scheduler_mq.create_queue, scheduler_mq.send,
                scheduler_mq.read, scheduler_mq.ack, scheduler_mq.scrape_metrics TO %1$I', role_name);
    END IF;
END $$;

-- Takes back what PostgreSQL gives to PUBLIC, and what ALTER DEFAULT PRIVILEGES gave to anyone.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT a.grantee::regrole::text FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE pg_get_userbyid(d.defaclrole) = current_user AND a.grantee NOT IN (0, d.defaclrole)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA scheduler, scheduler_mq FROM %1$s;
            REVOKE ALL ON ALL TABLES IN SCHEMA scheduler, scheduler_mq FROM %1$s;
            REVOKE ALL ON ALL SEQUENCES IN SCHEMA scheduler, scheduler_mq FROM %1$s;
            REVOKE ALL ON ALL FUNCTIONS IN SCHEMA scheduler, scheduler_mq FROM %1$s', grantee);
    END LOOP;
END $$;
