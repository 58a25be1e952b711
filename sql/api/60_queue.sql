-- The built-in queue: at-least-once delivery, oldest first.

-- For each of this schema's views, which queues the role that is reading may see in it. As with
-- scheduler.reader, it calls no function of ours.
CREATE OR REPLACE VIEW scheduler_mq.reader AS
SELECT c.relname AS view_name,
       CASE
           WHEN has_function_privilege('scheduler_mq.uses_all()'::regprocedure, 'EXECUTE') THEN true
           WHEN has_function_privilege('scheduler_mq.is_member()'::regprocedure, 'EXECUTE') THEN false
           -- It was granted the view by hand.
           WHEN has_any_column_privilege(c.oid, 'SELECT') THEN true
           -- It reads through someone's own view, which may be a member's if there is one.
           ELSE NOT EXISTS (SELECT FROM pg_proc p, aclexplode(p.proacl) g
                            WHERE p.oid = 'scheduler_mq.is_member()'::regprocedure
                              AND g.grantee <> p.proowner)
       END AS sees_all
FROM pg_class c WHERE c.relnamespace = 'scheduler_mq'::regnamespace;

CREATE OR REPLACE VIEW scheduler_mq.queues WITH (security_barrier) AS
SELECT q.name AS queue, m.depth, clock_timestamp() - m.oldest AS oldest_age, q.created_at
FROM scheduler_mq.queue q,
     LATERAL (SELECT count(*) AS depth, min(sent_at) AS oldest
              FROM scheduler_mq.message WHERE queue = q.name) m
WHERE (SELECT sees_all FROM scheduler_mq.reader WHERE view_name = 'queues')
   OR q.name IN (SELECT queue FROM scheduler.inherited_grants WHERE role_name = current_user);

-- It has its own order, since a query's ORDER BY cannot reach an index through the barrier.
CREATE OR REPLACE VIEW scheduler_mq.messages WITH (security_barrier) AS
SELECT m.queue, m.id, m.message_type, m.body, m.sent_at, m.deliveries,
       CASE WHEN m.hidden_until > statement_timestamp() THEN m.hidden_until END AS hidden_until,
       m.job_name, m.firing_id, m.scheduled_for
FROM scheduler_mq.message m
WHERE (SELECT sees_all FROM scheduler_mq.reader WHERE view_name = 'messages')
   OR m.queue = ANY (ARRAY(SELECT queue FROM scheduler.inherited_grants WHERE role_name = current_user))
ORDER BY m.queue, m.id;

-- Returns whether the queue is new.
CREATE OR REPLACE FUNCTION scheduler_mq.create_queue(queue text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT scheduler.is_name(queue) OR queue LIKE '%:%' THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'queue: use 1 to 200 characters, none of them a colon or a control character';
    END IF;
    INSERT INTO scheduler_mq.queue (name) VALUES (queue) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- Left by a send that committed after an earlier queue of this name was dropped.
    DELETE FROM scheduler_mq.message m WHERE m.queue = create_queue.queue;
    RETURN true;
END $$;

-- Removes it with its messages, and returns whether it was there. For the owner alone.
CREATE OR REPLACE FUNCTION scheduler_mq.drop_queue(queue text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM scheduler_mq.message m WHERE m.queue = drop_queue.queue;
    PERFORM scheduler.revoke_access(member.role_name, 'queue', queue => drop_queue.queue)
    FROM unnest(ARRAY(SELECT g.role_name FROM scheduler.scoped_grants g WHERE g.queue = drop_queue.queue))
         AS member (role_name);
    DELETE FROM scheduler_mq.queue q WHERE q.name = drop_queue.queue;
    RETURN FOUND;
END $$;

-- Returns each message's id, or null where there is no such queue: one refusal spoils no batch.
CREATE OR REPLACE FUNCTION scheduler_mq.send_many(
    queues text[], message_types text[], bodies text[],
    job_names text[] DEFAULT NULL, firing_ids bigint[] DEFAULT NULL, occurrences timestamptz[] DEFAULT NULL
) RETURNS bigint[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known text[];
    ids bigint[];
    target record;
BEGIN
    FOR target IN SELECT name, channel FROM scheduler_mq.queue WHERE name = ANY (queues) LOOP
        known := known || target.name;
        IF target.channel IS NOT NULL THEN
            PERFORM pg_notify(target.channel, '');
        END IF;
    END LOOP;
    ids := ARRAY(
        SELECT CASE WHEN q IN (SELECT unnest(known)) THEN nextval('scheduler_mq.message_id') END
        FROM unnest(queues) q);
    INSERT INTO scheduler_mq.message (id, queue, message_type, body, job_name, firing_id, scheduled_for)
    SELECT m.id, m.queue, m.message_type, m.body, m.job_name, m.firing_id, m.scheduled_for
    FROM unnest(ids, queues, message_types, bodies, job_names, firing_ids, occurrences)
         AS m (id, queue, message_type, body, job_name, firing_id, scheduled_for)
    WHERE m.id IS NOT NULL;
    RETURN ids;
END $$;

CREATE OR REPLACE FUNCTION scheduler_mq.no_such_queue(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE undefined_object USING MESSAGE = format('no such queue: %L', queue),
        HINT = 'Create it with scheduler_mq.create_queue().';
END $$;

-- To a role that was granted other queues, this one is not there.
CREATE OR REPLACE FUNCTION scheduler_mq.is_hidden(queue text, caller text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT scheduler.is_confined(caller, 'queue') THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM scheduler.inherited_grants g
                       WHERE g.role_name = caller::name AND g.queue = is_hidden.queue);
END $$;

CREATE OR REPLACE FUNCTION scheduler_mq.send(
    queue text, message_type text, body text, caller scheduler.caller DEFAULT current_user
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id bigint;
BEGIN
    IF NOT scheduler_mq.is_hidden(queue, caller) THEN
        id := (scheduler_mq.send_many(ARRAY[queue], ARRAY[message_type], ARRAY[body]))[1];
    END IF;
    IF id IS NULL THEN
        PERFORM scheduler_mq.no_such_queue(queue);
    END IF;
    RETURN id;
END $$;

-- Gives the visible messages in order of id, without walking past those that are held: first the
-- `lapsed` ones that lie before `walk_from`, and then all from there on.
-- A queue's size swings between analyses, and a plan made for an empty one must not read it whole.
CREATE OR REPLACE FUNCTION scheduler_mq.read(
    queue text, hide_for interval DEFAULT '30 seconds', max_messages integer DEFAULT 1,
    caller scheduler.caller DEFAULT current_user
) RETURNS TABLE (id bigint, message_type text, body text, deliveries integer)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    read_at CONSTANT timestamptz := clock_timestamp();
    samples CONSTANT integer[] := '{32, 256, 2048}';
    sample integer;
    lapsed bigint[];
    walk_from bigint := 0;  -- null if there is nothing to walk to
    locked tid[];
BEGIN
    IF (hide_for >= '0' AND max_messages >= 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'hide_for must not be negative, and max_messages must be at least 1';
    ELSIF scheduler_mq.is_hidden(queue, caller) THEN
        PERFORM scheduler_mq.no_such_queue(queue);
    END IF;
    -- No index has the lapsed ones in order of id. Few can be sorted; if there are many, a walk from
    -- the start is likely to meet one soon. Growing samples tell which is the less work.
    FOREACH sample IN ARRAY samples LOOP
        lapsed := ARRAY(SELECT m.id FROM scheduler_mq.message m
                        WHERE m.queue = read.queue AND isfinite(m.hidden_until) AND m.hidden_until <= read_at
                        ORDER BY m.hidden_until DESC LIMIT sample);
        IF cardinality(lapsed) < sample THEN
            -- The key of the index "message_never_held": at, or a little before, the first of those.
            walk_from := (SELECT m.id - m.id % 32 AS stretch FROM scheduler_mq.message m
                          WHERE m.queue = read.queue AND NOT isfinite(m.hidden_until)
                          ORDER BY stretch LIMIT 1);
            EXIT;
        END IF;
        EXIT WHEN EXISTS (SELECT FROM (SELECT m.hidden_until FROM scheduler_mq.message m
                                       WHERE m.queue = read.queue ORDER BY m.id LIMIT sample) AS oldest
                          WHERE oldest.hidden_until <= read_at);
    END LOOP;
    -- Only the rows that the limit lets through are locked.
    locked := ARRAY(
        SELECT earlier.ctid
        FROM (SELECT l.id FROM unnest(lapsed) AS l (id)
              WHERE l.id < walk_from OR walk_from IS NULL ORDER BY l.id) AS wanted,
             LATERAL (SELECT m.ctid FROM scheduler_mq.message m
                      WHERE m.queue = read.queue AND m.id = wanted.id AND m.hidden_until <= read_at
                      FOR UPDATE SKIP LOCKED) AS earlier
        UNION ALL
        SELECT later.ctid
        FROM (SELECT m.ctid FROM scheduler_mq.message m
              WHERE m.queue = read.queue AND m.id >= walk_from AND m.hidden_until <= read_at
              ORDER BY m.id FOR UPDATE SKIP LOCKED) AS later
        LIMIT max_messages);
    RETURN QUERY
    WITH taken AS (
        UPDATE scheduler_mq.message m
        SET hidden_until = read_at + hide_for, deliveries = m.deliveries + 1
        WHERE m.ctid = ANY (locked)
        RETURNING m.id, m.message_type, m.body, m.deliveries
    )
    SELECT t.id, t.message_type, t.body, t.deliveries FROM taken t ORDER BY t.id;
    IF NOT FOUND AND NOT EXISTS (SELECT FROM scheduler_mq.queue q WHERE q.name = read.queue) THEN
        PERFORM scheduler_mq.no_such_queue(queue);
    END IF;
END $$;

-- Returns whether the message was still there and, given `deliveries`, has not been read again.
CREATE OR REPLACE FUNCTION scheduler_mq.ack(
    queue text, id bigint, deliveries integer DEFAULT NULL, caller scheduler.caller DEFAULT current_user
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF scheduler_mq.is_hidden(queue, caller) THEN
        RETURN false;
    END IF;
    DELETE FROM scheduler_mq.message m
    WHERE m.queue = ack.queue AND m.id = ack.id AND m.deliveries = coalesce(ack.deliveries, m.deliveries);
    RETURN FOUND;
END $$;

-- Ends the message's hold `hide_for` from now. Returns what ack() would.
CREATE OR REPLACE FUNCTION scheduler_mq.hide(
    queue text, id bigint, hide_for interval, deliveries integer DEFAULT NULL,
    caller scheduler.caller DEFAULT current_user
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF (hide_for >= '0') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'hide_for must not be negative or null';
    ELSIF scheduler_mq.is_hidden(queue, caller) THEN
        RETURN false;
    END IF;
    UPDATE scheduler_mq.message m SET hidden_until = clock_timestamp() + hide_for
    WHERE m.queue = hide.queue AND m.id = hide.id AND m.deliveries = coalesce(hide.deliveries, m.deliveries);
    IF NOT FOUND THEN
        RETURN false;
    ELSIF hide_for = '0' THEN
        PERFORM pg_notify(q.channel, '') FROM scheduler_mq.queue q
        WHERE q.name = hide.queue AND q.channel IS NOT NULL;
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION scheduler_mq.require_queue(queue text, caller text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF scheduler_mq.is_hidden(queue, caller)
       OR NOT EXISTS (SELECT FROM scheduler_mq.queue q WHERE q.name = require_queue.queue) THEN
        PERFORM scheduler_mq.no_such_queue(queue);
    END IF;
END $$;

-- Makes the session listen on the queue's channel, and returns that. Any role may listen on any
-- channel, so the name is random: only those who may use the queue learn when it gets a message.
-- Until the first call a queue has no channel and notifies nothing: commits that notify wait for
-- each other, and such a transaction cannot be prepared.
CREATE OR REPLACE FUNCTION scheduler_mq.listen(queue text, caller scheduler.caller DEFAULT current_user)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    its_channel text;
BEGIN
    PERFORM scheduler_mq.require_queue(queue, caller);
    UPDATE scheduler_mq.queue q SET channel = 'scheduler_mq_' || replace(gen_random_uuid()::text, '-', '')
    WHERE q.name = listen.queue AND q.channel IS NULL;
    SELECT q.channel INTO STRICT its_channel FROM scheduler_mq.queue q WHERE q.name = listen.queue;
    EXECUTE format('LISTEN %I', its_channel);
    RETURN its_channel;
END $$;

-- Deletes its messages, held or not, and returns how many.
CREATE OR REPLACE FUNCTION scheduler_mq.purge_queue(queue text, caller scheduler.caller DEFAULT current_user)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deleted bigint;
BEGIN
    PERFORM scheduler_mq.require_queue(queue, caller);
    DELETE FROM scheduler_mq.message m WHERE m.queue = purge_queue.queue;
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END $$;

CREATE OR REPLACE FUNCTION scheduler_mq.scrape_metrics() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO scheduler_mq.queue_stats (queue, scraped_at, depth, oldest_age)
    SELECT queue, now(), depth, oldest_age FROM scheduler_mq.queues;
    DELETE FROM scheduler_mq.queue_stats WHERE scraped_at < now() - interval '7 days';
$$;
