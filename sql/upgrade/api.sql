-- Today's functions, views and triggers, in place of the last version's.
--
-- What CREATE OR REPLACE can change stays the same object, so that what users built on it stays
-- too, and so do calls under way. To learn which those are, the API is first made afresh, looked at
-- and rolled back. The rest is renamed out of the way, and dropped once nothing of ours needs it.
DO $replace$
DECLARE
    api CONSTANT text := $api$

{api}
    $api$ || CASE WHEN 'cron' NOT IN (SELECT name FROM scheduler.upgrade_schema) THEN '' ELSE $api$

{cron}
    $api$ END;
    old_suffix CONSTANT text := ' (old)';
    ours scheduler.upgrade_object[];
    untouched scheduler.upgrade_object[];
    fresh scheduler.upgrade_object[];
    item scheduler.upgrade_object;
    next_kind text;
    outdated oid[] := ARRAY[]::oid[];
    dropped_any boolean;
    dependents text;
BEGIN
    ours := ARRAY(SELECT o FROM scheduler.upgrade_object o
                  WHERE (o.kind, o.signature) IN (SELECT kind, signature FROM scheduler.api_object));
    -- Nothing can depend on a trigger, so these are always made anew.
    FOR item IN SELECT * FROM unnest(ours) WHERE kind = 'TRIGGER' LOOP
        EXECUTE format('DROP TRIGGER %s', item.sql_name);
    END LOOP;

    BEGIN
        -- Routines first: their names may hold a view's, as the type of an argument.
        FOR item IN SELECT * FROM unnest(ours) WHERE kind <> 'TRIGGER' ORDER BY kind = 'VIEW' LOOP
            EXECUTE format('ALTER %s %s RENAME TO %I',
                           item.kind, item.sql_name, item.short_name || old_suffix);
        END LOOP;
        untouched := ARRAY(SELECT o FROM scheduler.upgrade_object o);
        EXECUTE api;
        fresh := ARRAY(SELECT o FROM scheduler.upgrade_object o
                       WHERE o.kind <> 'TABLE' AND (o.oid, o.written_by) NOT IN (
                           SELECT oid, written_by FROM unnest(untouched) WHERE kind <> 'TABLE'));
        RAISE transaction_rollback;
    EXCEPTION WHEN transaction_rollback THEN
        IF fresh IS NULL THEN  -- the same class holds real errors, such as a deadlock
            RAISE;
        END IF;
    END;

    FOR item IN SELECT * FROM unnest(fresh) WHERE oid IN (SELECT oid FROM unnest(untouched)) LOOP
        RAISE '% is not the scheduler''s, and the new version needs its name', item.signature
            USING HINT = 'rename it or move it to another schema, and upgrade again';
    END LOOP;

    -- Views first: renaming one changes the shape of each routine that takes or returns its rows.
    FOREACH next_kind IN ARRAY ARRAY['VIEW', 'ROUTINE'] LOOP
        FOR item IN
            SELECT * FROM scheduler.upgrade_object o
            WHERE o.kind = next_kind AND o.oid IN (SELECT oid FROM unnest(ours))
              AND NOT EXISTS (SELECT FROM unnest(fresh) f
                              WHERE f.kind = o.kind AND f.signature = o.signature
                                AND starts_with(f.shape, o.shape) AND f.defaults >= o.defaults)
        LOOP
            EXECUTE format('ALTER %s %s RENAME TO %I',
                           item.kind, item.sql_name, item.short_name || old_suffix);
            outdated := outdated || item.oid;
        END LOOP;
    END LOOP;

    EXECUTE api;
    DELETE FROM scheduler.api_object;
    INSERT INTO scheduler.api_object (kind, signature) SELECT kind, signature FROM unnest(fresh);

    -- In rounds, since they may depend on each other. CASCADE would take users' objects along.
    LOOP
        dropped_any := false;
        dependents := NULL;
        FOR item IN SELECT * FROM scheduler.upgrade_object WHERE oid = ANY (outdated) LOOP
            DECLARE
                detail text;
            BEGIN
                EXECUTE format('DROP %s %s', item.kind, item.sql_name);
                dropped_any := true;
            EXCEPTION WHEN dependent_objects_still_exist THEN
                GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
                dependents := concat_ws(', ', dependents, replace(detail, E'\n', ', '));
            END;
        END LOOP;
        EXIT WHEN NOT dropped_any;
    END LOOP;
    IF dependents IS NOT NULL THEN
        RAISE 'the new version replaces or removes what other objects are bound to: %', dependents
            USING HINT = 'drop those that are yours, upgrade, and create them again';
    END IF;
END $replace$;
