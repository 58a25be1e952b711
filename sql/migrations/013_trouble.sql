-- "trouble" now lists the jobs whose latest firing may not be a success without warnings; that
-- firing's record decides. A job may have several rows, so that no daemon waits for another's.
ALTER TABLE scheduler.trouble
    DROP CONSTRAINT trouble_pkey,
    -- The rows that are there get the same id on both sides of a subscription.
    ADD COLUMN id uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',
    ADD PRIMARY KEY (job_name, id),
    -- That firing succeeded, with warnings.
    ADD COLUMN warned boolean NOT NULL DEFAULT false,
    -- last_success_at accounts for the job's firings up to this one, except those still unfinished.
    ADD COLUMN firing_id bigint,
    ADD COLUMN unfinished bigint[],
    SET (vacuum_truncate = off);
ALTER TABLE scheduler.trouble ALTER COLUMN id SET DEFAULT gen_random_uuid();

UPDATE scheduler.trouble t
SET firing_id = (SELECT f.id FROM scheduler.finished f
                 WHERE f.job_name BETWEEN t.job_name AND t.job_name
                 ORDER BY f.job_name DESC, f.id DESC LIMIT 1),
    unfinished = ARRAY(SELECT r.id FROM scheduler.running r WHERE r.job_name = t.job_name);
