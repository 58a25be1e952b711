-- How often it fires, as a daemon has found: a Pace of jobs/schedule.py. It ends the name of the line
-- in which the job waits for its time, so that a frequent job is behind no crowd of rare ones.
ALTER TABLE scheduler.job ADD COLUMN pace text COLLATE "C" NOT NULL DEFAULT '';
