-- How the command line runs each of its queries.

-- name: as_json
-- The settings end with the transaction, so they are safe behind a pooler. A plan made for a table
-- that was nearly empty must not go on reading it whole while an apply fills it.
SET LOCAL TimeZone = 'UTC'; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0;
SET LOCAL enable_seqscan = off;
SELECT to_json(q)::text FROM ({query}) AS q;

-- name: client_formats
-- What the client's loaders read.
SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'; SET LOCAL IntervalStyle = 'iso_8601';

-- name: command_plans
-- A plan made for a table that was nearly empty must not go on reading it whole while an apply fills it.
SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL enable_seqscan = off;

-- name: monitoring_plans
-- Monitoring does read every job.
SET LOCAL jit = off;

-- name: limit_statements
SET LOCAL statement_timeout = %(timeout)s;
