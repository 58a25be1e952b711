-- The server processes that work for a daemon: each is a `Backend` of sql/roster.py.
ALTER TABLE scheduler.daemon
    ADD COLUMN loop_backend jsonb,
    ADD COLUMN backends jsonb,
    -- It was found silent while its loop was still connected, and so it may come back.
    ADD COLUMN hung boolean NOT NULL DEFAULT false;

-- An earlier release told its sessions by name, and their statements may be running now.
UPDATE scheduler.daemon d SET backends = (
    SELECT jsonb_agg(jsonb_build_object(
               'pid', a.pid, 'started', (extract(epoch FROM a.backend_start) * 1000000)::bigint,
               'role', a.usesysid::bigint, 'tenant', NULL, 'mark', NULL))
    FROM pg_stat_get_activity(NULL) a
    WHERE starts_with(a.application_name, 'scheduler ' || d.id || ' ')
       OR a.pid IN (SELECT backend_pid FROM scheduler.running WHERE daemon = d.id));

ALTER TABLE scheduler.running DROP COLUMN backend_pid;
