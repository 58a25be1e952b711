-- Who may do what. Nobody but the owner has anything until grant_access() says so.

-- What each level opens: SELECT on a view or table, EXECUTE on a function. Whoever is granted
-- "manage" is granted "read" with it. An upgrade passes a change on to those who have the level.
-- The "scoped" levels are for a tenant or a queue: all that they open must heed 05_scopes.sql.
DELETE FROM scheduler.access_level;
INSERT INTO scheduler.access_level (level, opens)
SELECT level, opens
FROM (SELECT ARRAY[
        'scheduler.daemons',
        'scheduler.fire_requests',
        'scheduler.firings',
        'scheduler.firings_between',
        'scheduler.full_name',
        'scheduler.glob_regex',
        'scheduler.groups',
        'scheduler.is_selected',
        'scheduler.job_faults',
        'scheduler.job_status',
        'scheduler.job_versions',
        'scheduler.jobs',
        'scheduler.last_error',
        'scheduler.latest_firings',
        'scheduler.latest_matching',
        'scheduler.managed_tenants',
        'scheduler.overview',
        'scheduler.start_offset',
        'scheduler.tenants',
        'scheduler.timeline_survey',
        'scheduler.troubled_jobs',
        'scheduler.usual_duration',
        'scheduler.warned_jobs'
     ] AS reading, ARRAY[
        'scheduler.cancel',
        'scheduler.fire',
        'scheduler.fire_missed',
        'scheduler.pause',
        'scheduler.put_group',
        'scheduler.put_job',
        'scheduler.remove_job',
        'scheduler.resume',
        'scheduler.schedule',
        'scheduler.unschedule'
     ] AS managing, ARRAY[
        'scheduler_mq.ack',
        'scheduler_mq.hide',
        'scheduler_mq.listen',
        'scheduler_mq.messages',
        'scheduler_mq.purge_queue',
        'scheduler_mq.queues',
        'scheduler_mq.read',
        'scheduler_mq.send'
     ] AS queueing) AS shared,
     LATERAL (VALUES
        -- Readers' own views may be bound to the table job_version.
        ('read', reading || '{scheduler.reads_all, scheduler.job_version}'),
        ('manage', managing || '{scheduler.manages_all, scheduler.freeze, scheduler.thaw}'),
        ('queue', queueing || ARRAY['scheduler_mq.uses_all', 'scheduler_mq.create_queue',
                                    'scheduler_mq.queue_stats', 'scheduler_mq.scrape_metrics']),
        ('scoped read', reading || '{scheduler.is_member}'),
        ('scoped manage', managing || '{scheduler.is_member}'),
        ('scoped queue', queueing || '{scheduler_mq.is_member}')) AS each_level (level, opens);

-- The schema whose USAGE a level needs. Revoking that takes the level back.
CREATE OR REPLACE FUNCTION scheduler.level_schema(level text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN level IN ('queue', 'scoped queue') THEN 'scheduler_mq' ELSE 'scheduler' END;

-- The privileges that open these views, tables and functions, each as GRANT and REVOKE write it.
CREATE OR REPLACE FUNCTION scheduler.privileges_on(names text[]) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT ON %s', to_regclass(name))
    FROM unnest(names) AS name WHERE to_regclass(name) IS NOT NULL
    UNION ALL
    SELECT format('EXECUTE ON ROUTINE %s', to_regprocedure(signature))
    FROM scheduler.api_object WHERE kind = 'ROUTINE' AND split_part(signature, '(', 1) = ANY (names)
$$;

CREATE OR REPLACE FUNCTION scheduler.privileges_of(levels text[]) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    SELECT scheduler.privileges_on(opens) FROM scheduler.access_level WHERE level = ANY (levels)
    UNION SELECT scheduler.cron_privileges_of(levels)
$$;

-- Once there is a member, no function of a reader's may be shown a row before the view has judged
-- it. Until then the views stay open to the planner, which can use an index for ORDER BY.
CREATE OR REPLACE FUNCTION scheduler.raise_barriers() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    open_view regclass;
BEGIN
    FOR open_view IN
        SELECT c.oid FROM scheduler.access_level l, unnest(l.opens) AS name
             JOIN pg_class c ON c.oid = to_regclass(name)
        WHERE l.level = 'scoped read' AND NOT coalesce(c.reloptions @> '{security_barrier=true}', false)
          AND EXISTS (SELECT FROM scheduler.marked_roles m WHERE m.level = 'member')
        ORDER BY c.oid
    LOOP
        IF open_view = 'scheduler.firings'::regclass THEN
            PERFORM scheduler.order_firings();
        END IF;
        EXECUTE format('ALTER VIEW %s SET (security_barrier = true)', open_view);
    END LOOP;
END $$;
SELECT scheduler.raise_barriers();
