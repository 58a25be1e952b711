-- For finished_between(), which finds the others by their end. Brief firings pay nothing for it.
-- With no upper bound, the planner takes a third of all firings to be long, and shuns the index.
CREATE INDEX finished_long ON scheduler.finished (ended_at, started_at)
    WHERE ended_at - started_at BETWEEN interval '1 minute' AND interval '1000 years';
