-- The built-in queue: at-least-once delivery, oldest first.

CREATE SCHEMA IF NOT EXISTS scheduler_mq;

CREATE TABLE scheduler_mq.queue (
    name       text COLLATE "C" PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE SEQUENCE scheduler_mq.message_id;

CREATE TABLE scheduler_mq.message (
    id           bigint NOT NULL,
    sent_at      timestamptz NOT NULL DEFAULT now(),
    hidden_until timestamptz NOT NULL DEFAULT '-infinity',
    deliveries   integer NOT NULL DEFAULT 0,
    queue        text COLLATE "C" NOT NULL,
    message_type text NOT NULL,
    body         text NOT NULL,
    -- For read() and ack().
    PRIMARY KEY (queue, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);

CREATE TABLE scheduler_mq.queue_stats (
    queue      text COLLATE "C" NOT NULL,
    scraped_at timestamptz NOT NULL,
    depth      bigint NOT NULL,
    oldest_age interval
);
-- For pruning, and for reading a period.
CREATE INDEX queue_stats_time ON scheduler_mq.queue_stats (scraped_at);
