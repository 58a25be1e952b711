-- Brings the scheduler's schema from version {version} to {target}. It is one statement, so that it is all
-- or nothing even in a client that goes on after an error.
DO $upgrade$
DECLARE
    -- Shorter than deadlock_timeout, so that this gives way before anyone else is made to.
    lock_budget CONSTANT interval :=
        least(current_setting('deadlock_timeout')::interval / 2, '500 milliseconds');
    shortest_pause CONSTANT interval := '500 milliseconds';
    longest_pause CONSTANT interval := '10 seconds';
    owner_id CONSTANT oid :=
        (SELECT relowner FROM pg_class WHERE oid = to_regclass('scheduler.migration'));
    our_relations CONSTANT oid[] := ARRAY(
        SELECT oid FROM pg_class
        WHERE relowner = owner_id
          AND (relnamespace IN (to_regnamespace('scheduler'), to_regnamespace('scheduler_mq'))
               AND relkind IN ('r', 'v')
               OR relnamespace = to_regnamespace('cron') AND relkind = 'v'));
    holders CURSOR FOR
        SELECT ARRAY(
            SELECT virtualtransaction FROM pg_locks
            WHERE granted AND relation = ANY (our_relations) AND pid IS DISTINCT FROM pg_backend_pid()
              AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        ) AS transactions;
    found_version integer := 0;
    to_lock regclass;
    deadline timestamptz;
    blockers text[];
    news text;
    last_news text;
BEGIN
    IF owner_id IS NOT NULL THEN
        -- Whoever runs this, what it makes belongs to the owner of the rest.
        PERFORM set_config('role', pg_get_userbyid(owner_id), true);
        found_version := (SELECT max(version) FROM scheduler.migration);
    END IF;
    IF found_version <> {version} THEN
        RAISE 'this script is for schema version {version}, and the database has version %', found_version
            USING HINT = 'print it again with `scheduler init --print`, naming this database';
    END IF;
    PERFORM set_config('scheduler.direct_writes', 'on', true);

    LOOP
        FOR held IN holders LOOP
            blockers := held.transactions;
        END LOOP;
        BEGIN
            -- Every lock first, in the order that others take them: a view before its tables, and
            -- a daemon's heartbeat before the rest of its cycle. A queue's consumers may always be
            -- in some transaction, so its tables are locked only by a step that changes them.
            deadline := clock_timestamp() + lock_budget;
            FOR to_lock IN
                SELECT oid FROM pg_class
                WHERE oid = ANY (our_relations)
                  AND oid::regclass::text NOT IN ('scheduler_mq.queue', 'scheduler_mq.message')
                ORDER BY relkind = 'v' DESC, relnamespace = to_regnamespace('cron') DESC,
                         relname = 'daemon' DESC, oid
            LOOP
                PERFORM set_config('lock_timeout', format('%s s', greatest(
                    extract(epoch FROM deadline - clock_timestamp()), 0.001)), true);
                -- Changes nothing. LOCK on a view would lock all that it reads, catalogs included.
                EXECUTE format('ALTER TABLE %s OWNER TO CURRENT_USER', to_lock);
            END LOOP;
            PERFORM set_config('lock_timeout', format('%s s', extract(epoch FROM lock_budget)), true);

            EXECUTE $steps$

{steps}
            $steps$;
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            -- The attempt is undone and its locks are gone, so those queued behind it go on.
            NULL;
        END;

        -- Each attempt holds others up, so the next waits for those who outlasted this one.
        deadline := clock_timestamp() + longest_pause;
        LOOP
            FOR held IN holders LOOP
                blockers := ARRAY(SELECT unnest(blockers) INTERSECT SELECT unnest(held.transactions));
            END LOOP;
            PERFORM pg_stat_clear_snapshot();
            SELECT string_agg(DISTINCT CASE
                       WHEN l.pid IS NULL THEN 'a prepared transaction'
                       ELSE format('backend %s (%s)', l.pid, concat_ws(', ',
                                   'role ' || a.usename, nullif(a.application_name, ''),
                                   nullif(a.backend_type, 'client backend'))) END, ', ')
            INTO news
            FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
            WHERE l.virtualtransaction = ANY (blockers);
            news := coalesce(news, last_news, 'another transaction');
            IF news IS DISTINCT FROM last_news THEN
                RAISE WARNING 'the schema upgrade waits for locks held by %', news
                    USING ERRCODE = 'lock_not_available';
                last_news := news;
            END IF;
            PERFORM pg_sleep_for(shortest_pause);
            EXIT WHEN cardinality(blockers) = 0 OR clock_timestamp() > deadline;
        END LOOP;
    END LOOP;
END $upgrade$;
