-- What pg_cron's interface needs and a job does not have. It is kept here because the import comes
-- before the schema cron, whose name the extension holds until the cut-over. Without either, the
-- tables stay empty.

CREATE SEQUENCE scheduler.jobid;

-- The jobid of these versions of a job. A removed job's row stays, for its history, and so that the
-- id is not given again. A job that is renamed has a row for each name.
CREATE TABLE scheduler.cron_id (
    job_name      text COLLATE "C" NOT NULL,
    first_version integer NOT NULL,
    last_version  integer,  -- null until the job is removed
    jobid         bigint NOT NULL,
    unnamed       boolean NOT NULL DEFAULT false,
    -- While the job's schedule is the respelled one, cron.job shows the written one.
    written       text,
    respelled     text COLLATE "C",
    PRIMARY KEY (job_name, first_version)
);
CREATE INDEX cron_id_jobid ON scheduler.cron_id (jobid);
-- For cron.job, which reads no row of a removed job.
CREATE UNIQUE INDEX cron_id_present ON scheduler.cron_id (job_name) WHERE last_version IS NULL;

-- At most one row: how cron.schedule() reads a schedule.
CREATE TABLE scheduler.cron_setting (
    single            boolean PRIMARY KEY DEFAULT true CHECK (single),
    timezone          text NOT NULL,
    match_dom_and_dow boolean NOT NULL
);
