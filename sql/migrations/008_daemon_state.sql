-- How many warnings its action gave. Null for none.
ALTER TABLE scheduler.finished ADD COLUMN warnings integer;

-- It has been told to stop, and waits for firings in flight.
ALTER TABLE scheduler.daemon ADD COLUMN draining boolean NOT NULL DEFAULT false;

-- One row: what the daemons share. Not in "installation", which an open freeze() keeps locked.
CREATE TABLE scheduler.setting (
    single      boolean PRIMARY KEY DEFAULT true CHECK (single),
    retention   interval NOT NULL,
    -- The date of the newest time zone rules that the jobs' next occurrences were computed with.
    zones_dated timestamptz,
    -- No firing that ended after this has been pruned.
    pruned_until timestamptz NOT NULL DEFAULT now()
);
-- Until now only the daemons knew the retention. History that the default would have deleted shows
-- that one was given a longer one, and must outlive the start of a daemon that is not.
INSERT INTO scheduler.setting (retention)
SELECT interval '30 days' + coalesce((
    SELECT date_trunc('day', newest.ended_at - f.ended_at)
    FROM (SELECT id, job_name, ended_at FROM scheduler.finished ORDER BY id LIMIT 100000) f,
         (SELECT ended_at FROM scheduler.finished ORDER BY id DESC LIMIT 1) newest
    WHERE f.ended_at < newest.ended_at - interval '32 days'
      AND (SELECT true FROM scheduler.finished later
           WHERE later.job_name = f.job_name AND later.id > f.id LIMIT 1)
    ORDER BY f.id LIMIT 1), '0');

-- A job that was handed back because what it needs was full waits in a line named for that, until
-- its next claim. So it hides no other job of its type.
ALTER TABLE scheduler.job ADD COLUMN line text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE scheduler.request ADD COLUMN line text COLLATE "C" NOT NULL DEFAULT '';
DROP INDEX scheduler.job_due, scheduler.request_due;
-- For "lock_due" and "next_wakeups".
CREATE INDEX job_due ON scheduler.job (action, line, next_at) WHERE next_at IS NOT NULL;
CREATE INDEX request_due ON scheduler.request (action, line, id);

-- Occurrences that were fired by a clock that was ahead. When their time comes, they are passed over.
CREATE TABLE scheduler.fired_early (
    scheduled_for timestamptz NOT NULL,
    job_name      text COLLATE "C" NOT NULL,
    PRIMARY KEY (scheduled_for, job_name)
);
