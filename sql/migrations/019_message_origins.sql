-- Where a message comes from, and where its queue announces it. No row is rewritten.

-- Null unless a firing sent it. They are copies, since a message may outlive the firing's record.
ALTER TABLE scheduler_mq.message
    ADD COLUMN firing_id bigint,
    ADD COLUMN scheduled_for timestamptz,
    ADD COLUMN job_name text COLLATE "C";

-- Null until a consumer first calls listen().
ALTER TABLE scheduler_mq.queue ADD COLUMN channel text;
