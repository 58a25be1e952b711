-- What the daemons share.

-- name: set_retention
UPDATE scheduler.setting SET retention = %(retention)s::interval;

-- name: retention
-- In seconds.
SELECT to_json(date_part('epoch', retention)) FROM scheduler.setting;

-- name: note_zones
-- Whether these rules are newer than those that the jobs were planned with.
WITH noted AS (
    UPDATE scheduler.setting SET zones_dated = to_timestamp(%(dated)s::float8)
    WHERE (zones_dated >= to_timestamp(%(dated)s::float8)) IS NOT TRUE
)
SELECT to_json(zones_dated < to_timestamp(%(dated)s::float8)) FROM scheduler.setting;
