-- Events for the records that end with no daemon's knowledge.

-- Returns its argument. The key in "links" is LINK of handlers/transport/micro.py.
CREATE OR REPLACE FUNCTION scheduler.announce(firing_id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO scheduler.unannounced (firing_id)
    SELECT announce.firing_id WHERE EXISTS (SELECT FROM scheduler.daemon WHERE links ? 'NATS service')
    ON CONFLICT DO NOTHING;
    RETURN firing_id;
END $$;

CREATE OR REPLACE FUNCTION scheduler.take_unannounced(most integer) RETURNS SETOF bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM scheduler.unannounced WHERE firing_id = ANY (ARRAY(
        SELECT firing_id FROM scheduler.unannounced LIMIT most FOR UPDATE SKIP LOCKED))
    RETURNING firing_id
$$;
