-- Where a message comes from, where its queue announces it, and whether it is held. No row is rewritten.

-- Null unless a firing sent it. They are copies, since a message may outlive the firing's record.
ALTER TABLE scheduler_mq.message
    ADD COLUMN firing_id bigint,
    ADD COLUMN scheduled_for timestamptz,
    ADD COLUMN job_name text COLLATE "C";

-- Null until a consumer first calls listen().
ALTER TABLE scheduler_mq.queue ADD COLUMN channel text;

-- For read(): the first message that was never held, and those whose hold has lapsed. Each message is
-- in one of the two. Being partial, neither can be planned in place of the primary key.
-- Until a vacuum, each read walks past the entries of the messages taken since. Those in one stretch
-- of ids have the same key, which PostgreSQL stores once, so that walk is short.
CREATE INDEX message_never_held ON scheduler_mq.message (queue, (id - id % 32))
    WHERE NOT isfinite(hidden_until);
CREATE INDEX message_holds ON scheduler_mq.message (queue, hidden_until) WHERE isfinite(hidden_until);
