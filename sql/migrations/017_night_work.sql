-- Three fields, and firings that are meant to start at another time than their occurrence.

ALTER TABLE scheduler.job
    ADD COLUMN concurrency_group text COLLATE "C",
    ADD COLUMN spread interval,
    ADD COLUMN remove_when_done boolean NOT NULL DEFAULT false;
ALTER TABLE scheduler.job_version
    ADD COLUMN concurrency_group text,
    ADD COLUMN spread interval,
    ADD COLUMN remove_when_done boolean NOT NULL DEFAULT false;
-- For "remove_done_jobs".
CREATE INDEX job_done ON scheduler.job (last_claimed) WHERE remove_when_done AND next_at IS NULL;

-- Null for a tenant's own limit. A tenant's group has its prefix.
ALTER TABLE scheduler.capacity ADD COLUMN group_name text COLLATE "C";
DROP INDEX scheduler.capacity_tenant;
CREATE INDEX capacity_tenant ON scheduler.capacity (tenant_id, group_name);

-- The occurrence that it stands for, if not the moment of the request.
ALTER TABLE scheduler.request ADD COLUMN scheduled_for timestamptz;

-- When it should have started, if not at scheduled_for.
ALTER TABLE scheduler.running ADD COLUMN due_at timestamptz;
ALTER TABLE scheduler.finished ADD COLUMN due_at timestamptz;

-- For the view "catching_up".
CREATE INDEX request_past ON scheduler.request (job_name) WHERE scheduled_for <> requested_at;
CREATE INDEX running_past ON scheduler.running (job_name) WHERE manual AND due_at IS NOT NULL;
