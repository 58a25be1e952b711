-- How the command line runs each of its queries.

-- name: as_json
-- The settings end with the transaction, so they are safe behind a pooler.
SET LOCAL TimeZone = 'UTC'; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0;
SELECT to_json(q)::text FROM ({query}) AS q;
