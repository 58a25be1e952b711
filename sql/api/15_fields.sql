-- The functions that name every field of a job. PL/pgSQL cannot say "each field" without planning
-- the statement again at every call, so they are written here, once for each upgrade, from the
-- columns of job_version. A migration that adds a column there and to job has added a field.

DO $do$
DECLARE
    fields text;       -- schedule, timezone, ...
    fields_of_j text;  -- j.schedule, j.timezone, ...
    differences text;  -- CASE WHEN j.schedule IS DISTINCT FROM old.schedule THEN 'schedule' END, ...
BEGIN
    SELECT string_agg(format('%I', attname), ', ' ORDER BY attnum),
           string_agg(format('j.%I', attname), ', ' ORDER BY attnum),
           string_agg(format('CASE WHEN %s IS DISTINCT FROM %s THEN %L END',
                             format(compared, 'j', attname), format(compared, 'old', attname), attname),
                      ', ' ORDER BY attnum)
    INTO fields, fields_of_j, differences
    FROM pg_attribute,
         LATERAL (SELECT CASE atttypid
             -- As jsonb, 1.0 equals 1.00, yet they are sent differently.
             WHEN 'jsonb'::regtype THEN '%s.%I::text'
             -- As an interval a year equals 360 days, yet it lasts longer.
             WHEN 'interval'::regtype THEN 'extract(epoch FROM %s.%I)'
             ELSE '%s.%I' END) AS how (compared)
    WHERE attrelid = 'scheduler.job_version'::regclass AND attnum > 0 AND NOT attisdropped
      AND attname NOT IN ('name', 'version', 'removed', 'changed_at', 'changed_by', 'tenant_id');

    EXECUTE format($create$
        CREATE OR REPLACE FUNCTION scheduler.changed_fields(old scheduler.job, j scheduler.job)
        RETURNS text[] LANGUAGE plpgsql STABLE AS $$
        BEGIN
            -- No value for active means "as it is".
            j.active := coalesce(j.active, old.active);
            RETURN array_remove(ARRAY[%s], NULL);
        END $$
    $create$, differences);

    EXECUTE format($create$
        CREATE OR REPLACE FUNCTION scheduler.insert_job(j scheduler.job) RETURNS boolean
        LANGUAGE plpgsql AS $$
        BEGIN
            INSERT INTO scheduler.job (name, tenant_id, version, pending, %s)
            VALUES (j.name, j.tenant_id, j.version, j.active, %s)
            ON CONFLICT (name) DO NOTHING;
            RETURN FOUND;
        END $$
    $create$, fields, fields_of_j);

    EXECUTE format($create$
        CREATE OR REPLACE FUNCTION scheduler.update_job(j scheduler.job, rescheduled boolean)
        RETURNS void LANGUAGE plpgsql AS $$
        DECLARE
            -- It may no longer need what it was waiting for.
            home CONSTANT text := scheduler.home_line(j.concurrency_group IS NOT NULL, pace => '');
        BEGIN
            UPDATE scheduler.job
            SET (version, %s) = (j.version, %s),
                planned_from = CASE WHEN rescheduled THEN clock_timestamp() ELSE planned_from END,
                pending = CASE WHEN rescheduled THEN j.active ELSE pending END,
                next_at = CASE WHEN NOT rescheduled THEN next_at - scheduler.start_offset(name, spread)
                                                         + scheduler.start_offset(name, j.spread) END,
                invalid = CASE WHEN NOT rescheduled THEN invalid END,
                line = home || pace
            WHERE name = j.name;
            UPDATE scheduler.request SET line = home WHERE id = ANY (ARRAY(
                SELECT id FROM scheduler.request WHERE job_name = j.name AND line <> home
                FOR UPDATE SKIP LOCKED));
        END $$
    $create$, fields, fields_of_j);

    EXECUTE format($create$
        CREATE OR REPLACE FUNCTION scheduler.keep_version(j scheduler.job, removed boolean)
        RETURNS void LANGUAGE plpgsql AS $$
        BEGIN
            INSERT INTO scheduler.job_version (name, tenant_id, version, removed, changed_by, %s)
            VALUES (j.name, j.tenant_id, j.version, removed, scheduler.actor(), %s);
            NOTIFY scheduler;
        END $$
    $create$, fields, fields_of_j);
END $do$;
