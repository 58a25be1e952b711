-- Tells this database from a logical copy of it: see ../api/25_copies.sql.
-- It has no key, for two reasons. Rows that are restored into an installed schema are added, not
-- refused. And pg_repack and pg_squeeze, which would write the rows anew, pass it over.
CREATE TABLE scheduler.adoption (
    database_id oid,
    table_id    oid,
    written_by  xid
);
ALTER TABLE scheduler.adoption REPLICA IDENTITY FULL;
-- The API completes this row.
INSERT INTO scheduler.adoption DEFAULT VALUES;

-- Set if it was made on a copy that had not been adopted, and then names that copy.
ALTER TABLE scheduler.request ADD COLUMN made_on_copy text;

-- Only the trigger "check_for_copy" sets it. So no heartbeat, and with it no claim, gets through
-- while a restore has loaded the data and has yet to create the triggers.
ALTER TABLE scheduler.daemon ADD COLUMN checked_for_copy boolean NOT NULL DEFAULT true;
-- A subscriber that is upgraded before its publisher gets rows without it.
ALTER TABLE scheduler.daemon ALTER COLUMN checked_for_copy
    SET DEFAULT CASE current_setting('session_replication_role') WHEN 'replica' THEN true END;
