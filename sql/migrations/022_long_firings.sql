-- For finished_between(), which finds the others by their end. Brief firings pay nothing for it.
CREATE INDEX finished_long ON scheduler.finished (ended_at, started_at)
    WHERE ended_at - started_at > interval '1 minute';
