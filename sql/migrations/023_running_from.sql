-- None of the job's rows in "running" has a lower id. So the overlap rule need not walk through the
-- dead ones, which a long transaction keeps.
ALTER TABLE scheduler.job ADD COLUMN running_from bigint NOT NULL DEFAULT 0;
