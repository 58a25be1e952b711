-- What the daemons share.

-- name: set_retention
UPDATE scheduler.setting SET retention = %(retention)s::interval;

-- name: retention
-- In seconds. It is asked before pruning, so it notes how far that may go: a minute ahead, to save writes.
WITH noted AS (
    UPDATE scheduler.setting SET pruned_until = now() - retention + interval '1 minute'
    WHERE pruned_until < now() - retention
)
SELECT to_json(date_part('epoch', retention)) FROM scheduler.setting;

-- name: note_zones
-- Whether these rules are newer than those that the jobs were planned with.
WITH noted AS (
    UPDATE scheduler.setting SET zones_dated = to_timestamp(%(dated)s::float8)
    WHERE (zones_dated >= to_timestamp(%(dated)s::float8)) IS NOT TRUE
)
SELECT to_json(zones_dated < to_timestamp(%(dated)s::float8)) FROM scheduler.setting;
