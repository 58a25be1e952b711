-- What @trouble jobs have yet to be told. With no such job, these tables stay empty.
-- ../api/58_alerts.sql tells how a row moves through them.

-- For finding the alerts of one tenant, or those with none. The condition is that of is_alert().
CREATE INDEX job_alerts ON scheduler.job (tenant_id) WHERE schedule ILIKE '%@trouble%';

-- Outcomes that may have changed whether their job is troubled, until a daemon has judged them.
CREATE TABLE scheduler.alert_outcome (
    firing_id     bigint NOT NULL,
    noted_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    job_name      text COLLATE "C" NOT NULL,
    tenant_id     uuid,
    status        text NOT NULL,
    error         text,
    -- It is a success that takes the place of the same firing's 'unknown'.
    corrects      boolean NOT NULL,
    -- Stands in for the job's previous record, should the retention take that first.
    after_trouble boolean NOT NULL,
    PRIMARY KEY (firing_id, noted_at)
) WITH (vacuum_truncate = off);

-- Firings still at work whose 'unknown' has been noted, so that their end is not news again.
CREATE TABLE scheduler.alert_overrun (firing_id bigint PRIMARY KEY) WITH (vacuum_truncate = off);

-- The changes that wait for one alert: all are counted, and a bounded number listed.
CREATE TABLE scheduler.alert_changes (
    alert     text COLLATE "C" NOT NULL,
    id        uuid NOT NULL DEFAULT gen_random_uuid(),
    tenant_id uuid,
    since     timestamptz NOT NULL,
    troubled  bigint NOT NULL,
    recovered bigint NOT NULL,
    listed    jsonb[] NOT NULL,
    -- Set while a daemon has yet to see that the alert is due for them.
    queued_at timestamptz,
    -- The firing that carries them.
    firing_id bigint,
    PRIMARY KEY (alert, id)
) WITH (vacuum_truncate = off);
-- For gather_changes() and "next_wakeups".
CREATE INDEX alert_changes_queued ON scheduler.alert_changes (queued_at) WHERE queued_at IS NOT NULL;

-- The greatest id of a firing that alerts have dealt with. A sequence, so that setting it waits for nobody.
CREATE SEQUENCE scheduler.alert_furthest;

-- Always empty. The daemon that holds its lock is the one that judges outcomes.
CREATE TABLE scheduler.alert_turn (single boolean PRIMARY KEY);
