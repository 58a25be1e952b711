-- The functions of the triggers that ../upgrade/guards.sql puts on our tables and views. They
-- prevent mistakes; privileges are what keeps a role out.

-- Refuses a statement that is not the scheduler's own. The trigger's argument says what to use.
-- It has no search_path of its own, since the writer's is what it looks at. A WHEN clause would
-- cost more than this call: PostgreSQL compiles one anew for each statement.
CREATE OR REPLACE FUNCTION scheduler.refuse_direct_write() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
BEGIN
    -- One of our functions: ../upgrade/guards.sql gives them this path.
    IF path OPERATOR(pg_catalog.=) 'pg_catalog, pg_temp, pg_scheduler' THEN
        RETURN NULL;
    END IF;
    IF path OPERATOR(pg_catalog.=) 'pg_catalog, pg_temp' THEN
        -- A daemon's own session, as opposed to one that runs a job's statement.
        IF current_setting('application_name') ~ '^scheduler [^ ]+ (loop|queue|keys)$' THEN
            RETURN NULL;
        END IF;
        -- A call that waited for the upgrade runs on as it was defined before.
        IF has_table_privilege('scheduler.migration', 'SELECT') THEN
            IF now() < (SELECT max(applied_at) FROM scheduler.migration) THEN
                RETURN NULL;
            END IF;
        END IF;
    END IF;
    -- A dump's data and what it sets off, known by the settings that every dump begins with.
    IF (TG_OP = 'INSERT' OR pg_catalog.pg_trigger_depth() > 1)
       AND path = '' AND pg_catalog.current_setting('row_security') = 'off' THEN
        RETURN NULL;
    END IF;
    IF pg_catalog.current_setting('scheduler.direct_writes', true) = 'on' THEN
        RETURN NULL;
    END IF;
    RAISE feature_not_supported USING MESSAGE = pg_catalog.format(
        '%s on %I.%I is refused: %s', TG_OP, TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_ARGV[0]);
END $$;

-- Nobody writes through a view, not even the scheduler.
CREATE OR REPLACE FUNCTION scheduler.refuse_view_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = pg_catalog.format(
        '%s on %I.%I is refused: %s', TG_OP, TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_ARGV[0]);
END $$;

-- On a logical subscriber, the publisher's row takes the place of one with its key. An upgrade
-- writes the same rows on both sides, and one conflict would stop the whole subscription.
CREATE OR REPLACE FUNCTION scheduler.yield_to_publisher() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    same_key CONSTANT text := (
        SELECT string_agg(format('%1$I = ($1).%1$I', a.attname), ' AND ')
        FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey)
        WHERE i.indrelid = TG_RELID AND i.indisprimary);
BEGIN
    IF same_key IS NOT NULL THEN
        EXECUTE format('DELETE FROM %s WHERE %s', TG_RELID::regclass, same_key) USING new;
    END IF;
    RETURN new;
END $$;
