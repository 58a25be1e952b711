-- Ids follow the time of a firing's start only roughly, and that of its end not at all.

-- For finished_between().
CREATE INDEX finished_ended ON scheduler.finished (ended_at);
-- For "last_error", and for finished_between() of what went wrong. Successes pay nothing for it.
CREATE INDEX finished_job_ended_badly ON scheduler.finished (job_name, ended_at, id)
    WHERE status <> 'succeeded';
