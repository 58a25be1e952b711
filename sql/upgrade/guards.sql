-- A direct write takes full effect or is refused. Every table that a migration makes and every view
-- of the API gets its guard here, named below or not. ../api/80_guards.sql has the functions.
DO $guards$
DECLARE
    -- Nothing else depends on their rows, so a direct write takes full effect. For messages, see
    -- the end.
    open_tables CONSTANT text[] :=
        ARRAY['scheduler.receiver_key', 'scheduler_mq.message', 'scheduler_mq.queue_stats'];
    -- No upgrade inserts rows that both sides of a subscription would have, and these are busy.
    busy_tables CONSTANT text[] :=
        ARRAY['scheduler.job', 'scheduler.request', 'scheduler.running', 'scheduler.finished'];
    any_remedy CONSTANT text := 'use the scheduler''s functions, such as scheduler.put_job(), '
                                'or for a repair SET scheduler.direct_writes = on';
    api_objects CONSTANT oid[] := ARRAY(
        SELECT oid FROM scheduler.upgrade_object JOIN scheduler.api_object USING (kind, signature));
    target record;
BEGIN
    -- A user's function may pin the same path as ours, so ours get a last entry that tells them
    -- apart. It finds nothing: no schema can be given a name that starts with pg_.
    FOR target IN
        SELECT o.sql_name FROM scheduler.upgrade_object o JOIN pg_proc p ON p.oid = o.oid
        WHERE o.kind = 'ROUTINE' AND o.oid = ANY (api_objects)
          AND 'search_path=pg_catalog, pg_temp' = ANY (p.proconfig)
    LOOP
        EXECUTE format('ALTER ROUTINE %s SET search_path = pg_catalog, pg_temp, pg_scheduler',
                       target.sql_name);
    END LOOP;

    FOR target IN
        WITH advice (names, remedy) AS (VALUES
            ('{scheduler.job, scheduler.jobs, scheduler.job_status, scheduler.job_version,
              scheduler.job_versions}'::text[],
             'use scheduler.put_job(), scheduler.pause(), scheduler.resume() or scheduler.remove_job()'),
            ('{scheduler.request, scheduler.fire_requests, scheduler.running, scheduler.cancellation}',
             'use scheduler.fire() or scheduler.cancel()'),
            ('{scheduler.finished, scheduler.firings}',
             'history prunes itself, after the time that `scheduler run --retention` sets'),
            ('{scheduler.trouble, scheduler.troubled_jobs, scheduler.warned_jobs}',
             'a job recovers by succeeding; use scheduler.fire() or scheduler.remove_job()'),
            ('{scheduler.installation, scheduler.overview, scheduler.adoption}',
             'use scheduler.freeze() or scheduler.thaw()'),
            ('{scheduler.daemon, scheduler.daemons}',
             'each `scheduler run` keeps its own row, and removes those of dead daemons'),
            ('{scheduler.setting}', 'use `scheduler run --retention`'),
            ('{scheduler.access_level, scheduler.access_grant, scheduler.scoped_grant}',
             'use scheduler.grant_access() or scheduler.revoke_access()'),
            ('{scheduler.tenant, scheduler.tenants, scheduler.tenant_size, scheduler.former_allow}',
             'use scheduler.put_tenant() or scheduler.remove_tenant()'),
            ('{scheduler.capacity, scheduler.groups}', 'use scheduler.put_group() or scheduler.put_tenant()'),
            ('{scheduler.migration, scheduler.api_object, scheduler.time_zone}',
             'only `scheduler init` writes it'),
            ('{scheduler_mq.queue, scheduler_mq.queues}',
             'use scheduler_mq.create_queue() or scheduler_mq.drop_queue()'),
            ('{scheduler_mq.messages}', 'use scheduler_mq.send(), scheduler_mq.hide() or scheduler_mq.ack()')
        )
        SELECT o.kind, o.name, o.sql_name, coalesce(a.remedy, any_remedy) AS remedy
        FROM scheduler.upgrade_object o JOIN pg_class c ON c.oid = o.oid
             LEFT JOIN advice a ON o.name = ANY (a.names)
        WHERE CASE o.kind
            -- An older table has its guard already, or is named above, or is a user's.
            WHEN 'TABLE' THEN c.relkind IN ('r', 'p') AND o.name <> ALL (open_tables)
                 AND NOT starts_with(o.short_name, 'upgrade_')
                 AND (a.names IS NOT NULL OR o.oid NOT IN (SELECT oid FROM scheduler.upgrade_old_object))
            -- Those have triggers of their own.
            WHEN 'VIEW' THEN o.oid = ANY (api_objects)
                 AND o.name NOT IN ('cron.job', 'cron.job_run_details', 'cron.no_runs')
            END
    LOOP
        IF target.kind = 'VIEW' THEN
            -- Without a trigger for rows, PostgreSQL ignores a view's trigger for statements.
            EXECUTE format('CREATE OR REPLACE TRIGGER guard_rows INSTEAD OF INSERT OR UPDATE OR DELETE '
                           'ON %s FOR EACH ROW EXECUTE FUNCTION scheduler.refuse_view_write(%L)',
                           target.sql_name, target.remedy);
            EXECUTE format('CREATE OR REPLACE TRIGGER guard BEFORE INSERT OR UPDATE OR DELETE '
                           'ON %s EXECUTE FUNCTION scheduler.refuse_view_write(%L)',
                           target.sql_name, target.remedy);
            CONTINUE;
        END IF;
        EXECUTE format('CREATE OR REPLACE TRIGGER guard BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE '
                       'ON %s EXECUTE FUNCTION scheduler.refuse_direct_write(%L)',
                       target.sql_name, target.remedy);
        IF target.name <> ALL (busy_tables) THEN
            EXECUTE format('CREATE OR REPLACE TRIGGER yield_to_publisher BEFORE INSERT ON %s '
                           'FOR EACH ROW EXECUTE FUNCTION scheduler.yield_to_publisher()',
                           target.sql_name);
            EXECUTE format('ALTER TABLE %s ENABLE REPLICA TRIGGER yield_to_publisher', target.sql_name);
        END IF;
    END LOOP;

    -- A message put in by hand could name no queue, or take the id of a later one, and would wake
    -- no listener. This guard is made only once, since that waits for the consumers' transactions.
    IF NOT EXISTS (SELECT FROM pg_trigger
                   WHERE tgrelid = 'scheduler_mq.message'::regclass AND tgname = 'guard') THEN
        CREATE TRIGGER guard BEFORE INSERT OR UPDATE OF queue, id ON scheduler_mq.message
        EXECUTE FUNCTION scheduler.refuse_direct_write('use scheduler_mq.send()');
    END IF;
END $guards$;
