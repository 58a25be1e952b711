-- A logical copy of the database is frozen until thaw() adopts it.
--
-- The rows of "adoption" hold what PostgreSQL knew of them when they were written. A dump or a
-- subscription writes them anew, and a TEMPLATE clone puts them in another database. A standby, a
-- rename, VACUUM FULL and CLUSTER change none of it. Nor does pg_upgrade to version 15 or later.
--
-- The functions allow sequential scans again: under a caller that forbids them, reading a table
-- with no index would look costly enough to be compiled.

-- One row. A view, so that other views can ask without their readers needing a privilege.
CREATE OR REPLACE VIEW scheduler.origin AS
SELECT bool_and(a.written_by = a.xmin AND a.table_id = a.tableoid AND a.database_id = (
           SELECT d.oid FROM pg_database d WHERE d.datname = current_database())
       ) IS NOT TRUE AS is_copy
FROM scheduler.adoption a;

-- Null, unless this is a copy: then a text that a copy of this copy does not share.
CREATE OR REPLACE FUNCTION scheduler.copy_id() RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = on AS $$
BEGIN
    IF NOT (SELECT is_copy FROM scheduler.origin) THEN
        RETURN NULL;
    END IF;
    RETURN concat_ws(' ',
        (SELECT system_identifier FROM pg_control_system()),
        (SELECT oid FROM pg_database WHERE datname = current_database()),
        (SELECT max(xmin::text) FROM scheduler.adoption));
END $$;
-- A default, since a restore or a subscription uses none.
ALTER TABLE scheduler.request ALTER COLUMN made_on_copy SET DEFAULT scheduler.copy_id();

CREATE OR REPLACE FUNCTION scheduler.adopt() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = on AS $$
BEGIN
    DELETE FROM scheduler.adoption;
    -- In a fresh cluster every id may coincide. But a restore writes a table in one transaction,
    -- so it cannot match two rows that have a subtransaction each.
    FOR each_row IN 1..2 LOOP
        BEGIN
            INSERT INTO scheduler.adoption (database_id)
            SELECT oid FROM pg_database WHERE datname = current_database();
            UPDATE scheduler.adoption SET written_by = xmin, table_id = tableoid
            WHERE written_by IS NULL;
        EXCEPTION WHEN OTHERS THEN  -- a handler is what makes the block a subtransaction
            RAISE;
        END;
    END LOOP;
END $$;
-- Only the migration leaves such a row, so a later upgrade adopts no copy.
SELECT scheduler.adopt() FROM scheduler.adoption WHERE database_id IS NULL;

-- Jobs or requests that are restored into an installed schema make it a copy, whichever table is
-- filled first. A dump is known by the empty search_path that it sets.
CREATE OR REPLACE FUNCTION scheduler.note_restore() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF pg_catalog.current_setting('search_path') OPERATOR(pg_catalog.=) '' THEN
        INSERT INTO scheduler.adoption (database_id) VALUES (0);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER note_restore AFTER INSERT ON scheduler.job
    EXECUTE FUNCTION scheduler.note_restore();
CREATE OR REPLACE TRIGGER note_restore AFTER INSERT ON scheduler.request
    EXECUTE FUNCTION scheduler.note_restore();

-- Those that came with a copy. It passes over any that another transaction holds.
CREATE OR REPLACE FUNCTION scheduler.withdraw_copied_requests() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- One statement, so that a request made after a thaw is never seen with the copy's id.
    WITH gone AS (
        DELETE FROM scheduler.request WHERE id = ANY (ARRAY(
            SELECT id FROM scheduler.request
            WHERE coalesce(made_on_copy, '') <> (SELECT scheduler.copy_id()) FOR UPDATE SKIP LOCKED))
        RETURNING id, job_name, action, requested_at, scheduled_for
    )
    INSERT INTO scheduler.finished (id, scheduled_for, due_at, ended_at, job_version, manual,
                                    job_name, tenant_id, action, status, error)
    SELECT gone.id, coalesce(scheduled_for, requested_at), requested_at, clock_timestamp(),
           coalesce(j.version, 0), true, job_name, j.tenant_id, gone.action, 'unknown',
           'withdrawn from this copy of the database; the original may have run it'
    FROM gone LEFT JOIN LATERAL (SELECT * FROM scheduler.job WHERE name = job_name LIMIT 1) j ON true
    ON CONFLICT (id) DO NOTHING;
END $$;

-- A subscription copies no sequence.
CREATE OR REPLACE FUNCTION scheduler.skip_copied_ids() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = on AS $$
BEGIN
    PERFORM setval('scheduler.firing_id', used.id)
    FROM (SELECT greatest((SELECT max(id) FROM scheduler.finished),
                          (SELECT max(id) FROM scheduler.running),
                          (SELECT max(id) FROM scheduler.request)) AS id) AS used
    WHERE used.id >= (SELECT last_value FROM scheduler.firing_id);
    PERFORM setval('scheduler_mq.message_id', used.id)
    FROM (SELECT max(id) AS id FROM scheduler_mq.message) AS used
    WHERE used.id >= (SELECT last_value FROM scheduler_mq.message_id);
END $$;

-- Keeps daemons off a copy that is still being filled: what they wrote would collide with it.
CREATE OR REPLACE FUNCTION scheduler.refuse_unfinished_copy() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = on AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'scheduler.job'::regclass) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this copy of the database subscribes to the original''s jobs',
            HINT = 'to use it in place of the original, drop the subscription and run `scheduler thaw`';
    END IF;
    -- A parallel restore gives each table its key once it has filled it.
    IF EXISTS (SELECT FROM unnest(ARRAY['finished', 'installation', 'job', 'request', 'running']) AS name
               WHERE to_regclass(format('scheduler.%s_pkey', name)) IS NULL) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'the database is still being restored';
    END IF;
END $$;

-- Every transaction of a daemon begins with a heartbeat, so this comes before any claim.
CREATE OR REPLACE FUNCTION scheduler.check_for_copy() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    new.checked_for_copy := true;
    IF scheduler.copy_id() IS NULL THEN
        RETURN new;
    END IF;
    PERFORM scheduler.refuse_unfinished_copy();
    PERFORM scheduler.withdraw_copied_requests();
    BEGIN
        -- A stored freeze lets the loop sleep. The lock keeps out a thaw, which this must not undo.
        LOCK scheduler.installation IN ROW EXCLUSIVE MODE NOWAIT;
        UPDATE scheduler.installation SET frozen_at = now()
        WHERE single = (SELECT single FROM scheduler.installation
                        WHERE frozen_at IS NULL AND scheduler.copy_id() IS NOT NULL
                        FOR UPDATE SKIP LOCKED);
    EXCEPTION WHEN lock_not_available THEN
        NULL;  -- may_claim() refuses meanwhile
    END;
    RETURN new;
END $$;
-- A row that is being restored has its value, and is no heartbeat.
CREATE OR REPLACE TRIGGER check_for_copy BEFORE INSERT ON scheduler.daemon
    FOR EACH ROW WHEN (new.checked_for_copy IS NULL) EXECUTE FUNCTION scheduler.check_for_copy();
