-- The settings that sql/client.py sends ahead of each query. They end with the transaction, so they
-- are safe behind a pooler.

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

-- name: read_one_snapshot
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;
