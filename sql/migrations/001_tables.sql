-- What the scheduler stores. Tables with singular names are private: users read the views of
-- ../api/ and write through its functions.

CREATE SCHEMA IF NOT EXISTS scheduler;

CREATE TABLE scheduler.migration (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row. Its id keeps the message ids of two installations apart.
CREATE TABLE scheduler.installation (
    single    boolean PRIMARY KEY DEFAULT true CHECK (single),
    id        uuid NOT NULL DEFAULT gen_random_uuid(),
    frozen_at timestamptz,
    frozen_by text
);
INSERT INTO scheduler.installation DEFAULT VALUES;

-- No CHECK constraints: every claim updates this row and would pay for them. broken_rules() has
-- the rules, and the daemon survives a row that breaks them.
CREATE TABLE scheduler.job (
    name         text COLLATE "C" PRIMARY KEY,
    schedule     text COLLATE "C" NOT NULL,
    timezone     text COLLATE "C" NOT NULL DEFAULT 'UTC',
    action       text COLLATE "C" NOT NULL,
    payload      jsonb NOT NULL DEFAULT '{}',
    active       boolean NOT NULL DEFAULT true,
    timeout      interval,
    overlap      boolean NOT NULL DEFAULT false,
    grace        interval DEFAULT '1 hour',
    description  text,
    version      integer NOT NULL DEFAULT 1,
    -- Bounds the bytes of a claim without reading any payload.
    payload_size integer GENERATED ALWAYS AS (octet_length(payload::text)) STORED,
    -- While pending, a daemon has yet to compute next_at: the first occurrence after planned_from.
    planned_from timestamptz NOT NULL DEFAULT clock_timestamp(),
    pending      boolean NOT NULL DEFAULT true,
    next_at      timestamptz,
    last_claimed timestamptz,
    invalid      text
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = off);
-- For "lock_due" and "next_wakeups". The action comes first, so that a backlog of one type hides no other.
CREATE INDEX job_due ON scheduler.job (action, next_at) WHERE next_at IS NOT NULL;
-- For "lock_due" and "next_wakeups".
CREATE INDEX job_pending ON scheduler.job (planned_from) WHERE pending;

CREATE TABLE scheduler.job_versions (
    name        text COLLATE "C" NOT NULL,
    schedule    text NOT NULL,
    timezone    text NOT NULL,
    action      text NOT NULL,
    payload     jsonb NOT NULL,
    active      boolean NOT NULL,
    timeout     interval,
    overlap     boolean NOT NULL,
    grace       interval,
    description text,
    version     integer NOT NULL,
    removed     boolean NOT NULL,
    changed_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    changed_by  text NOT NULL DEFAULT session_user,
    PRIMARY KEY (name, version)
);

CREATE SEQUENCE scheduler.firing_id;

-- Manual firings that no daemon has claimed yet.
CREATE TABLE scheduler.request (
    id           bigint PRIMARY KEY DEFAULT nextval('scheduler.firing_id'),
    job_name     text COLLATE "C" NOT NULL,
    action       text COLLATE "C" NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (vacuum_truncate = off);
-- For "lock_due" and "next_wakeups".
CREATE INDEX request_due ON scheduler.request (action, id);
-- For cancel() and remove_job().
CREATE INDEX request_job ON scheduler.request (job_name);

-- A firing's record is here from its claim until its action is over, and in "finished" from then
-- on. So the overlap rule reads a small table, and the large one is written once per firing.
CREATE TABLE scheduler.running (
    id            bigint NOT NULL,
    scheduled_for timestamptz NOT NULL,
    due_since     timestamptz,
    started_at    timestamptz NOT NULL,
    -- Set, with status 'unknown', when an action outlives its cancellation.
    ended_at      timestamptz,
    job_version   integer NOT NULL,
    manual        boolean NOT NULL,
    job_name      text COLLATE "C" NOT NULL,
    action        text COLLATE "C" NOT NULL,
    daemon        text COLLATE "C",
    status        text NOT NULL DEFAULT 'running',
    error         text,
    detail        text,
    PRIMARY KEY (job_name, id)
) WITH (vacuum_truncate = off);

CREATE TABLE scheduler.finished (
    id            bigint PRIMARY KEY,
    scheduled_for timestamptz NOT NULL,
    due_since     timestamptz,
    started_at    timestamptz,
    ended_at      timestamptz NOT NULL,
    job_version   integer NOT NULL,
    manual        boolean NOT NULL,
    job_name      text COLLATE "C" NOT NULL,
    action        text COLLATE "C" NOT NULL,
    daemon        text COLLATE "C",
    status        text NOT NULL,
    error         text,
    detail        text
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);
-- For one job's history and its latest firing, asked in the form that ../api/30_views.sql explains.
CREATE INDEX finished_job ON scheduler.finished (job_name, id);
-- For the history of what went wrong, and for one job's. Successes pay nothing for them.
CREATE INDEX finished_badly ON scheduler.finished (id) WHERE status <> 'succeeded';
CREATE INDEX finished_job_badly ON scheduler.finished (job_name, id) WHERE status <> 'succeeded';

-- A table of its own, so that an open transaction that called cancel() locks nothing a daemon needs.
CREATE TABLE scheduler.cancellation (
    firing_id    bigint NOT NULL,
    job_name     text COLLATE "C" NOT NULL,
    cancelled_by text NOT NULL DEFAULT session_user
);

-- The jobs whose latest finished firing did not succeed, so that finding them reads no history.
CREATE TABLE scheduler.trouble (
    job_name        text COLLATE "C" PRIMARY KEY,
    last_success_at timestamptz
);

CREATE TABLE scheduler.daemon (
    id         text COLLATE "C" PRIMARY KEY,
    host       text NOT NULL,
    pid        integer NOT NULL,
    version    text NOT NULL,
    started_at timestamptz NOT NULL,
    seen_at    timestamptz NOT NULL,
    -- Each server that its handlers are set up for: null if connected, else why not.
    links      jsonb NOT NULL,
    -- Tells a daemon of this database from a row that came with a copy of another on this server.
    database   name NOT NULL DEFAULT current_database()
) WITH (vacuum_truncate = off);

CREATE TABLE scheduler.receiver_key (
    receiver text COLLATE "C" PRIMARY KEY,
    key      text NOT NULL
);
-- With no policy, even pg_read_all_data reads no key.
ALTER TABLE scheduler.receiver_key ENABLE ROW LEVEL SECURITY;

-- pg_timezone_names opens every zone file on each read; this copy answers first.
CREATE TABLE scheduler.time_zone (name text COLLATE "C" PRIMARY KEY);
INSERT INTO scheduler.time_zone (name) SELECT name FROM pg_timezone_names UNION SELECT 'UTC';
