-- Living beside publications, backups and direct writes.

-- A published table with no key refuses DELETE. These two may hold equal rows, so the row is the key.
ALTER TABLE scheduler.cancellation REPLICA IDENTITY FULL;
ALTER TABLE scheduler_mq.queue_stats REPLICA IDENTITY FULL;

-- Row security fails pg_dump for every role that does not bypass it. A privilege on the keys that it
-- made void, as from GRANT ... ON ALL TABLES, must not come to life when it goes.
DO $keys$
DECLARE
    keys CONSTANT regclass := 'scheduler.receiver_key';
    could_read CONSTANT regrole[] := ARRAY(
        SELECT oid FROM pg_roles WHERE rolbypassrls AND has_table_privilege(oid, keys, 'SELECT'));
    holder text;
BEGIN
    FOR holder IN
        SELECT DISTINCT CASE g.grantee WHEN 0 THEN 'PUBLIC' ELSE g.grantee::regrole::text END
        FROM (SELECT relacl FROM pg_class WHERE oid = keys
              UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = keys) AS list (acl),
             aclexplode(list.acl) g
        WHERE pg_get_userbyid(g.grantee) <> current_user
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', keys, holder);
    END LOOP;
    FOR holder IN
        SELECT reader FROM unnest(could_read) AS reader
        WHERE NOT has_table_privilege(reader, keys, 'SELECT')
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', keys, holder);
    END LOOP;
END $keys$;
ALTER TABLE scheduler.receiver_key DISABLE ROW LEVEL SECURITY;

-- Until version 5 a direct write was accepted and took part of its effect. Each now gets the rest.

-- A definition that is not its latest version becomes one, and is planned as put_job would have it.
WITH written AS (
    SELECT j.name, greatest(j.version, v.version + 1) AS version,
           (j.schedule, j.timezone, j.active) IS DISTINCT FROM (v.schedule, v.timezone, v.active)
           AS rescheduled
    FROM scheduler.job j LEFT JOIN LATERAL (
        SELECT * FROM scheduler.job_version WHERE name = j.name ORDER BY version DESC LIMIT 1) v ON true
    WHERE (j.version, j.schedule, j.timezone, j.action, j.payload, j.active, j.timeout, j.overlap,
           j.grace, j.description) IS DISTINCT FROM
          (v.version, v.schedule, v.timezone, v.action, v.payload, v.active, v.timeout, v.overlap,
           v.grace, v.description)
), changed AS (
    UPDATE scheduler.job j
    SET version = w.version,
        planned_from = CASE WHEN w.rescheduled THEN clock_timestamp() ELSE j.planned_from END,
        pending = CASE WHEN w.rescheduled THEN j.active ELSE j.pending END,
        next_at = CASE WHEN NOT w.rescheduled THEN j.next_at END,
        invalid = CASE WHEN NOT w.rescheduled THEN j.invalid END
    FROM written w WHERE j.name = w.name
    RETURNING j.*
)
INSERT INTO scheduler.job_version (name, schedule, timezone, action, payload, active, timeout,
                                    overlap, grace, description, version, removed, changed_by)
SELECT name, schedule, timezone, action, payload, active, timeout, overlap, grace, description,
       version, false, 'a direct write'
FROM changed;

-- A later put_job may have hidden such a write from the above. Paused, yet firing:
UPDATE scheduler.job SET pending = false, next_at = NULL
WHERE NOT active AND (pending OR next_at IS NOT NULL);

-- Active, yet never to fire. A one-time job that was claimed since it was planned is rightly done.
UPDATE scheduler.job SET pending = true, planned_from = clock_timestamp()
WHERE active AND NOT pending AND next_at IS NULL AND invalid IS NULL
  AND (schedule !~* $re$^\s*@at\s$re$ OR last_claimed IS NULL
       OR last_claimed < date_trunc('second', planned_from));

-- Requests that outlived their job would wait for ever.
WITH orphan AS (
    DELETE FROM scheduler.request r
    WHERE NOT EXISTS (SELECT FROM scheduler.job j WHERE j.name = r.job_name)
    RETURNING id, job_name, action, requested_at
)
INSERT INTO scheduler.finished (id, scheduled_for, ended_at, job_version, manual, job_name, action,
                                status, error)
SELECT id, requested_at, clock_timestamp(),
       coalesce((SELECT max(version) FROM scheduler.job_version WHERE name = job_name), 1),
       true, job_name, action, 'failed', 'the job was removed before it started'
FROM orphan;
